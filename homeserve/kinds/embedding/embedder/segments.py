"""Add BERT's segment embeddings, which tell a reranker the query from the document.

llama.cpp gives every token the query's segment, and then ranks badly. So it is handed embedding rows in place
of token ids, and the document's rows already have the difference between the two segments added.
"""

from pathlib import Path
from typing import Self

import gguf
import numpy as np
from numpy.typing import NDArray

from homeserve.kinds.embedding.embedder.inputs import Encoded


class Segments:
    def __init__(self, words: gguf.ReaderTensor, difference: NDArray[np.float32]) -> None:
        # Copied, since the file may be overwritten.
        self._words, self._type = words.data.copy(), words.tensor_type
        self._difference = difference

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Read the embeddings from the file. None if the model has only one segment."""
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        if not (types := tensors.get("token_types.weight")):
            return None
        rows = gguf.dequantize(types.data, types.tensor_type).reshape(-1, int(types.shape[0]))
        return cls(tensors["token_embd.weight"], rows[1] - rows[0]) if len(rows) > 1 else None

    def rows(self, pair: Encoded) -> NDArray[np.float32]:
        rows = gguf.dequantize(self._words[pair.tokens], self._type).astype(np.float32)
        rows[pair.document_start :] += self._difference
        return rows
