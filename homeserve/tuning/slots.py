"""Choose the slots from what was played, leaving the objective's starting slots only for a real gain."""

import math
from collections.abc import Sequence

from homeserve.tuning.objective import Objective
from homeserve.tuning.result import MEMORY_RULES, CandidateLimits, ReplayResult


def candidates(result: ReplayResult, objective: Objective) -> list[CandidateLimits]:
    """Return the limits worth comparing: with enough context, and below any level that failed."""
    if not any(level.completed and not level.engine_restarts for level in result.levels):
        return []
    breaches = [
        *(each for level in result.levels for each in level.breaches),
        *filter(None, [result.stopped_by]),
    ]
    broken = min(
        (each.concurrency for each in breaches if each.rule in (*MEMORY_RULES, "errors")), default=math.inf
    )
    first, *others = (fit.limits for fit in result.fits if fit.limits)
    least_tokens = min(objective.least_context_tokens, first.context)
    # The first is always kept, since the worst case will shrink its pool until it is safe.
    return [first, *(each for each in others if each.slots < broken and each.context >= least_tokens)]


def choose_slots(result: ReplayResult, objective: Objective) -> int | None:
    """Pick the number of slots: the objective's usual one, unless another did clearly better.

    Return None if nothing could be served.
    """
    slots = [limits.slots for limits in candidates(result, objective)]
    if objective.prefer == "headroom":
        slots = [each for each in slots if each <= objective.start_slots]
    if not slots:
        return None
    usual = objective.start_slots
    if result.cannot_judge is None and result.demand:
        if objective.prefer == "throughput" and result.demand.rate_per_minute:
            return _fewest_near_the_highest_total(result, slots)
        if objective.prefer != "reply_speed":  # sharing never speeds up one reply
            slots = [
                each.slots for each in result.demand.trials if each.near_best and each.slots in slots
            ] or slots
            # Scripted arrivals are the whole demand, so take the fewest slots that serve them.
            usual = usual if result.demand.rate_per_minute else 1
    return min(slots, key=lambda each: abs(math.log(each / usual)))


def _fewest_near_the_highest_total(result: ReplayResult, slots: Sequence[int]) -> int:
    played = [level for level in result.levels if level.concurrency in slots]
    totals = {
        level.concurrency: level.output_tokens_per_s or 0
        for level in [each for each in played if each.meets_targets] or played
    }
    return next(each for each, total in totals.items() if total * (1 + result.noise) >= max(totals.values()))
