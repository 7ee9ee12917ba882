"""The concurrency sweep: run the workload at one level after another, until a stop rule fires."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from homeserve.loadgen.metrics import Measurement
from homeserve.loadgen.plan import LoadPlan
from homeserve.loadgen.server import Server
from homeserve.loadgen.watch import LocalProcess
from homeserve.tuning.launcher import StartError
from homeserve.tuning.progress import ProgressTracker
from homeserve.tuning.result import Breach, CandidateLimits, Level, ReplayResult
from homeserve.tuning.rules import StopRules, no_room_breach

Batching = Literal["continuous", "static"]
ServerFor = Callable[[int, Batching], contextlib.AbstractAsyncContextManager[tuple[Server, LocalProcess]]]
"""Opens a server that is ready for one level and batching mode, or raises StartError."""


@dataclass(frozen=True, slots=True)
class ConcurrencySweep:
    """Runs the levels in order and adds each to `result`, on our own daemons or on any other server."""

    result: ReplayResult
    rules: StopRules
    plan: LoadPlan
    tracker: ProgressTracker
    server_for: ServerFor
    start_s: float = 0.0
    """How long `server_for` takes to start a server."""
    deadline_s: float = math.inf
    """After the first run, none is started that would end later than this, by the tracker's clock."""

    async def run(
        self,
        levels: Sequence[int],
        stops: Callable[[Breach], bool],
        static_baselines: Literal["each", "last", "none"],
    ) -> None:
        result = self.result
        self._note_plan()
        for position, level in enumerate(levels):
            ahead = [*levels[position + 1 :]]
            baselines = {"each": levels[position:], "last": levels[-1:], "none": ()}[static_baselines]
            if position and not self._in_time(level):
                reason = "This box is too slow to play that level in a quick replay."
                result.stopped_by = Breach(rule="time", concurrency=level, reason=reason)
                break
            try:
                added = self._add(await self._play(level, "continuous", later=[*ahead, *baselines]))
            except StartError as error:
                result.stopped_by = Breach(
                    rule="out_of_memory" if error.lacked_memory else "errors",
                    concurrency=level,
                    reason=str(error),
                )
                break
            result.stopped_by = next(filter(stops, added.breaches), None)
            if added.safe and static_baselines == "each":
                await self._add_baseline(added, later=[] if result.stopped_by else ahead * 2)
            if result.stopped_by:
                break
        if not result.stopped_by and (left_out := result.fits[len(levels) :]):
            result.stopped_by = no_room_breach(left_out[0])
        if static_baselines == "last" and (safe := [each for each in result.levels if each.safe]):
            await self._add_baseline(safe[-1], later=[])

    def _in_time(self, level: int) -> bool:
        expected_s = self.tracker.pace * (self.start_s + self.plan.expected_s(level))
        return self.tracker.elapsed_s + expected_s <= self.deadline_s

    def _note_plan(self) -> None:
        self.result.workload.scale = self.plan.scale
        if self.plan.workload.arrivals == "timed":
            self.result.workload.rate_per_minute = self.plan.rate_per_s(1) * 60

    def _limits(self, level: int) -> CandidateLimits | None:
        return fit.limits if (fit := self.result.fit(level)) else None

    async def _play(self, level: int, batching: Batching, later: Sequence[int]) -> Measurement:
        """Run one level. `later` has the levels of the runs still to come, to forecast the time left."""
        plan = self.plan
        if limits := self._limits(level):
            plan = replace(plan, step_tokens=limits.step_tokens)
            if plan.workload.fills_context:
                plan = replace(plan, context_tokens=limits.context, pool_tokens=limits.pool)
        name = _stage_name(plan, level) + (", static" if batching == "static" else "")
        later_s = sum(self.start_s + plan.expected_s(each) for each in later)
        async with (
            self.tracker.stage(name, len(plan.shapes(level)), self.start_s + plan.expected_s(level), later_s),
            self.server_for(level, batching) as (server, process),
        ):
            return await plan.play(server, level, self.result.targets, process, self.tracker.count)

    def _add(self, measured: Measurement) -> Level:
        result, total = self.result, measured.output_tokens_per_s
        # Scripted arrivals are the same at every level, and so is their throughput.
        previous = result.levels[-1] if result.levels and result.workload.arrivals != "scripted" else None
        if previous and previous.requests != measured.requests:  # other requests give another throughput
            previous = None
        alone = result.levels[0].output_tokens_per_s if result.levels else total
        level = Level(
            **dict(measured),
            limits=self._limits(measured.concurrency),
            gain=total / alone if alone and total is not None else None,
            breaches=self.rules.judge(measured, previous, result.noise),
        )
        result.levels.append(level)
        return level

    async def _add_baseline(self, level: Level, later: Sequence[int]) -> None:
        if not self._in_time(level.concurrency):
            return
        with contextlib.suppress(StartError):  # a missing baseline is shown as missing
            level.static = await self._play(level.concurrency, "static", later)
        static = level.static.output_tokens_per_s if level.static else None
        if level.concurrency == 1 and static and level.output_tokens_per_s:
            # With one slot both modes do the same work, so their difference measures the noise.
            self.result.noise = max(self.result.noise, abs(static / level.output_tokens_per_s - 1))


def _stage_name(plan: LoadPlan, level: int) -> str:
    if plan.workload.arrivals == "timed":
        return f"{plan.rate_per_s(level) * 60:.0f} a minute"
    return f"{level} at once" if plan.workload.arrivals != "scripted" else f"Level {level}"
