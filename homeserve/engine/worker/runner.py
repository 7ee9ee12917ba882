"""Carry out plans in one llama.cpp context."""

import ctypes
import functools
import itertools
import mmap
import time
from pathlib import Path

import llama_cpp
import numpy as np
from llguidance import LLTokenizer

from homeserve.engine.native.devices import open_devices
from homeserve.engine.native.grammar import GrammarConstraint, end_tokens, ll_tokenizer
from homeserve.engine.native.library import Pointer, take_error
from homeserve.engine.native.memory import allocations
from homeserve.engine.native.model import create_context, load_model
from homeserve.engine.worker.executor import CacheLostError
from homeserve.engine.worker.sampling import Logits, Sampler
from homeserve.scheduler.costs import EFFICIENT_TOKENS, StepCosts
from homeserve.scheduler.plan import Chunk, Forget, MemoryTraits, Operation, Restore, Save, Share, Trim
from homeserve.values.errors import HomeserveError, NoGpuError
from homeserve.values.geometry import HOST, Geometry
from homeserve.values.jobs import Job

_NO_FREE_CELLS = 1
_PIECE_BYTES = 1024


class LlamaRunner:
    """The `Runner` for a real model. One thread owns it, except that `sampler` may be called from another."""

    def __init__(self, model_path: Path, geometry: Geometry) -> None:
        self._model = load_model(model_path, geometry.placement)
        self._context = create_context(self._model, geometry)
        self._memory = llama_cpp.llama_get_memory(self._context)
        self.vocab = llama_cpp.llama_model_get_vocab(self._model)
        self.allocations = allocations(self._context)
        self.devices = list(open_devices(geometry.placement).values())
        self._check_grant(geometry)

        self.end_tokens = end_tokens(self.vocab)
        self._vocabulary_size = llama_cpp.llama_vocab_n_tokens(self.vocab)
        self._sequences = range(geometry.sequences)
        self._batch = _Batch(geometry)
        self._saved: dict[int, ctypes.Array[ctypes.c_uint8]] = {}
        self._pieces: dict[int, bytes] = dict.fromkeys(self.end_tokens, b"")
        self.traits, self.costs = self._probe(geometry)

    def sampler(self, job: Job) -> Sampler:
        constraint = GrammarConstraint(self._grammar_tokenizer, job.grammar) if job.grammar else None
        return Sampler(job, self.end_tokens, constraint)

    def warm_up_grammars(self) -> LLTokenizer:
        return self._grammar_tokenizer

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            buffer = ctypes.create_string_buffer(_PIECE_BYTES)
            length = llama_cpp.llama_token_to_piece(self.vocab, token, buffer, _PIECE_BYTES, 0, True)
            self._pieces[token] = buffer.raw[: max(length, 0)]
        return self._pieces[token]

    def rearrange(self, operations: list[Operation]) -> None:
        for operation in operations:
            if not self._carry_out(operation):
                raise CacheLostError(f"llama.cpp refused {operation}")

    def compute(self, chunks: list[Chunk]) -> list[Logits]:
        batch = self._batch.fill(chunks)
        code = llama_cpp.llama_decode(self._context, batch)
        if code == _NO_FREE_CELLS:
            raise CacheLostError("llama.cpp found no free cells")
        if code:
            raise HomeserveError(f"llama.cpp failed to compute a step: {take_error()}")
        ends = list(itertools.accumulate(chunk.outputs for chunk in chunks))
        rows = self._logits(ends[-1])
        return [rows[end - chunk.outputs : end] for chunk, end in zip(chunks, ends, strict=True)]

    def lengths(self) -> list[int]:
        return [
            llama_cpp.llama_memory_seq_pos_max(self._memory, sequence) + 1 for sequence in self._sequences
        ]

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, True)
        self._saved.clear()

    def _logits(self, rows: int) -> Logits:
        """In the order of the batch, where llama.cpp left them. Asking for them waits for the device."""
        if not rows:
            llama_cpp.llama_synchronize(self._context)
            return np.empty((0, self._vocabulary_size), np.float32)
        address = ctypes.addressof(llama_cpp.llama_get_logits(self._context).contents)
        values = (ctypes.c_float * (rows * self._vocabulary_size)).from_address(address)
        return np.frombuffer(values, np.float32).reshape(rows, -1)

    @functools.cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return ll_tokenizer(self.vocab)

    def _carry_out(self, operation: Operation) -> bool:
        match operation:
            case Trim(sequence, tokens):
                return bool(llama_cpp.llama_memory_seq_rm(self._memory, sequence, tokens, -1))
            case Share(source, sequence, tokens):
                llama_cpp.llama_memory_seq_cp(self._memory, source, sequence, 0, tokens)
            case Save(sequence, key, checkpoint):
                size = self._state_bytes(sequence, checkpoint)
                state = self._saved[key] = (ctypes.c_uint8 * size).from_buffer(_own_pages(size))
                return bool(
                    llama_cpp.llama_state_seq_get_data_ext(self._context, state, size, sequence, checkpoint)
                )
            case Restore(sequence, key, checkpoint):
                state = self._saved[key]
                return bool(
                    llama_cpp.llama_state_seq_set_data_ext(
                        self._context, state, len(state), sequence, checkpoint
                    )
                )
            case Forget(key):
                del self._saved[key]
        return True

    def _state_bytes(self, sequence: int, checkpoint: bool) -> int:
        """Here and above, `checkpoint` doubles as the flag PARTIAL_ONLY, which is 1."""
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context, sequence, checkpoint))

    def _check_grant(self, geometry: Geometry) -> None:
        """Never serve with less than was asked for, or from another place."""
        on_cards = sum(found.weights_bytes for found in self.allocations if found.device != HOST)
        if geometry.placement.offloads and geometry.placement.gpu_layers != 0 and not on_cards:
            raise NoGpuError(
                "A GPU is expected, but the weights did not land on it. Run `homeserve doctor` for the fix, "
                "or set `device: cpu` to run without one."
            )
        sequences, cells = llama_cpp.llama_n_seq_max(self._context), llama_cpp.llama_n_ctx_seq(self._context)
        if sequences < geometry.sequences or cells < geometry.pool_tokens:
            raise HomeserveError(
                f"llama.cpp granted {sequences} sequences and {cells:,} cached tokens, not the "
                f"{geometry.sequences} and {geometry.pool_tokens:,} asked for. Lower `limits.slots` or "
                "`limits.pool`."
            )

    def _compile_kernels(self, geometry: Geometry) -> None:
        """A GPU's driver compiles a kernel at its first use, and each size of step has its own."""
        most = min(geometry.step_tokens, geometry.context_tokens)
        sizes = {*range(1, 9), *(2**power for power in range(4, most.bit_length())), most}
        prompts = [[size] for size in sorted(sizes) if size <= most]
        decodes = [[1] * count for count in range(2, geometry.slots + 1)]
        for lengths in [*prompts, *decodes, [1, most - 1][: geometry.slots]]:
            self.compute([Chunk("", n, 0, [0] * length, 1) for n, length in enumerate(lengths)])
            self.rearrange([Trim(sequence, 0) for sequence in range(len(lengths))])

    def _probe(self, geometry: Geometry) -> tuple[MemoryTraits, StepCosts]:
        """Run a few small steps: they warm the engine up, weigh its state, and start the cost curve."""

        def step(start: int, tokens: int) -> tuple[float, int, int]:
            began_s = time.monotonic()
            self.compute([Chunk("", 0, start, list(range(tokens)), 1)])
            return time.monotonic() - began_s, self._state_bytes(0, False), self._state_bytes(0, True)

        if geometry.placement.offloads:
            self._compile_kernels(geometry)
        _, whole_1, part_1 = step(0, 1)
        base_s, whole_2, part_2 = step(1, 1)
        tokens = min(EFFICIENT_TOKENS, geometry.step_tokens, geometry.pool_tokens // 4)
        batch_s, _, _ = step(2, tokens)
        window_tokens = llama_cpp.llama_model_n_swa(self._model)
        recurrent = llama_cpp.llama_model_is_recurrent(self._model) or llama_cpp.llama_model_is_hybrid(
            self._model
        )
        rewinds = not window_tokens and not recurrent and self._carry_out(Trim(0, 1))
        self.rearrange([Trim(0, 0)])

        window_token_bytes = part_2 - part_1 if window_tokens else 0
        token_bytes = whole_2 - whole_1 - window_token_bytes
        fixed_bytes = whole_1 - token_bytes - window_token_bytes
        traits = MemoryTraits(rewinds, token_bytes, window_tokens, window_token_bytes, fixed_bytes)
        base_s = min(base_s, batch_s / 2)
        return traits, StepCosts(base_s, (batch_s - base_s) / tokens)


def _own_pages(size_bytes: int) -> mmap.mmap:
    """Memory that goes back to the system when it is dropped, which malloc's often does not."""
    return mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)


class _Batch:
    """A `llama_batch` over numpy arrays, so that it is written with a few slice assignments."""

    def __init__(self, geometry: Geometry) -> None:
        size = geometry.step_tokens
        self._ids = np.arange(geometry.sequences, dtype=np.int32)
        self._id_addresses = [self._ids.ctypes.data + 4 * sequence for sequence in range(geometry.sequences)]
        self._tokens, self._positions = np.zeros(size, np.int32), np.zeros(size, np.int32)
        self._id_counts, self._id_pointers = np.ones(size, np.int32), np.zeros(size, np.uintp)
        self._wanted = np.zeros(size, np.int8)
        self._struct = llama_cpp.llama_batch()
        arrays: dict[str, np.ndarray] = {
            "token": self._tokens,
            "pos": self._positions,
            "n_seq_id": self._id_counts,
            "seq_id": self._id_pointers,
            "logits": self._wanted,
        }
        for name, array in arrays.items():
            setattr(self._struct, name, array.ctypes.data_as(type(getattr(self._struct, name))))

    def fill(self, chunks: list[Chunk]) -> Pointer:
        tokens, positions, ids, rows = list[int](), list[int](), list[int](), list[int]()
        for _, sequence, start, new, outputs in chunks:
            tokens += new
            positions += range(start, start + len(new))
            ids += [self._id_addresses[sequence]] * len(new)
            rows += range(len(tokens) - outputs, len(tokens))
        size = self._struct.n_tokens = len(tokens)
        self._tokens[:size], self._positions[:size], self._id_pointers[:size] = tokens, positions, ids
        self._wanted.fill(0)
        self._wanted.put(rows, 1)
        return self._struct
