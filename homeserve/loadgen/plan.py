"""Size a workload to a box and a time budget, and play one level of it."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from homeserve.loadgen.metrics import ClassTargets, Measurement, measure
from homeserve.loadgen.play import OnSample, play_closed, play_timed, play_waves
from homeserve.loadgen.script import RequestShape, at_rate, draw, write
from homeserve.loadgen.server import Server
from homeserve.loadgen.speed import ServerSpeed
from homeserve.loadgen.watch import LocalProcess, watching
from homeserve.loadgen.workload import Workload

_MOST_REQUESTS = 200
"""Twice what a p99 needs. A faster box finishes sooner instead."""
_SMALL_ROUND_REQUESTS = 32
_SMALLEST_SCALE = 0.02
_LEVEL_1_LOAD = 0.4
"""Timed arrivals with no rate of their own keep the box this busy at level 1."""
_USUAL_STEP_TOKENS = 512
_ARRIVING_S = 1.0


@dataclass(frozen=True, slots=True)
class LoadPlan:
    workload: Workload
    speed: ServerSpeed
    count: int
    scale: float = 1.0
    """Below 1, every length is cut to this share so that the replay ends in time."""
    context_tokens: int | None = None
    step_tokens: int = _USUAL_STEP_TOKENS

    def shapes(self, level: int) -> list[RequestShape]:
        count, extra_tokens = self.count, 0
        if self.workload.fills_context:
            # One wave is enough. Its first reply must last while the others arrive, and then while their
            # prompts are read, during which it gains a token a step.
            count = level * self.workload.wave_size
            steps = (level - 1) * (self.context_tokens or 0) / max(1, self.step_tokens - level)
            extra_tokens = math.ceil(max(steps, _ARRIVING_S * self.speed.decode_tokens_per_s))
        return draw(
            self.workload,
            count,
            self.speed.estimator,
            scale=self.scale,
            context_tokens=self.context_tokens,
            extra_reply_tokens=extra_tokens,
        )

    def _busy_s(self, shapes: Sequence[RequestShape]) -> float:
        """One request after another, which is about the longest that any level takes."""
        speed = self.speed
        return sum(speed.reading_s(s.new_tokens) + s.reply_tokens / speed.decode_tokens_per_s for s in shapes)

    def rate_per_s(self, level: int) -> float:
        if self.workload.rate_per_minute:
            return level * self.workload.rate_per_minute / 60
        shapes = self.shapes(level)
        return level * _LEVEL_1_LOAD * len(shapes) / self._busy_s(shapes)

    def expected_s(self, level: int) -> float:
        shapes = self.shapes(level)
        shared = {(shape.kind.name, shape.kind.request_class): shape.shared_tokens for shape in shapes}
        warm_up_s = sum(self.speed.reading_s(tokens) for tokens in shared.values() if tokens)
        arriving_s = len(shapes) / self.rate_per_s(level) if self.workload.arrivals == "timed" else 0.0
        busy_s = self._busy_s(shapes)
        return warm_up_s + max(busy_s, arriving_s, *(shape.at_s for shape in shapes))

    async def play(
        self,
        server: Server,
        level: int,
        targets: ClassTargets,
        process: LocalProcess,
        on_sample: OnSample | None = None,
    ) -> Measurement:
        workload = self.workload
        # A daemon of our own starts with an empty cache. Any other may remember an earlier level or replay.
        script = write(
            self.shapes(level),
            self.speed.estimator,
            str(workload.seed if process.pid else secrets.token_hex()),
        )
        await play_closed(server, script.warm_up, 1)
        async with watching(server, process) as peaks:
            match workload.arrivals:
                case "closed":
                    samples = await play_closed(server, script.requests, level, on_sample)
                case "waves":
                    samples = await play_waves(server, script.requests, level * workload.wave_size, on_sample)
                case "timed":
                    requests = at_rate(script.requests, self.rate_per_s(level), workload.seed)
                    samples = await play_timed(server, requests, on_sample)
                case "scripted":
                    samples = await play_timed(server, script.requests, on_sample)
        return measure(samples, level, targets, peaks)


def make_plan(
    workload: Workload,
    speed: ServerSpeed,
    plays: Sequence[int],
    budget_s: float,
    *,
    context_tokens: int | None = None,
    quick: bool = False,
) -> LoadPlan:
    """`plays` has the level of each play to come. A fast box gets more requests, a slow one shorter ones."""
    top = max(plays)
    if workload.arrivals == "scripted":
        unit = least = workload.round_requests
    else:
        unit = workload.round_requests if workload.round_requests <= _SMALL_ROUND_REQUESTS else 1
        if workload.arrivals == "waves":
            unit = top * workload.wave_size
        least = math.ceil(2 * top / unit) * unit
    plan = LoadPlan(workload, speed, least, context_tokens=context_tokens)
    if workload.fills_context or (workload.arrivals == "scripted" and not quick):
        return plan

    def total_s(candidate: LoadPlan) -> float:
        return sum(candidate.expected_s(level) for level in plays)

    if total_s(plan) <= budget_s:
        affordable = min(least * budget_s / total_s(plan), max(_MOST_REQUESTS, workload.round_requests))
        return plan if quick else replace(plan, count=max(least, int(affordable / unit) * unit))
    # Real lengths are worth a somewhat longer wait, unless the wait is what was asked about.
    allowed_s = budget_s if quick else budget_s * 1.3
    while total_s(plan) > allowed_s and plan.scale > _SMALLEST_SCALE:
        shorter = replace(plan, scale=plan.scale * 0.9)
        if total_s(shorter) > 0.99 * total_s(plan):
            break  # the arrivals set the pace, not the lengths
        plan = shorter
    return plan
