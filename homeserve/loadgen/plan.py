"""Scale a workload to a server's speed and a time budget, and send its requests.

A level is the concurrency of one run. Each `play_` function returns one sample for each request, in the order
in which they were sent.
"""

import asyncio
import math
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from homeserve.loadgen.metrics import ClassTargets, Measurement, measure
from homeserve.loadgen.sample import PlannedRequest, Sample
from homeserve.loadgen.script import RequestShape, draw_shapes, with_poisson_arrivals, write_script
from homeserve.loadgen.server import Server
from homeserve.loadgen.speed import ServerSpeed
from homeserve.loadgen.watch import LocalProcess, watch_peaks
from homeserve.loadgen.workload import Workload
from homeserve.values.errors import UsageError

OnSample = Callable[[Sample], None]
_MOST_REQUESTS = 200
"""The most requests in a level: twice what a p99 needs. A faster box just finishes sooner."""
_SMALL_ROUND_REQUESTS = 32
_MILD_SCALE, _SMALLEST_SCALE = 0.2, 0.02
_FEWEST_REQUESTS = 2
_LEVEL_1_LOAD = 0.4
"""The share of time for which timed arrivals keep the box busy at level 1, if they name no rate."""
_USUAL_STEP_TOKENS = 512
_ARRIVAL_SPREAD_S = 1.0
_SHORT_CONVERSATION_TOKENS = 512


class _Sender:
    """Sends the requests of one run, and collects their samples."""

    def __init__(self, server: Server, on_sample: OnSample | None) -> None:
        self.origin_s = asyncio.get_running_loop().time()
        self._server = server
        self._on_sample = on_sample
        self._samples: list[Sample] = []

    async def send_in_turn(self, requests: Iterable[PlannedRequest]) -> None:
        for request in requests:
            self._samples.append(await self._server.send(request, self.origin_s))
            if self._on_sample:
                self._on_sample(self._samples[-1])

    def samples(self) -> list[Sample]:
        return sorted(self._samples, key=lambda sample: sample.sent_s)


async def play_closed(
    server: Server, requests: Sequence[PlannedRequest], clients: int, on_sample: OnSample | None = None
) -> list[Sample]:
    """Run a closed loop: each client sends the next request as soon as its last one has ended."""
    sender, backlog = _Sender(server, on_sample), iter(requests)
    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(sender.send_in_turn(backlog))
    return sender.samples()


async def play_waves(
    server: Server, requests: Sequence[PlannedRequest], wave_size: int, on_sample: OnSample | None = None
) -> list[Sample]:
    """Send `wave_size` requests at once, and the next wave when all of them have ended."""
    sender = _Sender(server, on_sample)
    for start in range(0, len(requests), wave_size):
        async with asyncio.TaskGroup() as group:
            for request in requests[start : start + wave_size]:
                group.create_task(sender.send_in_turn([request]))
    return sender.samples()


async def play_timed(
    server: Server, requests: Sequence[PlannedRequest], on_sample: OnSample | None = None
) -> list[Sample]:
    """Run an open loop: send each request at its `at_s`, however far behind the server is."""
    sender = _Sender(server, on_sample)
    async with asyncio.TaskGroup() as group:
        for request in sorted(requests, key=lambda request: request.at_s):
            await asyncio.sleep(sender.origin_s + request.at_s - asyncio.get_running_loop().time())
            group.create_task(sender.send_in_turn([request]))
    return sender.samples()


@dataclass(frozen=True, slots=True)
class LoadPlan:
    """A workload scaled for one server: how many requests each level sends, and how long they are."""

    workload: Workload
    speed: ServerSpeed
    count: int
    """Requests in each level. A level with more clients than this gets one request for each client."""
    scale: float = 1.0
    """Below 1, lengths are cut to this share so that the replay ends in time."""
    context_tokens: int | None = None
    step_tokens: int = _USUAL_STEP_TOKENS
    pool_tokens: int | None = None
    """The total tokens that a context-filling workload holds. None gives each request a whole context."""

    def shapes(self, level: int) -> list[RequestShape]:
        workload = self.workload
        at_once = level * workload.wave_size if workload.arrivals == "waves" else level
        if workload.fills_context:
            return self._pool_filling_shapes(at_once)
        if workload.arrivals != "scripted":
            return self._draw(max(self.count, at_once), self.scale)
        # Shrink the arrival times by as much as the work has shrunk, so that the load stays the same.
        shapes = self._draw(self.count, self.scale)
        shrink = self._busy_s(shapes) / self._busy_s(self._draw(self.count, 1)) if self.scale < 1 else 1
        return [replace(shape, at_s=shape.at_s * shrink) for shape in shapes]

    def _draw(self, count: int, scale: float) -> list[RequestShape]:
        estimator = self.speed.estimator
        return draw_shapes(self.workload, count, estimator, scale=scale, context_tokens=self.context_tokens)

    def _pool_filling_shapes(self, at_once: int) -> list[RequestShape]:
        """Draw one wave of conversations that together fill the pool, the longest first."""
        context = self.context_tokens
        if context is None:
            raise UsageError(
                "This workload fills the context, whose size the server does not tell. Add --context."
            )
        left = self.pool_tokens or at_once * context
        count = max(at_once, math.ceil(left / context))
        # The replies must overlap, so the first has to last while the others arrive and while their prompts
        # are read. Meanwhile it gains one token a step.
        steps = min(left, at_once * context) / max(1, self.step_tokens - at_once) if at_once > 1 else 0
        extra_tokens = math.ceil(max(steps, _ARRIVAL_SPREAD_S * self.speed.decode_tokens_per_s))
        shortest = min(_SHORT_CONVERSATION_TOKENS + 2 * extra_tokens, left // count)
        shapes = []
        for number in range(count):
            tokens = max(shortest, min(context, left - shortest * (count - 1 - number)))
            left -= tokens
            drawn = draw_shapes(
                self.workload,
                number + 1,
                self.speed.estimator,
                context_tokens=tokens,
                extra_reply_tokens=extra_tokens,
            )
            shapes.append(drawn[number])
        return shapes

    def _busy_s(self, shapes: Sequence[RequestShape]) -> float:
        """Estimate the time to serve these requests one by one: about the longest a level takes."""
        return sum(self.speed.request_s(shape.new_tokens, shape.reply_tokens) for shape in shapes)

    def rate_per_s(self, level: int) -> float:
        if self.workload.rate_per_minute:
            return level * self.workload.rate_per_minute / 60
        shapes = self.shapes(level)
        return level * _LEVEL_1_LOAD * len(shapes) / self._busy_s(shapes)

    def expected_s(self, level: int) -> float:
        shapes = self.shapes(level)
        shared = {(shape.kind.name, shape.kind.request_class): shape.shared_tokens for shape in shapes}
        warm_up_s = sum(self.speed.prefill_s(tokens) for tokens in shared.values() if tokens)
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
        # A private daemon starts with an empty cache. Any other server may have cached an earlier run's text.
        script = write_script(
            self.shapes(level),
            self.speed.estimator,
            str(workload.seed if process.pid else secrets.token_hex()),
        )
        await play_closed(server, script.warm_up, 1)
        async with watch_peaks(server, process) as peaks:
            match workload.arrivals:
                case "closed":
                    samples = await play_closed(server, script.requests, level, on_sample)
                case "waves":
                    samples = await play_waves(server, script.requests, level * workload.wave_size, on_sample)
                case "timed":
                    requests = with_poisson_arrivals(script.requests, self.rate_per_s(level), workload.seed)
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
    """Choose the number and length of requests so that all the runs fit in `budget_s`.

    `plays` has each run's level. A fast box gets more requests; a slow one shorter ones, and then fewer. On a
    very slow box even the smallest plan overruns the budget.
    """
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
    # Unless the replay must be quick, overrun the budget a little before shortening the requests.
    allowed_s = budget_s if quick else budget_s * 1.3
    concessions = [(_MILD_SCALE, top), (_SMALLEST_SCALE, _FEWEST_REQUESTS if quick else top)]
    for least_scale, least_count in concessions:
        while total_s(plan) > allowed_s and plan.scale > least_scale:
            shorter = replace(plan, scale=plan.scale * 0.8)
            if total_s(shorter) > 0.99 * total_s(plan):
                break  # the arrivals set the pace, not the lengths
            plan = shorter
        while total_s(plan) > allowed_s and plan.count > least_count:
            plan = replace(plan, count=plan.count - max(1, plan.count // 8))
    return plan
