"""Choose the slots and the step size from a replay's results, and explain the limits in sentences."""

import math
from collections.abc import Iterator, Sequence

from homeserve.loadgen.speed import ServerSpeed
from homeserve.tuning.caveats import batching_pays, describe_batching
from homeserve.tuning.objective import Objective
from homeserve.tuning.result import (
    GOOD_SHARE,
    MEMORY_RULES,
    CandidateLimits,
    Demand,
    Recommendation,
    ReplayResult,
)
from homeserve.values.text import counted, format_bytes, format_duration, format_forecast, format_rate

_LEAST_STEP_TOKENS = 64  # below this a CPU's attention is not tiled, and a GPU's pass is wasted
_APP_PROMPT_TOKENS = {"Open WebUI": 6_600, "coding agents": 12_000}
"""The tokens that each app's instructions and tools take, before the user's first message."""
_APP_PROMPT_MARGIN = 1.2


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


def choose_step_tokens(objective: Objective, speed: ServerSpeed, most_tokens: int) -> int:
    """Halve the step size until a full step takes at most `step_s`, since new requests wait for it."""
    tokens = most_tokens
    while (
        objective.step_s
        and tokens // 2 >= _LEAST_STEP_TOKENS
        and tokens / speed.prefill_tokens_per_s > objective.step_s
    ):
        tokens //= 2
    return tokens


def recommend(
    result: ReplayResult, objective: Objective, limits: CandidateLimits, speed: ServerSpeed | None
) -> Recommendation:
    """Make a recommendation of these limits, with reasons. They may be the owner's choice, not ours."""
    chosen = choose_slots(result, objective)
    reasons = [
        *(_why_these_slots(result, objective, chosen) if chosen == limits.slots else ()),
        *_compare_with_chosen(result, limits.slots, chosen),
        *describe_batching(result),
        *_why_this_context(result, limits, speed),
        *_why_this_pool(limits),
        _why_this_step(limits, objective, speed),
        _whether_proven(result, limits),
    ]
    level, worst_case = result.level(limits.slots), result.worst_case(limits)
    trial = result.demand.trial(limits.slots) if result.demand else None
    return Recommendation(
        **dict(limits),
        reasons=reasons,
        meets_targets=level.meets_targets if level else None,
        batching_pays=batching_pays(result),
        goodput=trial.goodput if trial else None,
        proven=bool(worst_case and worst_case.outcome == "passed"),
        proof=worst_case.proof if worst_case else None,
    )


def describe_demand(demand: Demand) -> str:
    if demand.rate_per_minute is None:
        return "these arrivals"
    return f"busy spells of {format_rate(demand.rate_per_minute)} requests a minute"


def _why_these_slots(result: ReplayResult, objective: Objective, slots: int) -> Iterator[str]:
    name, demand, stop = counted(slots, "slot"), result.demand, result.stopped_by
    trial = demand.trial(slots) if demand else None
    if demand is None or trial is None or result.cannot_judge:
        start = "starts from" if slots == objective.start_slots else "comes nearest to its usual number with"
        yield (
            f"This replay cannot judge the slots: {result.cannot_judge}. "
            f"The {result.profile} objective {start} {name}, which it keeps."
        )
    else:
        others = [f"{each.goodput:.0%} with {each.slots}" for each in demand.trials if each is not trial]
        yield (
            f"With {name}, {trial.goodput:.0%} of requests are on time in {describe_demand(demand)}"
            + (f", against {', '.join(others)}." if others else ".")
        )
        if why := _what_decided(demand, objective, slots):
            yield why
        if max(each.goodput for each in demand.trials) < GOOD_SHARE:
            yield (
                f"No number of slots keeps {GOOD_SHARE:.0%} on time. A smaller model or quantization would "
                "be faster; or relax the targets under `classes`."
            )
    if stop and result.level(stop.concurrency):
        yield f"No level above {stop.concurrency} was played. {stop.reason}"
    elif stop:
        yield f"Level {stop.concurrency} was not played. {stop.reason}"


def _what_decided(demand: Demand, objective: Objective, slots: int) -> str | None:
    if objective.prefer == "reply_speed":
        return "A reply is fastest when it has the box to itself."
    if objective.prefer == "throughput" and demand.rate_per_minute:
        return "No other number wrote more tokens a second, beyond the noise."
    if objective.prefer == "headroom" and slots < demand.trials[-1].slots:
        return "More slots would leave less memory free."
    if sum(trial.near_best for trial in demand.trials) == 1:
        return None
    usual = "the nearest to the usual number" if slots != objective.start_slots else "the usual number"
    return (
        f"Of those within the noise of the best, that is {usual if demand.rate_per_minute else 'the fewest'}."
    )


def _compare_with_chosen(result: ReplayResult, slots: int, chosen: int | None) -> Iterator[str]:
    """Say what is gained and lost by taking `slots` in place of the `chosen` number."""
    name, level = counted(slots, "slot"), result.level(slots)
    if level is None:
        yield f"Speed with {name} was not measured."
    if chosen in (None, slots):
        return
    changes, best, demand = [], result.level(chosen), result.demand
    if demand and (ours := demand.trial(slots)) and (theirs := demand.trial(chosen)):
        alike = ", which is within the noise" if ours.near_best and theirs.near_best else ""
        changes.append(f"on time {theirs.goodput:.0%} → {ours.goodput:.0%} of requests{alike}")
    if level and best and (new := level.reply_tokens_per_s) and (old := best.reply_tokens_per_s):
        changes.append(f"one reply {format_rate(old)} → {format_rate(new)} tokens/s with every slot busy")
    fits = result.fit(chosen), result.fit(slots)
    if len(sizes := [format_bytes(fit.budget_bytes) for fit in fits if fit and fit.budget_bytes]) == len(
        fits
    ):
        changes.append(f"memory needed {' → '.join(sizes)}")
    if changes:
        yield f"From {chosen} to {name}: {'; '.join(changes)}."
    if level and not level.safe:
        yield level.breaches[0].reason


def _why_this_context(
    result: ReplayResult, limits: CandidateLimits, speed: ServerSpeed | None
) -> Iterator[str]:
    fit = result.fit(limits.slots)
    bound = fit.context_bound if fit and fit.limits and fit.limits.context == limits.context else None
    why = {
        "wanted": "that is all that was asked for",
        "trained": "that is the length the model was trained on",
        "memory": "that is the most that fits with the headroom kept free",
        "time": "this box would be too slow to read more. `--context` overrules that",
        "pool": "that is the size of the pool",
        None: "that is what was chosen",
    }[bound]
    failed = [
        run
        for run in result.worst_cases
        if run.outcome == "failed" and run.limits.slots == limits.slots and run.limits.pool > limits.pool
    ]
    if failed:
        yield f"The worst case failed with a pool of {failed[-1].limits.pool:,} tokens. {failed[-1].reason}"
        why = why if bound else "that is the size of the pool"
    yield f"The context is {limits.context:,} tokens, since {why}."
    cramped = [
        f"{app} ({tokens:,})"
        for app, tokens in _APP_PROMPT_TOKENS.items()
        if limits.context < _APP_PROMPT_MARGIN * tokens
    ]
    if cramped:
        yield f"That leaves little or no room beside the opening tokens of {' and '.join(cramped)}."
    run = result.worst_case(limits)
    if run and run.full_prompt_s:
        crowded = ", among the other slots" if limits.slots > 1 else ""
        yield f"A prompt that fills it took {format_forecast(run.full_prompt_s)} to read{crowded}."
    elif speed:
        reading = format_forecast(speed.prefill_s(limits.context))
        yield f"Going by shorter ones, a prompt that fills it would take about {reading} to read."


def _why_this_pool(limits: CandidateLimits) -> Iterator[str]:
    if limits.shares_pool:
        yield (
            f"The slots share a pool of {limits.pool:,} tokens. When conversations together outgrow it, the "
            "least urgent pauses until there is room; none fails. For nobody ever to pause, the context "
            f"would have to be {limits.pool // limits.slots:,}."
        )
    elif limits.slots > 1:
        yield f"The pool is {limits.pool:,} tokens, so every slot can be full at once."


def _why_this_step(limits: CandidateLimits, objective: Objective, speed: ServerSpeed | None) -> str:
    if speed is None:
        return f"The step size stays at {limits.step_tokens} tokens."
    full_s = format_duration(limits.step_tokens / speed.prefill_tokens_per_s)
    if objective.step_s is None:
        return f"Steps hold {limits.step_tokens} tokens, about {full_s} of work: large steps read fastest."
    return (
        f"Steps hold up to {limits.step_tokens} tokens, so a new request waits about {full_s} for one to end."
    )


def _whether_proven(result: ReplayResult, limits: CandidateLimits) -> str:
    if (last := result.worst_case(limits)) is None:
        return "These limits are unproven: the worst case, with the pool full, has not run on them."
    return f"These limits are {'proven' if last.outcome == 'passed' else 'unproven'}. {last.reason}"
