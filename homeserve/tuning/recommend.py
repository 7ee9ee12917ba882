"""From measured levels to limits, with the reasons in plain sentences."""

from collections.abc import Callable, Iterator, Sequence

from homeserve.loadgen.speed import ServerSpeed
from homeserve.tuning.objective import Objective
from homeserve.tuning.result import CandidateLimits, Level, Recommendation, ReplayResult
from homeserve.values.text import counted, format_bytes, format_duration, format_rate

_WORTHWHILE_GAIN = 0.1
_LEAST_STEP_TOKENS = 64  # below this a CPU's attention is not tiled, and a GPU's pass is wasted


def choose_step_tokens(objective: Objective, speed: ServerSpeed, most_tokens: int) -> int:
    """Whoever arrives waits for the running step to end, however urgent they are."""
    tokens = most_tokens
    while (
        objective.step_s
        and tokens // 2 >= _LEAST_STEP_TOKENS
        and tokens / speed.prefill_tokens_per_s > objective.step_s
    ):
        tokens //= 2
    return tokens


def _fewest_near_the_best(
    levels: Sequence[Level], score: Callable[[Level], float | None], noise: float
) -> Level:
    best = max(score(level) or 0 for level in levels)
    return next(level for level in levels if (score(level) or 0) * (1 + noise) >= best)


def choose_level(result: ReplayResult, objective: Objective) -> Level | None:
    """None only if no level ran without the engine dying."""
    alive = [level for level in result.levels if not level.engine_restarts and level.completed]
    longest = max((level.limits.context for level in alive if level.limits), default=0)
    least_context = min(objective.least_context_tokens, longest)
    safe = [level for level in alive if level.safe and level.limits and level.limits.context >= least_context]
    good = [level for level in safe if level.meets_targets]
    if not safe:
        return alive[0] if alive else None  # the worst case will shorten its context until it is safe
    if result.workload.arrivals == "scripted":  # the same load at every level: take what is enough for it
        return good[0] if good else _fewest_near_the_best(safe, lambda level: level.goodput, 0)
    if objective.prefer == "throughput":
        return _fewest_near_the_best(good or safe, lambda level: level.output_tokens_per_s, result.noise)
    if objective.prefer == "reply_speed":
        return _fewest_near_the_best(good or safe, lambda level: level.reply_tokens_per_s, result.noise)
    if not good:
        return _fewest_near_the_best(safe, lambda level: level.goodput, 0)
    worth_having = [
        level
        for level in good
        if level.concurrency <= objective.start_slots
        or (objective.prefer == "latency" and not level.breaches)
    ]
    return worth_having[-1] if worth_having else good[0]


def batching_pays(result: ReplayResult) -> bool | None:
    gains = [level.gain for level in result.levels if level.concurrency > 1 and level.gain is not None]
    if not gains or result.workload.arrivals in ("timed", "scripted"):  # there the arrivals set the total
        return None
    return max(gains) > 1 + max(result.noise, _WORTHWHILE_GAIN)


def describe_batching(result: ReplayResult) -> Iterator[str]:
    pays = batching_pays(result)
    if pays is None or (not pays and _level_without_overlap(result)):  # then it was never really tried
        return
    alone = result.levels[0]
    best = max(result.levels[1:], key=lambda level: level.gain or 0)
    totals = (
        f"{format_rate(best.output_tokens_per_s or 0)} tokens/s in total at {best.concurrency} at once, "
        f"against {format_rate(alone.output_tokens_per_s or 0)} for one"
    )
    if pays:
        yield f"Batching pays here: {totals} ({best.gain:.2f}×). It never speeds up one reply."
    else:
        yield f"Batching does not pay here: {totals}. More slots only let people share that speed."


def _why_these_slots(result: ReplayResult, objective: Objective, level: Level) -> Iterator[str]:
    slots = counted(level.concurrency, "slot")
    on_target = f"{level.goodput:.0%} of requests were on target"
    if not level.meets_targets:
        none = (
            "No level met the targets"
            if not any(each.meets_targets for each in result.levels)
            else "No level with enough context met the targets"
        )
        yield f"{none}. The best safe choice is {slots}, where {on_target}. {level.breaches[0].reason}"
        yield "A smaller model or quantization would be faster; or relax the targets under `classes`."
        return
    why = {
        "reply_speed": "gave the fastest single reply",
        "latency": "kept every class's p95 inside its targets",
        "throughput": "gave the most tokens a second, within noise",
        "headroom": "met the targets and left the most memory free that sharing allows",
    }[objective.prefer]
    if result.workload.arrivals == "scripted":
        why = "sufficed to meet the targets on these arrivals"
    yield f"{slots} {why}; {on_target}."


def _why_this_context(
    result: ReplayResult, limits: CandidateLimits, speed: ServerSpeed | None
) -> Iterator[str]:
    fit = result.fit(limits.slots)
    failed = [
        run
        for run in result.worst_cases
        if run.outcome == "failed"
        and run.limits.slots == limits.slots
        and run.limits.context > limits.context
    ]
    if failed:
        why = f"the worst case failed at {failed[-1].limits.context:,}. {failed[-1].reason}"
    elif fit is None or fit.limits is None or limits.context != fit.limits.context:
        why = "that is what was chosen."
    elif limits.context < (fit.largest_context or 0):
        why = f"that is all that was asked for; up to {fit.largest_context:,} would fit."
    elif limits.context == result.settings.get("trained_tokens"):
        why = "that is the length the model was trained on."
    else:
        why = "that is the most that fits with the headroom kept free."
    yield f"The context is {limits.context:,} tokens, since {why}"
    passed = [run for run in result.worst_cases if run.limits == limits and run.full_prompt_s]
    if passed:
        crowded = ", on average, beside other full slots" if limits.slots > 1 else ""
        reading = format_duration(passed[-1].full_prompt_s or 0)
        yield f"A prompt that fills it took {reading} to read{crowded}."
    elif speed:
        roughly = "at least" if speed.depth_s is None else "about"
        reading = format_duration(speed.reading_s(limits.context))
        yield f"A prompt that fills it takes {roughly} {reading} to read."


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
    last = next((run for run in reversed(result.worst_cases) if run.limits == limits), None)
    if last is None:
        return "These limits are unproven: the worst case, with every slot full, has not run on them."
    return f"These limits are {'proven' if last.outcome == 'passed' else 'unproven'}. {last.reason}"


def recommend(
    result: ReplayResult, objective: Objective, limits: CandidateLimits, speed: ServerSpeed | None
) -> Recommendation:
    """Explains any limits: the level that `choose_level` picks, or others that the owner prefers."""
    level = result.level(limits.slots)
    reasons: list[str] = []
    if level and level is choose_level(result, objective):
        reasons += _why_these_slots(result, objective, level)
        if (stop := result.stopped_by) and not any(stop.reason in reason for reason in reasons):
            reasons.append(f"The climb stopped at {stop.concurrency}. {stop.reason}")
    else:
        reasons += describe_cost(result, objective, limits.slots)
    reasons += describe_batching(result)
    reasons += _why_this_context(result, limits, speed)
    reasons.append(f"The pool is {limits.pool:,} tokens, so every slot can be full at once.")
    reasons.append(_why_this_step(limits, objective, speed))
    reasons.append(_whether_proven(result, limits))
    return Recommendation(
        **dict(limits),
        reasons=reasons,
        meets_targets=level.meets_targets if level else None,
        batching_pays=batching_pays(result),
    )


def describe_cost(result: ReplayResult, objective: Objective, slots: int) -> list[str]:
    """What these slots gain and lose, against the level that would be recommended."""
    level, best, sentences = result.level(slots), choose_level(result, objective), []
    name = counted(slots, "slot")
    if level is None:
        sentences.append(f"Speed with {name} was not measured.")
    elif best and best is not level:
        figures = (
            ("total", level.output_tokens_per_s, best.output_tokens_per_s),
            ("one reply", level.reply_tokens_per_s, best.reply_tokens_per_s),
        )
        changes = [
            f"{label} {format_rate(old)} → {format_rate(new)} tokens/s"
            for label, new, old in figures
            if new and old
        ]
        changes.append(f"inside their targets {best.goodput:.0%} → {level.goodput:.0%} of requests")
        sentences.append(f"From {best.concurrency} to {name}: {'; '.join(changes)}.")
    sentences += [breach.reason for breach in level.breaches] if level else []
    fit, best_fit = result.fit(slots), result.fit(best.concurrency) if best else None
    if fit and fit.limits and fit.needed_bytes:
        memory = f"{fit.limits} need {format_bytes(fit.needed_bytes)}"
        if best_fit and best_fit is not fit and best_fit.limits and best_fit.needed_bytes:
            memory += f", against {format_bytes(best_fit.needed_bytes)} for {best_fit.limits}"
        sentences.append(f"{memory}.")
    return sentences


def _level_without_overlap(result: ReplayResult) -> Level | None:
    """Short replies to long prompts seldom all overlap, so only a wide gap counts."""
    if result.workload.arrivals not in ("closed", "waves") or not result.levels:
        return None
    top = result.levels[-1]
    return (
        top
        if min(top.concurrency, top.completed) > 1 and top.peak_streams <= max(1, top.concurrency // 4)
        else None
    )


def describe_caveats(result: ReplayResult) -> Iterator[str]:
    """What makes the figures less than they seem."""
    if result.workload.scale < 1:
        yield (
            f"To end in time, prompts and replies were cut to {result.workload.scale:.0%} of their length. "
            "Real requests will wait longer than these did; --minutes allows more time."
        )
    if level := _level_without_overlap(result):
        yield (
            f"At {level.concurrency} at once, the most replies ever written at the same time was "
            f"{level.peak_streams}. The server may have fewer slots than it was asked for."
        )
    if any(level.completed and level.output_tokens is None for level in result.levels):
        yield "The server sends no `usage`, so token rates are missing and the pace targets were not judged."
