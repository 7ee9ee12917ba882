"""Compare numbers of slots by giving each the same requests at the same moments.

The sweep's levels cannot do that: each has as many clients as slots, so nobody queues, and one slot looks
best. A few minutes of real requests would be too noisy. So hundreds are simulated, on the step costs that the
sweep has measured.
"""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from homeserve.loadgen.metrics import ClassTargets, goodput, spread
from homeserve.loadgen.sample import Sample
from homeserve.loadgen.script import RequestShape, bursts
from homeserve.loadgen.text import TokenEstimator
from homeserve.scheduler.policy import Policy
from homeserve.tuning.capacity import BoxCapacity
from homeserve.tuning.objective import Objective, ReplayOptions
from homeserve.tuning.recommend import candidates
from homeserve.tuning.result import Demand, ReplayResult, Trial
from homeserve.tuning.simulation import MeasuredCosts, SimulatedServer, traits_of
from homeserve.values.jobs import REQUEST_CLASSES
from homeserve.values.status import StepView

SIMULATING_SHARE = 0.1
"""The share of a replay's time that is kept for the simulation: about enough for four candidates."""
_REPLY_TOKENS_PER_BUDGET_S = 300
_BURST_COUNTS = range(2, 17)
_MOST_LOAD = 0.8
"""The most load to simulate, as the share of time that serving requests one by one would keep it busy."""
_LEAST_DIFFERENCE = 0.03
"""The smallest difference in goodput that counts, since the simulation is no more exact than this."""
_MOST_NOISE = 0.5
_APART_S = 86_400.0


@dataclass(frozen=True, slots=True)
class SlotComparison:
    """Compares the numbers of slots, from the levels in `result`, and stores that as `result.demand`."""

    result: ReplayResult
    box: BoxCapacity
    options: ReplayOptions
    objective: Objective
    estimator: TokenEstimator

    async def run(self, probe_steps: Sequence[StepView]) -> str | None:
        """Run the comparison. Return None, or the reason why the slots cannot be compared."""
        result, box, workload = self.result, self.box, self.options.workload
        limits = candidates(result, self.objective)
        if not (limits and any(level.steps for level in result.levels)):
            return "the engine's steps were not timed"
        all_params = [box.estimate(each).params for each in limits]
        traits = traits_of(box.planner.shape.cache, all_params[0])
        costs = MeasuredCosts([probe_steps, *(play.steps for _, play in result.plays())], traits)
        result.noise = max(result.noise, costs.speed_variation)
        if obstacle := self._obstacle(len(limits)):
            return obstacle
        if workload.arrivals == "scripted" and not self.options.quick:  # each level already ran all of it
            samples = {each.slots: level.samples for each in limits if (level := result.level(each.slots))}
            result.demand = _compare(samples, result.targets, None, simulated=False)
        else:
            policy = Policy.of(box.settings.changed({"batching": "continuous"}))
            framing = self.estimator.template_tokens
            servers = [SimulatedServer(each, policy, traits, costs, framing) for each in all_params]
            result.demand = await self._simulate(servers)
        return None

    def _obstacle(self, candidate_count: int) -> str | None:
        result = self.result
        if self.options.workload.fills_context:
            return "no household sends only requests that fill the context"
        if len(result.levels) == 1 < candidate_count:
            return "no requests were played together"
        if result.noise > _MOST_NOISE:
            return f"the box's speed varied by {result.noise:.0%}, as it does when other programs are busy"
        if self.objective.prefer == "throughput" and len({level.requests for level in result.levels}) > 1:
            return "there was no time to play the same requests at each level"
        return None

    async def _simulate(self, servers: Sequence[SimulatedServer]) -> Demand:
        context_tokens = min(server.params.context_tokens for server in servers)
        rate_per_minute = self._rate_per_minute(servers[0], context_tokens)
        drawn = self._bursts((rate_per_minute or 0) / 60, context_tokens)
        samples: dict[int, list[Sample]] = {server.params.slots: [] for server in servers}
        for number, burst in enumerate(drawn):
            # Spread the bursts over the range of speeds that was measured, so that no one reading decides.
            slowness = (1 + self.result.noise) ** ((number + 0.5) / len(drawn) - 0.5)
            for server in servers:
                samples[server.params.slots] += server.play(burst, slowness)
                await asyncio.sleep(0)
        return _compare(samples, self.result.targets, rate_per_minute, simulated=True)

    def _rate_per_minute(self, server: SimulatedServer, context_tokens: int) -> float | None:
        workload = self.options.workload
        if workload.arrivals == "scripted":
            return None
        if workload.arrivals == "timed" and workload.rate_per_minute:
            return workload.rate_per_minute
        apart = next(bursts(workload, 1 / _APART_S, self.estimator, context_tokens))
        alone_s = fmean(sample.completion_s for sample in server.play(apart))
        return min(self.objective.requests_per_minute, 60 * _MOST_LOAD / alone_s)

    def _bursts(self, rate_per_s: float, context_tokens: int) -> list[list[RequestShape]]:
        workload, drawn = self.options.workload, list[list[RequestShape]]()
        wave_size = self.objective.start_slots * workload.wave_size if workload.arrivals == "waves" else 1
        endless = bursts(workload, rate_per_s, self.estimator, context_tokens, wave_size)
        left_tokens = _REPLY_TOKENS_PER_BUDGET_S * self.options.budget_s
        while len(drawn) < (_BURST_COUNTS[-1] if left_tokens > 0 else _BURST_COUNTS[0]):
            drawn.append(next(endless))
            left_tokens -= sum(shape.reply_tokens for shape in drawn[-1])
        return drawn


def _compare(
    samples: Mapping[int, Sequence[Sample]], targets: ClassTargets, rate: float | None, *, simulated: bool
) -> Demand:
    """Compute the goodput of each number of slots, and mark those within the noise of the best.

    All got the same requests in the same order, so only the requests on which two differ add noise.
    """
    met = {slots: [each.meets(targets[each.request_class]) for each in own] for slots, own in samples.items()}
    best = max(met.values(), key=sum)

    def trial(slots: int, own: Sequence[Sample]) -> Trial:
        differing = sum(ours != theirs for ours, theirs in zip(met[slots], best, strict=True))
        by_chance = 2 * math.sqrt(differing) if rate else 0  # twice the standard error of a paired count
        classes = {name: [each for each in own if each.request_class == name] for name in REQUEST_CLASSES}
        first_tokens = spread(each.ttft_s for each in own)
        return Trial(
            slots=slots,
            goodput=goodput(own, targets),
            goodput_by_class={name: goodput(theirs, targets) for name, theirs in classes.items() if theirs},
            ttft_p95_s=first_tokens.p95 if first_tokens else None,
            near_best=sum(best) - sum(met[slots]) <= max(by_chance, _LEAST_DIFFERENCE * len(best)),
        )

    trials = [trial(slots, own) for slots, own in samples.items()]
    return Demand(simulated=simulated, requests=len(best), rate_per_minute=rate, trials=trials)
