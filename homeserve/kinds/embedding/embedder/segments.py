"""Tell a BERT reranker which tokens are the document's.

BERT adds one row to each token of the query and another to each of the document. llama.cpp adds the first to
all of them, and then ranks badly. So it is given rows in place of ids, with the difference already added.
"""

from pathlib import Path
from typing import Self

import gguf
import numpy as np
from numpy.typing import NDArray

from homeserve.kinds.embedding.embedder.inputs import Encoded


class Segments:
    def __init__(self, words: gguf.ReaderTensor, difference: NDArray[np.float32]) -> None:
        self._words, self._type = words.data.copy(), words.tensor_type  # the file may be overwritten
        self._difference = difference

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None for a model that has one kind of segment."""
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        if not (types := tensors.get("token_types.weight")):
            return None
        rows = gguf.dequantize(types.data, types.tensor_type).reshape(-1, int(types.shape[0]))
        return cls(tensors["token_embd.weight"], rows[1] - rows[0]) if len(rows) > 1 else None

    def rows(self, pair: Encoded) -> NDArray[np.float32]:
        rows = gguf.dequantize(self._words[pair.tokens], self._type).astype(np.float32)
        rows[pair.document_start :] += self._difference
        return rows
