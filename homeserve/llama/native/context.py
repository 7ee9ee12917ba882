"""llama.cpp's contexts: one kind that writes text, and one that pools each input into a vector."""

import ctypes
import functools
import itertools
import mmap
from dataclasses import replace
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from homeserve.llama.native.library import Handle, Pointer, take_error, unbound
from homeserve.llama.native.memory import allocations
from homeserve.llama.native.model import create_context, create_pooling_context, load_model
from homeserve.llama.native.threads import fit_threads
from homeserve.llama.native.vocabulary import LlamaVocab
from homeserve.scheduler.plan import Chunk
from homeserve.values.engine import Allocation, EngineParams
from homeserve.values.errors import HomeserveError
from homeserve.values.pictures import Block

Rows = NDArray[np.float32]

_NO_FREE_CELLS = 1
_wait_for_logits = unbound("llama_get_logits", Handle, Handle)  # bound to return a plain address


class CacheFullError(HomeserveError):
    """The cache has no room for a batch, and stored none of it."""


class Context:
    """Computes logits for many sequences at once, and trims, shares, saves and restores their cache."""

    def __init__(self, model: Pointer, params: EngineParams, head_of: "Context | None" = None) -> None:
        """With `head_of`, make the context of a draft head for that context."""
        self.model = model
        self.pointer: Pointer = create_context(model, params, head_of.pointer if head_of else None)
        self.vocab = LlamaVocab(model)
        self.vocabulary_size = self.vocab.size
        self.width: int = llama_cpp.llama_model_n_embd_out(model)
        self.input_width: int = llama_cpp.llama_model_n_embd_inp(model)
        self.layers: int = llama_cpp.llama_model_n_layer(model)
        self.window_tokens: int = llama_cpp.llama_model_n_swa(model)
        self.recurrent = llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
        self.granted_sequences: int = llama_cpp.llama_n_seq_max(self.pointer)
        self.granted_cells: int = llama_cpp.llama_n_ctx_seq(self.pointer)
        self.granted_rollback_tokens: int = llama_cpp.llama_n_rs_seq(self.pointer)
        self._memory = llama_cpp.llama_get_memory(self.pointer)
        self._batch, self._rows_batch = Batch(params), Batch(params)
        self._sequences, self._threads = range(params.sequences), params.threads

    def compute(self, chunks: list[Chunk], hidden: Rows | None = None) -> list[Rows]:
        """Launch the chunks and wait for their logits."""
        self.launch(chunks, hidden)
        return self.wait(chunks)

    def launch(self, chunks: list[Chunk], hidden: Rows | None = None) -> None:
        """Start computing the chunks. With a GPU this returns at once, and with a CPU when they are done."""
        self._decode(self._batch.fill(chunks, hidden))

    def wait(self, chunks: list[Chunk]) -> list[Rows]:
        """Wait for the launched chunks and return their logits, which are valid until the next launch."""
        outputs = tuple(chunk.outputs for chunk in chunks)
        return _split_view(_wait_for_logits(self.pointer), outputs, self.vocabulary_size)

    def compute_picture(self, chunk: Chunk, block: Block, rows: Rows) -> None:
        """Compute a chunk of a picture, from its embedding `rows` and not from tokens."""
        llama_cpp.llama_set_causal_attn(self.pointer, not block.whole)
        try:
            self._decode(self._rows_batch.fill_picture(chunk, block, rows))
            llama_cpp.llama_synchronize(self.pointer)
        finally:
            llama_cpp.llama_set_causal_attn(self.pointer, True)

    def encode(self, rows: Rows) -> Rows:
        """Run the encoder of an EAGLE-3 head. The result is valid until the next launch."""
        position = llama_cpp.llama_memory_seq_pos_max(self._memory, 0) + 1  # llama.cpp only validates it
        batch = self._rows_batch.fill_rows(Chunk("", 0, position, [], len(rows)), rows)
        fit_threads(self.pointer, self._threads)
        if llama_cpp.llama_encode(self.pointer, batch):
            raise HomeserveError(f"llama.cpp failed to encode hidden rows: {take_error()}")
        return self.hidden_rows(len(rows))

    def target_layers(self) -> list[int]:
        """The layers of another model whose inputs an EAGLE-3 head reads."""
        count = llama_cpp.llama_model_target_layer_ids_n(self.model)
        return list(llama_cpp.llama_model_target_layer_ids(self.model)[:count])

    def keep_hidden_rows(self, *, outputs_only: bool) -> None:
        llama_cpp.llama_set_embeddings_nextn(self.pointer, True, outputs_only)

    def keep_layer_inputs(self, layer: int) -> None:
        llama_cpp.llama_set_embeddings_layer_inp(self.pointer, layer, True)

    # These two return the first `count` rows of the last step. They are valid until the next launch.

    def hidden_rows(self, count: int) -> Rows:
        return _view(llama_cpp.llama_get_embeddings_nextn(self.pointer), count, self.width)

    def layer_inputs(self, layer: int, count: int) -> Rows:
        return _view(llama_cpp.llama_get_embeddings_layer_inp(self.pointer, layer), count, self.width)

    def trim(self, sequence: int, position: int) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, sequence, position, -1))

    def share(self, source: int, sequence: int, position: int = -1) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, sequence, 0, position)

    def positions(self) -> list[int]:
        return [llama_cpp.llama_memory_seq_pos_max(self._memory, each) + 1 for each in self._sequences]

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, True)

    # These three pass `checkpoint` as llama.cpp's flags: True is 1, which is PARTIAL_ONLY.

    def state_bytes(self, sequence: int, checkpoint: bool) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self.pointer, sequence, checkpoint))

    def save(self, sequence: int, checkpoint: bool, state: mmap.mmap) -> bool:
        return bool(
            llama_cpp.llama_state_seq_get_data_ext(
                self.pointer, _bytes(state), len(state), sequence, checkpoint
            )
        )

    def restore(self, sequence: int, checkpoint: bool, state: mmap.mmap) -> bool:
        return bool(
            llama_cpp.llama_state_seq_set_data_ext(
                self.pointer, _bytes(state), len(state), sequence, checkpoint
            )
        )

    def _decode(self, batch: Pointer) -> None:
        fit_threads(self.pointer, self._threads)
        code = llama_cpp.llama_decode(self.pointer, batch)
        if code == _NO_FREE_CELLS:
            raise CacheFullError("llama.cpp found no free cells")
        if code:
            raise HomeserveError(f"llama.cpp failed to compute a step: {take_error()}")


class PoolingContext:
    """Computes one vector for each input, or one score if it reranks."""

    def __init__(self, model: Pointer, params: EngineParams, reranks: bool) -> None:
        self._pointer = create_pooling_context(model, params, reranks)
        self.allocations = allocations(self._pointer)
        self._width = 1 if reranks else llama_cpp.llama_model_n_embd_out(model)
        self._batch, self._threads = Batch(params), params.threads

    def compute(self, inputs: list[list[int]], rows: Rows | None = None) -> list[Rows]:
        """Run the inputs in one pass. `rows`, one for each token, are read in place of the tokens."""
        batch = self._batch.fill([Chunk("", n, 0, each, len(each)) for n, each in enumerate(inputs)], rows)
        if rows is not None:
            batch.token = None
        fit_threads(self._pointer, self._threads)
        if llama_cpp.llama_decode(self._pointer, batch):
            raise HomeserveError(f"llama.cpp failed to compute a pass: {take_error()}")
        pooled = (llama_cpp.llama_get_embeddings_seq(self._pointer, n) for n in range(len(inputs)))
        vectors = [np.frombuffer(ctypes.string_at(values, 4 * self._width), np.float32) for values in pooled]
        if memory := llama_cpp.llama_get_memory(self._pointer):
            llama_cpp.llama_memory_clear(memory, False)
        return vectors


def open_side_context(main: Context, params: EngineParams, *, dry: bool = False) -> Context | None:
    """Open the context that drafts, if `params` asks for one."""
    if not params.drafter:
        return None
    side = params.side()
    model = (
        load_model(Path(params.draft_model), side.placement, dry=dry) if params.draft_model else main.model
    )
    return Context(model, side, head_of=None if params.drafter == "model" else main)


def joint_allocations(main: Context, side: Context | None) -> list[Allocation]:
    """Add up the memory of both contexts on each device. Weights that they share count once."""
    held = {each.device: each for each in allocations(main.pointer)}
    for more in allocations(side.pointer) if side else ():
        more = replace(more, weights_bytes=0) if side and side.model == main.model else more
        held[more.device] = held[more.device] + more if more.device in held else more
    return list(held.values())


class Batch:
    """A `llama_batch` backed by NumPy arrays, so that a few slice assignments fill it."""

    def __init__(self, params: EngineParams) -> None:
        size = params.step_tokens
        self._ids = np.arange(params.sequences, dtype=np.int32)
        self._id_addresses = [self._ids.ctypes.data + 4 * sequence for sequence in range(params.sequences)]
        self._tokens, self._positions = np.zeros(size, np.int32), np.zeros(4 * size, np.int32)
        self._id_counts, self._id_pointers = np.ones(size, np.int32), np.zeros(size, np.uintp)
        self._wanted = np.zeros(size, np.int8)
        self._struct = llama_cpp.llama_batch()
        self._point_at(token=self._tokens, pos=self._positions, n_seq_id=self._id_counts)
        self._point_at(seq_id=self._id_pointers, logits=self._wanted)

    def fill(self, chunks: list[Chunk], hidden: Rows | None = None) -> Pointer:
        tokens, positions, ids, rows = list[int](), list[int](), list[int](), list[int]()
        for _, sequence, start, new, outputs, lag, _ in chunks:
            tokens += new
            positions += range(start - lag, start - lag + len(new))
            ids += [self._id_addresses[sequence]] * len(new)
            rows += range(len(tokens) - outputs, len(tokens))
        size = self._struct.n_tokens = len(tokens)
        self._tokens[:size], self._positions[:size], self._id_pointers[:size] = tokens, positions, ids
        self._wanted.fill(0)
        self._wanted.put(rows, 1)
        if hidden is not None:
            self._point_at(embd=hidden)
        return self._struct

    def fill_rows(self, chunk: Chunk, rows: Rows) -> Pointer:
        """Fill it with `rows` in place of the chunk's tokens. After this the batch cannot hold tokens."""
        self.fill([chunk._replace(tokens=[0] * len(rows))], rows)
        self._struct.token = None
        return self._struct

    def fill_picture(self, chunk: Chunk, block: Block, rows: Rows) -> Pointer:
        self.fill_rows(chunk, rows)
        if block.columns:  # M-RoPE has four positions for each row: time, y, x and an unused one
            y, x = np.divmod(np.arange(chunk.start, chunk.end) - block.start, block.columns)
            origin, zeros = block.start - chunk.lag, np.zeros_like(x)
            self._positions[: 4 * len(rows)] = np.concatenate([origin + zeros, origin + y, origin + x, zeros])
        return self._struct

    def _point_at(self, **arrays: NDArray[Any]) -> None:
        for name, array in arrays.items():
            setattr(self._struct, name, array.ctypes.data_as(type(getattr(self._struct, name))))


@functools.lru_cache(256)
def _split_view(address: int | None, counts: tuple[int, ...], width: int) -> list[Rows]:
    """Views of `counts` rows each. They are cached, since the device would stand idle while they are made."""
    rows = _view(ctypes.cast(address or 0, ctypes.POINTER(ctypes.c_float)), sum(counts), width)
    return [rows[end - count : end] for count, end in zip(counts, itertools.accumulate(counts), strict=True)]


def _view(floats: Pointer, rows: int, width: int) -> Rows:
    if not rows:
        return np.empty((0, width), np.float32)
    values = (ctypes.c_float * (rows * width)).from_address(ctypes.addressof(floats.contents))
    return np.frombuffer(memoryview(values), np.float32).reshape(rows, width)


def _bytes(state: mmap.mmap) -> Pointer:
    return ctypes.byref(ctypes.c_uint8.from_buffer(state))
