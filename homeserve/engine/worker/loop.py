"""The worker's loop: listen, plan, report, execute, apply."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from homeserve.engine.channel import Channel
from homeserve.engine.protocol import Cancel, Command, Failed, Report, Step, Work
from homeserve.scheduler.costs import StepCosts
from homeserve.scheduler.plan import Chunk, Finished, MemoryTraits, Operation, Plan, Result
from homeserve.scheduler.policy import Policy
from homeserve.scheduler.scheduler import Scheduler
from homeserve.values.geometry import Allocation, Device, Geometry
from homeserve.values.jobs import Job

_POLL_S = 0.002  # while something is due that no message will announce
_LOSS_INTERVAL_S = 60.0  # losing the cache twice within this is a fault, not an accident

Logits = NDArray[np.float32]


class SamplingError(Exception):
    """This request cannot go on. The others can."""


class CacheLostError(Exception):
    """The runner could not do as planned, and has cleared all its memory."""


class Sampler(Protocol):
    def sample(self, logits: Logits) -> int:
        """May raise SamplingError."""


class Runner(Protocol):
    @property
    def traits(self) -> MemoryTraits: ...
    @property
    def costs(self) -> StepCosts: ...
    @property
    def end_tokens(self) -> Sequence[int]: ...
    @property
    def allocations(self) -> list[Allocation]: ...
    @property
    def devices(self) -> list[Device]: ...

    def sampler(self, job: Job) -> Sampler:
        """May be slow for a job with a grammar, and is then called from another thread."""

    def piece(self, token: int) -> bytes: ...

    def rearrange(self, operations: list[Operation]) -> None:
        """May raise CacheLostError."""

    def compute(self, chunks: list[Chunk]) -> list[Logits]:
        """Logits for each chunk that samples, valid until the next call. May raise CacheLostError."""


class Loop:
    def __init__(self, channel: Channel, runner: Runner, geometry: Geometry, policy: Policy) -> None:
        self._channel = channel
        self._runner = runner
        self._scheduler = Scheduler(
            geometry, policy, runner.traits, runner.costs, frozenset(runner.end_tokens), time.monotonic
        )
        self._samplers: dict[str, Sampler] = {}
        self._compiler = ThreadPoolExecutor(max_workers=2)
        self._compiling: dict[str, tuple[Job, Future[Sampler]]] = {}
        self._failures: list[Failed] = []
        self._lost_s = -_LOSS_INTERVAL_S

    def run(self) -> None:
        """Until the supervisor hangs up, which raises EOFError."""
        step: Step | None = None
        while True:
            began_s = time.monotonic()
            self._listen()
            plan = self._scheduler.plan()
            self._report(step, plan)
            step = self._execute(plan, began_s)
            if not plan.chunks:
                expecting = self._scheduler.waiting or self._compiling
                self._obey(self._channel.receive(_POLL_S if expecting else None))

    def _listen(self) -> None:
        while command := self._channel.receive(0):
            self._obey(command)
        for job, sampler in [entry for entry in self._compiling.values() if entry[1].done()]:
            del self._compiling[job.id]
            try:
                self._submit(job, sampler.result())
            except SamplingError as error:
                self._failures.append(Failed(job.id, str(error)))

    def _obey(self, command: Command | None) -> None:
        match command:
            case Job() if command.grammar:
                self._compiling[command.id] = command, self._compiler.submit(self._runner.sampler, command)
            case Job():
                self._submit(command, self._runner.sampler(command))
            case Cancel(request_id):
                if compiling := self._compiling.pop(request_id, None):
                    compiling[1].cancel()
                self._samplers.pop(request_id, None)
                self._scheduler.cancel(request_id)
            case Policy():
                self._scheduler.reconfigure(command)

    def _submit(self, job: Job, sampler: Sampler) -> None:
        self._samplers[job.id] = sampler
        self._scheduler.submit(job)

    def _report(self, step: Step | None, plan: Plan) -> None:
        changes = [*self._failures, *self._scheduler.take_changes()]
        self._failures.clear()
        for change in changes:
            if isinstance(change, Finished | Failed):
                self._samplers.pop(change.request_id, None)
        cache = self._scheduler.cache
        usage = cache.active_cells, cache.used_cells, cache.store.used_bytes
        expected_s = plan.expected_s if plan.chunks else None
        self._channel.send(Report(time.monotonic(), step, changes, expected_s, *usage))

    def _execute(self, plan: Plan, began_s: float) -> Step | None:
        handed_over_s = time.monotonic()
        try:
            self._runner.rearrange(plan.operations)
            if not plan.chunks:
                return None
            rearranged_s = time.monotonic()
            logits = iter(self._runner.compute(plan.chunks))
        except CacheLostError:
            if handed_over_s - self._lost_s < _LOSS_INTERVAL_S:
                raise
            self._lost_s = handed_over_s
            self._scheduler.forget_cache()
            return None
        computed_s = time.monotonic()

        result, work = Result(computed_s - rearranged_s), list[Work]()
        for chunk in plan.chunks:
            token = self._sample(chunk.request_id, next(logits)) if chunk.sample else None
            piece = b""
            if token is not None:
                result.tokens[chunk.request_id], piece = token, self._runner.piece(token)
            work.append((chunk.request_id, len(chunk.tokens), chunk.end, token, piece))
        self._scheduler.apply(plan, result)
        return Step(time.monotonic() - began_s, computed_s - handed_over_s, plan.over_target, work)

    def _sample(self, request_id: str, logits: Logits) -> int | None:
        try:
            return self._samplers[request_id].sample(logits)
        except SamplingError as error:
            self._failures.append(Failed(request_id, str(error)))
            return None
