"""Choose the step size from a replay's results, and explain the limits in sentences."""

from collections.abc import Iterator

from homeserve.loadgen.speed import ServerSpeed
from homeserve.tuning.caveats import batching_pays, describe_batching
from homeserve.tuning.objective import Objective
from homeserve.tuning.result import GOOD_SHARE, CandidateLimits, Recommendation, ReplayResult
from homeserve.tuning.slots import SlotChoice, choose_slots
from homeserve.values.text import counted, format_bytes, format_duration, format_forecast, format_rate

_LEAST_STEP_TOKENS = 64  # below this a CPU's attention is not tiled, and a GPU's pass is wasted
_APP_PROMPT_TOKENS = {"Open WebUI": 6_600, "coding agents": 12_000}
"""The tokens that each app's instructions and tools take, before the user's first message."""
_APP_PROMPT_MARGIN = 1.2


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
        *(_why_these_slots(result, chosen) if chosen and chosen.slots == limits.slots else ()),
        *_compare_with_chosen(result, limits.slots, chosen.slots if chosen else None),
        *describe_batching(result),
        *_why_this_context(result, limits, speed),
        *_why_this_pool(limits),
        _why_this_step(limits, objective, speed),
        _whether_proven(result, limits),
    ]
    level, worst_case = result.level(limits.slots), result.worst_case(limits)
    return Recommendation(
        **dict(limits),
        reasons=reasons,
        meets_targets=level.meets_targets if level else None,
        batching_pays=batching_pays(result),
        goodput=level.goodput if level else None,
        proven=bool(worst_case and worst_case.outcome == "passed"),
        proof=worst_case.proof if worst_case else None,
    )


def _why_these_slots(result: ReplayResult, chosen: SlotChoice) -> Iterator[str]:
    yield chosen.reason
    level, stop = result.level(chosen.slots), result.stopped_by
    if level and not chosen.cannot_judge:
        if max(each.goodput for each in result.levels) < GOOD_SHARE:
            yield (
                f"No number of slots keeps {GOOD_SHARE:.0%} on time. A smaller model or quantization would "
                "be faster; or relax the targets under `classes`."
            )
        lower = [each for each in result.levels if each.concurrency < chosen.slots]
        if result.workload.arrivals != "scripted" and any(each.goodput > level.goodput for each in lower):
            yield (
                "Fewer slots were more often on time, but had fewer people asking. With as many, the others "
                "would have had to queue."
            )
    if stop and result.level(stop.concurrency):
        yield f"No level above {stop.concurrency} was played. {stop.reason}"
    elif stop:
        yield f"Level {stop.concurrency} was not played. {stop.reason}"


def _compare_with_chosen(result: ReplayResult, slots: int, chosen: int | None) -> Iterator[str]:
    """Say what is gained and lost by taking `slots` in place of the `chosen` number."""
    name, level = counted(slots, "slot"), result.level(slots)
    if level is None:
        yield f"Speed with {name} was not measured."
    if chosen in (None, slots):
        return
    changes, best = [], result.level(chosen)
    if slots < chosen:
        changes.append(f"people queue once {slots + 1} ask at once")
    if level and best and (new := level.reply_tokens_per_s) and (old := best.reply_tokens_per_s):
        changes.append(f"one reply {format_rate(old)} → {format_rate(new)} tokens/s")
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
