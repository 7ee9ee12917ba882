"""Turn a plan into tokens: have the runner compute it, and each request's sampler choose."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from homeserve.engine.worker.sampling import Logits, Sampler, SamplingError, log_softmax, top_tokens
from homeserve.scheduler.costs import StepCosts
from homeserve.scheduler.plan import Chunk, MemoryTraits, Operation, Plan, Result
from homeserve.values.errors import HomeserveError
from homeserve.values.jobs import QUICK_GRAMMAR_CHARACTERS, Job, Token

_LOSS_INTERVAL_S = 60.0  # losing the cache twice within this is a fault, not an accident
_NICENESS = 10


class CacheLostError(HomeserveError):
    """The runner could not do as planned, and its memory can no longer be trusted."""


class Runner(Protocol):
    @property
    def traits(self) -> MemoryTraits: ...
    @property
    def costs(self) -> StepCosts: ...
    @property
    def end_tokens(self) -> Sequence[int]: ...

    def sampler(self, job: Job) -> Sampler:
        """May raise SamplingError. With a grammar it is slow, and is called from another thread."""

    def warm_up_grammars(self) -> object:
        """Do the slow part of a first grammar ahead of time. Called from another thread."""

    def piece(self, token: int) -> bytes: ...

    def rearrange(self, operations: list[Operation]) -> None:
        """May raise CacheLostError."""

    def compute(self, chunks: list[Chunk]) -> list[Logits]:
        """Each chunk's rows of logits, valid until the next call. May raise CacheLostError."""

    def lengths(self) -> list[int]:
        """How many tokens each sequence really holds."""

    def clear(self) -> None:
        """Empty every sequence, and forget everything saved."""


class Executor:
    def __init__(self, runner: Runner, on_prepared: Callable[[], None], clock: Callable[[], float]) -> None:
        """`on_prepared` is called from another thread when `take_prepared` has something new."""
        self.native_s = 0.0
        """What the last plan spent in the runner."""
        self._runner = runner
        self._on_prepared = on_prepared
        self._clock = clock
        self._samplers: dict[str, Sampler] = {}
        self._preparing: dict[str, tuple[Job, Future[Sampler]]] = {}
        # Two queues, so that a small grammar never waits for a large one.
        self._quick, self._slow = ThreadPoolExecutor(1), ThreadPoolExecutor(1, initializer=_give_way)
        self._lost_s = -_LOSS_INTERVAL_S

    @property
    def preparing(self) -> bool:
        return bool(self._preparing)

    def prepare(self, job: Job) -> None:
        """Make the job's sampler. A suspect's is made here and now, so that a crash points to it."""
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
        """Each job whose sampler is ready, or with the reason that it cannot have one."""
        for job, sampler in [entry for entry in self._preparing.values() if entry[1].done()]:
            del self._preparing[job.id]
            try:
                self._samplers[job.id] = sampler.result()
            except SamplingError as error:
                yield job, str(error)
            else:
                yield job, None

    def warm_up(self) -> None:
        self._quick.submit(self._runner.warm_up_grammars)

    def forget(self, request_id: str) -> None:
        if preparing := self._preparing.pop(request_id, None):
            preparing[1].cancel()
        self._samplers.pop(request_id, None)

    def execute(self, plan: Plan) -> Result:
        began_s = self._clock()
        try:
            self._runner.rearrange(plan.operations)
            rearranged_s = self._clock()
            outputs = self._runner.compute(plan.chunks) if plan.chunks else []
        except CacheLostError:
            if began_s - self._lost_s < _LOSS_INTERVAL_S:
                raise
            self._lost_s = began_s
            self._runner.clear()
            return Result(cache_lost=True)
        computed_s = self._clock()
        self.native_s = computed_s - began_s
        result = Result(compute_s=computed_s - rearranged_s)
        for chunk, rows in zip(plan.chunks, outputs, strict=True):
            try:
                sampler = self._samplers[chunk.request_id]
                result.tokens[chunk.request_id] = [self._choose(sampler, row) for row in rows]
            except SamplingError as error:
                result.failures[chunk.request_id] = str(error)
        return result

    def _choose(self, sampler: Sampler, logits: Logits) -> Token:
        piece = self._runner.piece
        if sampler.logprobs is None:
            return Token(chosen := sampler.sample(logits), piece(chosen))
        logprobs = log_softmax(logits)
        best = top_tokens(logprobs, sampler.logprobs).tolist() if sampler.logprobs else []
        likeliest = tuple(Token(token, piece(token), float(logprobs[token])) for token in best)
        return Token(chosen := sampler.sample(logits), piece(chosen), float(logprobs[chosen]), likeliest)


def _give_way() -> None:
    """On Linux a thread has a niceness of its own."""
    thread = threading.get_native_id()
    os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS)
