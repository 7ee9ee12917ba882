"""Turn a plan into tokens: draft, have the runner compute, and have each request's sampler verify."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from homeserve.kinds.text.worker.drafts.lookup import Lookup
from homeserve.kinds.text.worker.drafts.source import DraftSource
from homeserve.kinds.text.worker.sampling import Logits, Sampler, SamplingError, log_softmax, top_tokens
from homeserve.process.channel import log_to_parent
from homeserve.scheduler.costs import StepCosts
from homeserve.scheduler.drafts import Offer
from homeserve.scheduler.plan import NO_REQUEST, Chunk, MemoryTraits, Operation, Plan, Result, Sampled
from homeserve.scheduler.request import Request
from homeserve.values.engine import EngineParams
from homeserve.values.errors import HomeserveError
from homeserve.values.jobs import QUICK_GRAMMAR_CHARACTERS, Job, Token

_LOSS_INTERVAL_S = 60.0  # losing the cache twice within this time counts as a fault
_NICENESS = 10


class CacheLostError(HomeserveError):
    """The runner could not do as planned, and its memory can no longer be trusted."""


class Runner(Protocol):
    """What the executor needs from a loaded model. `LlamaRunner` is the real one."""

    @property
    def traits(self) -> MemoryTraits: ...
    @property
    def costs(self) -> StepCosts: ...
    @property
    def end_tokens(self) -> Sequence[int]: ...
    @property
    def draft_sources(self) -> Sequence[DraftSource]:
        """The model's own sources of drafts: a prediction head or a draft model."""

    def sampler(self, job: Job) -> Sampler:
        """Build the job's sampler, or raise SamplingError. With a grammar, another thread calls this."""

    def piece(self, token: int) -> bytes: ...

    def rearrange(self, operations: list[Operation]) -> None:
        """Trim, share, save and restore cached sequences. May raise CacheLostError."""

    def launch(self, chunks: list[Chunk]) -> None:
        """Start computing. A GPU goes on after this has returned. May raise CacheLostError."""

    def wait(self, chunks: list[Chunk]) -> list[Logits]:
        """Wait for the device, and return each chunk's logits. They are valid until the next launch."""

    def positions(self) -> list[int]:
        """One past the last position that each sequence really holds."""

    def clear(self) -> None:
        """Empty every sequence, and forget everything saved."""


class Executor:
    """Carries out the scheduler's plans on a runner, and holds each request's sampler."""

    def __init__(
        self,
        runner: Runner,
        params: EngineParams,
        on_prepared: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        """`on_prepared` is called from another thread when `take_prepared` has something new."""
        self.overlaps = False
        """Whether the device did most of the last step after `launch` had returned, as a GPU does."""
        self._runner = runner
        self._on_prepared = on_prepared
        self._clock = clock
        self._end_tokens = set(runner.end_tokens)
        self._most_forced = params.draft_rows
        self._sources = {source.name: source for source in (Lookup(), *runner.draft_sources)}
        self._samplers: dict[str, Sampler] = {}
        self._preparing: dict[str, tuple[Job, Future[Sampler]]] = {}
        # Two queues, so that a small grammar never waits for a large one.
        self._quick, self._slow = ThreadPoolExecutor(1), ThreadPoolExecutor(1, initializer=_lower_priority)
        self._lost_s = -_LOSS_INTERVAL_S
        self._launched: list[Chunk] | None = None
        self._began_s = self._launch_s = self._drafting_s = 0.0

    @property
    def preparing(self) -> bool:
        return bool(self._preparing)

    def prepare(self, job: Job) -> None:
        """Start building the job's sampler, in another thread if it has a grammar to compile.

        A job that is suspected of a crash (`alone`) compiles in this thread, so a new crash points to it.
        """
        if job.grammar and not job.alone:
            threads = self._quick if len(job.grammar) <= QUICK_GRAMMAR_CHARACTERS else self._slow
            sampler = threads.submit(self._runner.sampler, job)
            sampler.add_done_callback(lambda _: self._on_prepared())
        else:
            sampler = Future()
            try:
                sampler.set_result(self._runner.sampler(job))
            except SamplingError as error:
                sampler.set_exception(error)
        self._preparing[job.id] = job, sampler

    def take_prepared(self) -> Iterator[tuple[Job, str | None]]:
        """Yield each job whose sampler has been built, with None, or has failed to build, with the reason."""
        for job, sampler in [entry for entry in self._preparing.values() if entry[1].done()]:
            del self._preparing[job.id]
            try:
                self._samplers[job.id] = sampler.result()
            except SamplingError as error:
                yield job, str(error)
            else:
                yield job, None

    def forget(self, request_id: str) -> None:
        if preparing := self._preparing.pop(request_id, None):
            preparing[1].cancel()
        self._samplers.pop(request_id, None)
        for source in self._sources.values():
            source.forget(request_id)

    def offers(self, request: Request) -> list[Offer]:
        """What each source could draft for this request. The scheduler chooses among them."""
        offers = (source.offer(request) for source in self._sources.values())
        return [self._allowed_part(request.job.id, offer) for offer in offers if offer]

    def launch(self, plan: Plan) -> None:
        """Rearrange the cache, draft, and start the device. Call `finish` next."""
        self._launched, self._began_s = [], self._clock()
        try:
            self._runner.rearrange(plan.operations)
            if plan.chunks:
                drafting_since_s = self._clock()
                self._launched = self._with_drafts(plan)
                self._drafting_s = self._clock() - drafting_since_s
                self._began_s += self._drafting_s
                self._runner.launch(self._launched)
        except CacheLostError as error:
            log_to_parent("warning", f"The cache was lost: {error}. Starting it afresh.")
            if self._began_s - self._lost_s < _LOSS_INTERVAL_S:
                raise
            self._launched, self._lost_s = None, self._began_s
            self._runner.clear()
        self._launch_s = self._clock() - self._began_s

    def finish(self) -> Result:
        """Wait for the device, and sample each request's tokens."""
        if not (chunks := self._launched):
            return Result(cache_lost=chunks is None)
        outputs = self._runner.wait(chunks)
        runner_s = self._clock() - self._began_s
        self.overlaps = self._launch_s < runner_s / 2
        sampled = {
            chunk.request_id: self._verify(self._samplers[chunk.request_id], _draft_in(chunk), rows)
            for chunk, rows in zip(chunks, outputs, strict=True)
            if chunk.request_id != NO_REQUEST
        }
        return Result(runner_s, sampled, self._drafting_s)

    def _allowed_part(self, request_id: str, offer: Offer) -> Offer:
        """Shorten an offer to the tokens that the request's grammar allows, if drafting them is free."""
        sampler = self._samplers[request_id]
        if offer.token_s or not sampler.constrained:
            return offer
        draft = self._sources[offer.source].draft({request_id: len(offer.odds)})[request_id]
        return offer._replace(odds=offer.odds[: sampler.count_allowed(draft)])

    def _with_drafts(self, plan: Plan) -> list[Chunk]:
        drafts: dict[str, list[int]] = {}
        for name in {draft.source for draft in plan.drafts.values()}:
            wanted = {key: draft.most_tokens for key, draft in plan.drafts.items() if draft.source == name}
            drafts |= self._sources[name].draft(wanted)
        chunks = [_with_draft(chunk, drafts.get(chunk.request_id)) for chunk in plan.chunks]
        return _drafts_in_last_pass(chunks) if self._runner.traits.recurrent else chunks

    def _verify(self, sampler: Sampler, draft: list[int], rows: Logits) -> Sampled:
        """Sample a token from each row of logits, and stop at the first that differs from the draft.

        Every token is sampled as it would be without a draft, so drafting never changes a reply.
        """
        tokens, accepted, ends = list[Token](), 0, self._end_tokens
        try:
            for row in rows:
                tokens.append(self._choose(sampler, row))
                if accepted == len(draft) or tokens[-1].id != draft[accepted] or tokens[-1].id in ends:
                    break
                accepted += 1
            if tokens and tokens[-1].id not in ends and sampler.forces:
                for token in sampler.forced(self._most_forced):
                    tokens.append(Token(token, self._runner.piece(token)))
                    if token in ends:
                        break
        except SamplingError as error:
            return Sampled(tokens, len(draft), accepted, str(error))
        return Sampled(tokens, len(draft), accepted)

    def _choose(self, sampler: Sampler, logits: Logits) -> Token:
        piece = self._runner.piece
        if sampler.logprobs is None:
            return Token(chosen := sampler.sample(logits), piece(chosen))
        logprobs = log_softmax(logits)
        best = top_tokens(logprobs, sampler.logprobs).tolist() if sampler.logprobs else []
        likeliest = tuple(Token(token, piece(token), float(logprobs[token])) for token in best)
        return Token(chosen := sampler.sample(logits), piece(chosen), float(logprobs[chosen]), likeliest)


def _with_draft(chunk: Chunk, draft: list[int] | None) -> Chunk:
    return chunk._replace(tokens=chunk.tokens + draft, outputs=1 + len(draft)) if draft else chunk


def _draft_in(chunk: Chunk) -> list[int]:
    return chunk.tokens[len(chunk.tokens) - chunk.outputs + 1 :]


def _drafts_in_last_pass(chunks: list[Chunk]) -> list[Chunk]:
    """Cut the chunks that hold drafts to one length, and put them last.

    Recurrent memory takes a pass for each length. A pass may move other sequences' states, and llama.cpp
    leaves their copies behind: a draft from an earlier pass is then not undone, or undone to another's state.
    """
    rows = min((len(chunk.tokens) for chunk in chunks if chunk.outputs > 1), default=0)

    def cut(chunk: Chunk) -> Chunk:
        excess = min(len(chunk.tokens) - rows, len(_draft_in(chunk)))
        return (
            chunk._replace(tokens=chunk.tokens[:-excess], outputs=chunk.outputs - excess)
            if excess > 0
            else chunk
        )

    return sorted(map(cut, chunks), key=lambda chunk: (chunk.outputs > 1, len(chunk.tokens)))


def _lower_priority() -> None:
    """Lower the priority of the calling thread. On Linux each thread has its own."""
    thread = threading.get_native_id()
    os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS)
