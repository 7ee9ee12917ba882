"""Compute vectors or scores with llama.cpp, several inputs to a pass."""

import ctypes
from collections.abc import Iterator
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from homeserve.kinds.embedding.embedder.inputs import Encoded, InputEncoder
from homeserve.kinds.embedding.protocol import Input, Output
from homeserve.llama.native.devices import open_devices
from homeserve.llama.native.library import take_error
from homeserve.llama.native.memory import allocations
from homeserve.llama.native.model import create_pooling_context, load_model
from homeserve.llama.native.threads import fit_threads
from homeserve.values.engine import EngineParams
from homeserve.values.errors import HomeserveError

Vector = NDArray[np.float32]

# The inputs of a pass share one attention mask, whose cost is the square of their tokens. A card hardly feels
# that, and a CPU does as soon as it has enough rows to multiply well.
_CPU_PASS_TOKENS = 256


class EmbeddingRunner:
    def __init__(self, path: Path, params: EngineParams, reranks: bool) -> None:
        self.devices = list(open_devices(params.placement).values())
        model = load_model(path, params.placement)
        self._context = create_pooling_context(model, params, reranks)
        self._threads = params.threads
        self.allocations = allocations(self._context)
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._reranks = reranks
        self._width = 1 if reranks else llama_cpp.llama_model_n_embd_out(model)
        self._pass_tokens = params.step_tokens if self.devices else min(params.step_tokens, _CPU_PASS_TOKENS)
        self._sequences = np.arange(params.sequences, dtype=np.int32)
        self._encoder = InputEncoder(model, params.context_tokens, reranks)
        if self._encoder.room_tokens < 2:
            raise HomeserveError(
                f"A context of {params.context_tokens} tokens leaves no room for text beside this model's "
                "own prompt. Raise its `limits.context`."
            )
        self._segments = None
        if reranks and self._encoder.word_pieces:
            from homeserve.kinds.embedding.embedder.segments import Segments  # gguf is slow to import

            self._segments = Segments.read(path)
        self.compute([Input("Warming up.")])

    def compute(self, inputs: list[Input]) -> list[Output]:
        encoded = [self._encoder.encode(given) for given in inputs]
        wanted = [given.truncate or not each.was_cut for given, each in zip(inputs, encoded, strict=True)]
        groups = self._passes([each for each, keep in zip(encoded, wanted, strict=True) if keep])
        vectors = (vector for group in groups for vector in self._run(group))
        return [
            Output(len(each.tokens), self._finish(next(vectors), given) if keep else None)
            for given, each, keep in zip(inputs, encoded, wanted, strict=True)
        ]

    def _passes(self, encoded: list[Encoded]) -> Iterator[list[Encoded]]:
        group: list[Encoded] = []
        tokens = 0
        for each in encoded:
            tokens += len(each.tokens)
            if group and (tokens > self._pass_tokens or len(group) == len(self._sequences)):
                yield group
                group, tokens = [], len(each.tokens)
            group.append(each)
        if group:
            yield group

    def _run(self, group: list[Encoded]) -> list[Vector]:
        lengths = [len(each.tokens) for each in group]
        addresses = self._sequences.ctypes.data + self._sequences.itemsize * np.arange(len(group))
        arrays: dict[str, np.ndarray] = {
            "pos": np.concatenate([np.arange(length, dtype=np.int32) for length in lengths]),
            "n_seq_id": np.ones(sum(lengths), np.int32),
            "seq_id": np.repeat(addresses.astype(np.uintp), lengths),
            "logits": np.ones(sum(lengths), np.int8),
        }
        if self._segments:
            arrays["embd"] = np.concatenate([self._segments.rows(each) for each in group])
        else:
            arrays["token"] = np.array([token for each in group for token in each.tokens], np.int32)
        batch = llama_cpp.llama_batch(n_tokens=sum(lengths))
        for name, array in arrays.items():
            setattr(batch, name, array.ctypes.data_as(type(getattr(batch, name))))
        fit_threads(self._context, self._threads)
        if llama_cpp.llama_decode(self._context, batch):
            raise HomeserveError(f"llama.cpp failed to compute a pass: {take_error()}")
        pooled = (llama_cpp.llama_get_embeddings_seq(self._context, n) for n in range(len(group)))
        vectors = [np.frombuffer(ctypes.string_at(values, 4 * self._width), np.float32) for values in pooled]
        if self._memory:
            llama_cpp.llama_memory_clear(self._memory, False)
        return vectors

    def _finish(self, vector: Vector, given: Input) -> bytes:
        vector = vector[: given.dimensions]
        if not np.isfinite(vector).all():
            raise HomeserveError("The model gave values that are not numbers")
        if given.unit_length and not self._reranks:
            vector = vector / (np.linalg.norm(vector) or np.float32(1))
        return vector.tobytes()
