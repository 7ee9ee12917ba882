"""Compute vectors or scores with llama.cpp, several inputs to a pass."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from homeserve.kinds.embedding.embedder.inputs import Encoded, InputEncoder
from homeserve.kinds.embedding.protocol import Input, Output
from homeserve.llama.native.context import PoolingContext, Rows
from homeserve.llama.native.devices import open_devices
from homeserve.llama.native.model import load_model
from homeserve.llama.native.vocabulary import LlamaVocab
from homeserve.values.engine import EngineParams
from homeserve.values.errors import HomeserveError

# The inputs of a pass share one attention mask, whose cost grows with the square of their tokens. That
# hardly slows a card, but on a CPU a pass is kept just large enough to multiply efficiently.
_CPU_PASS_TOKENS = 256


class EmbeddingRunner:
    def __init__(self, path: Path, params: EngineParams, reranks: bool) -> None:
        self.devices = list(open_devices(params.placement).values())
        model = load_model(path, params.placement)
        vocab, self._context = LlamaVocab(model), PoolingContext(model, params, reranks)
        self.allocations = self._context.allocations
        self._reranks = reranks
        self._pass_tokens = params.step_tokens if self.devices else min(params.step_tokens, _CPU_PASS_TOKENS)
        self._sequences = params.sequences
        self._encoder = InputEncoder(vocab, params.context_tokens, reranks)
        if self._encoder.room_tokens < 2:
            raise HomeserveError(
                f"A context of {params.context_tokens} tokens leaves no room for text beside this model's "
                "own prompt. Raise its `limits.context`."
            )
        self._segments = None
        if reranks and vocab.word_pieces:
            from homeserve.kinds.embedding.embedder.segments import Segments  # gguf is slow to import

            self._segments = Segments.read(path)
        self.compute([Input("Warming up.", truncate=True)])

    def compute(self, inputs: list[Input]) -> list[Output]:
        encoded = [self._encoder.encode(given) for given in inputs]
        wanted = [given.truncate or not each.was_cut for given, each in zip(inputs, encoded, strict=True)]
        groups = self._passes([each for each, keep in zip(encoded, wanted, strict=True) if keep])
        vectors = (vector for group in groups for vector in self._run(group))
        return [
            Output(len(each.tokens), self._finish(next(vectors), given) if keep else None, each.was_cut)
            for given, each, keep in zip(inputs, encoded, wanted, strict=True)
        ]

    def _passes(self, encoded: list[Encoded]) -> Iterator[list[Encoded]]:
        """Group the inputs into passes that respect the limits on tokens and sequences."""
        group: list[Encoded] = []
        tokens = 0
        for each in encoded:
            tokens += len(each.tokens)
            if group and (tokens > self._pass_tokens or len(group) == self._sequences):
                yield group
                group, tokens = [], len(each.tokens)
            group.append(each)
        if group:
            yield group

    def _run(self, group: list[Encoded]) -> list[Rows]:
        rows = np.concatenate([self._segments.rows(each) for each in group]) if self._segments else None
        return self._context.compute([each.tokens for each in group], rows)

    def _finish(self, vector: Rows, given: Input) -> bytes:
        vector = vector[: given.dimensions]
        if not np.isfinite(vector).all():
            raise HomeserveError("The model gave values that are not numbers")
        if given.unit_length and not self._reranks:
            vector = vector / (np.linalg.norm(vector) or np.float32(1))
        return vector.tobytes()
