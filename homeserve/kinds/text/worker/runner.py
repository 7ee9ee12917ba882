"""Carry out plans in llama.cpp."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from homeserve.kinds.text.worker.drafts.draft_model import DraftModel
from homeserve.kinds.text.worker.drafts.drafter import Drafter
from homeserve.kinds.text.worker.drafts.heads import Eagle, GemmaHead, MtpHead
from homeserve.kinds.text.worker.executor import CacheLostError
from homeserve.kinds.text.worker.grammar import GrammarConstraint
from homeserve.kinds.text.worker.sampling import Logits, Sampler
from homeserve.kinds.text.worker.saved import SavedStates
from homeserve.kinds.text.worker.thought_budget import ThoughtLimiter
from homeserve.kinds.text.worker.warm_up import measure_costs, read_traits
from homeserve.llama.native.context import (
    CacheFullError,
    Context,
    Rows,
    joint_allocations,
    open_side_context,
)
from homeserve.llama.native.devices import open_devices
from homeserve.llama.native.model import load_model
from homeserve.llama.native.vocabulary import load_grammar_tokenizer
from homeserve.scheduler.plan import Chunk, Forget, Operation, Restore, Save, Share, Trim
from homeserve.values.engine import HOST, EngineParams
from homeserve.values.errors import HomeserveError, NoGpuError
from homeserve.values.jobs import Job

_NO_LOGITS = np.empty((0, 0), np.float32)
_DRAFTERS: dict[str | None, Callable[[Context, Context, EngineParams], Drafter]] = {
    "mtp": MtpHead,
    "gemma4": GemmaHead,
    "eagle3": Eagle,
    "model": DraftModel,
}


class LlamaRunner:
    """The `Runner` for a real model. One thread owns it, except that `sampler` may be called from another."""

    rows_file: int
    """The descriptor that pictures are read from."""

    def __init__(self, model_path: Path, params: EngineParams) -> None:
        self.devices = list(open_devices(params.placement).values())
        # Build the grammar tokenizer now: it holds the GIL for up to a second, which would stall a reply.
        with ThreadPoolExecutor(1) as beside:
            grammar_tokenizer = beside.submit(load_grammar_tokenizer, model_path)
            context = self._context = Context(
                load_model(model_path, params.placement, mtp_head=params.mtp_head), params
            )
            side = open_side_context(context, params)
        self._grammar_tokenizer = grammar_tokenizer.result()
        self.vocab = context.vocab
        self.allocations = joint_allocations(context, side)
        self._check_grant(params)

        self.end_tokens = self.vocab.end_tokens()
        self._suppressed_tokens = self.vocab.suppressed_tokens()
        self.saved = SavedStates()
        self._pieces: dict[int, bytes] = dict.fromkeys(self.end_tokens, b"")
        # A head changes what the model's steps put out, so it comes before they are measured.
        drafter = side and _DRAFTERS[params.drafter](side, context, params)
        self.draft_sources = [drafter] if drafter else []
        self._hidden = drafter.hidden if drafter else None
        self._hidden_bytes = self._hidden.state_bytes if self._hidden else 0
        traits = read_traits(context, params)
        self.traits = replace(traits, fixed_bytes=traits.fixed_bytes + self._hidden_bytes)
        self.costs = measure_costs(context, params, self.traits)

    def sampler(self, job: Job) -> Sampler:
        grammar = GrammarConstraint(self._grammar_tokenizer, job.grammar) if job.grammar else None
        limiter = job.thought_budget and ThoughtLimiter(job.thought_budget, self.piece, grammar)
        return Sampler(job, self.end_tokens, limiter or grammar, self._suppressed_tokens)

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self.vocab.piece(token)
        return self._pieces[token]

    def rearrange(self, operations: list[Operation]) -> None:
        for operation in operations:
            if not self._carry_out(operation):
                raise CacheLostError(f"llama.cpp refused {operation}")
        self.saved.drop_spare()

    def launch(self, chunks: list[Chunk]) -> None:
        try:
            for chunk in chunks:
                if chunk.block:
                    self._context.compute_picture(chunk, chunk.block, self._picture_rows(chunk))
            if texts := [chunk for chunk in chunks if not chunk.block]:
                self._context.launch(texts)
        except CacheFullError as error:
            raise CacheLostError(str(error)) from None

    def wait(self, chunks: list[Chunk]) -> list[Logits]:
        texts = [chunk for chunk in chunks if not chunk.block]
        logits = iter(self._context.wait(texts) if texts else ())
        if self._hidden:
            self._hidden.record(chunks)
        return [_NO_LOGITS if chunk.block else next(logits) for chunk in chunks]

    def positions(self) -> list[int]:
        return self._context.positions()

    def clear(self) -> None:
        self._context.clear()
        self.saved.clear()

    def _picture_rows(self, chunk: Chunk) -> Rows:
        rows = np.empty((len(chunk.tokens), self._context.input_width), np.float32)
        os.preadv(self.rows_file, [rows.data], ~chunk.tokens[0] * rows[0].nbytes)
        return rows

    def _carry_out(self, operation: Operation) -> bool:
        context, hidden = self._context, self._hidden
        match operation:
            case Trim(sequence, tokens, lag):
                return context.trim(sequence, tokens - lag)
            case Share(source, sequence, tokens, lag):
                context.share(source, sequence, tokens - lag)
                if hidden:
                    hidden.share(source, sequence)
            case Save(sequence, key, checkpoint):
                state = self.saved.add(key, context.state_bytes(sequence, checkpoint) + self._hidden_bytes)
                if hidden:
                    hidden.save(sequence, state)
                return context.save(sequence, checkpoint, state)
            case Restore(sequence, key, checkpoint):
                if hidden:
                    hidden.restore(sequence, self.saved[key])
                return context.restore(sequence, checkpoint, self.saved[key])
            case Forget(key):
                self.saved.forget(key)
        return True

    def _check_grant(self, params: EngineParams) -> None:
        """Raise if the weights missed the expected GPU, or llama.cpp gave a smaller cache than asked for."""
        on_cards = sum(found.weights_bytes for found in self.allocations if found.device != HOST)
        if params.placement.offloads and params.placement.gpu_layers != 0 and not on_cards:
            raise NoGpuError(
                "A GPU is expected, but the weights did not land on it. Run `homeserve doctor` for the fix, "
                "or set `device: cpu` to run without one."
            )
        sequences, cells = self._context.granted_sequences, self._context.granted_cells
        if sequences < params.sequences or cells < params.pool_tokens:
            raise HomeserveError(
                f"llama.cpp granted {sequences} sequences and {cells:,} cached tokens, not the "
                f"{params.sequences} and {params.pool_tokens:,} asked for. Lower `limits.slots` or "
                "`limits.pool`."
            )
