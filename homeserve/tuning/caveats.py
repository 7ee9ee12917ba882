"""Sentences for a replay's report: whether batching pays, and what makes the figures less reliable."""

from collections.abc import Iterator

from homeserve.loadgen.script import LEAST_REPLY_TOKENS
from homeserve.tuning.result import Level, ReplayResult
from homeserve.values.text import format_rate

_WORTHWHILE_GAIN = 1.1


def _best_gain(result: ReplayResult) -> Level | None:
    """Return the level with the most throughput, of those that ran the same requests as level 1.

    Return None for timed and scripted arrivals, whose rate decides the throughput.
    """
    if result.workload.arrivals in ("timed", "scripted"):
        return None
    alike = (each for each in result.levels[1:] if each.gain and each.requests == result.levels[0].requests)
    return max(alike, key=lambda level: level.gain or 0, default=None)


def batching_pays(result: ReplayResult) -> bool | None:
    """Return whether batching raises throughput by 10%, or None if the levels cannot tell."""
    best = _best_gain(result)
    if best is None or best.gain is None or abs(best.gain - _WORTHWHILE_GAIN) <= result.noise:
        return None
    pays = best.gain > _WORTHWHILE_GAIN
    never_tried = _level_without_overlap(result) or result.levels[-1].requests != best.requests
    return None if never_tried and not pays else pays


def describe_batching(result: ReplayResult) -> Iterator[str]:
    best, pays = _best_gain(result), batching_pays(result)
    if best is None or (not pays and _level_without_overlap(result)):
        return
    totals = (
        f"{format_rate(best.output_tokens_per_s or 0)} tokens/s in total at {best.concurrency} at once, "
        f"against {format_rate(result.levels[0].output_tokens_per_s or 0)} for one"
    )
    if pays:
        yield f"Batching pays here: {totals} ({best.gain:.2f}×). It never speeds up one reply."
    elif pays is None:
        yield f"Whether batching pays is too close to call: {totals}, with {result.noise:.0%} noise."
    else:
        yield f"Batching does not pay here: {totals}. More slots only let people share that speed."


def _level_without_overlap(result: ReplayResult) -> Level | None:
    """Return the top level if far fewer replies overlapped in it than it had clients, or else None."""
    if result.workload.arrivals not in ("closed", "waves") or not result.levels:
        return None
    top = result.levels[-1]
    apart = min(top.concurrency, top.completed) > 1 and top.peak_streams <= max(1, top.concurrency // 4)
    return top if apart else None


def describe_caveats(result: ReplayResult) -> Iterator[str]:
    if (scale := result.workload.scale) < 1:
        yield (
            f"To end in time, the levels' prompts and replies were cut to {scale:.0%} of their length, but "
            f"no reply below {LEAST_REPLY_TOKENS} tokens. Real requests will wait longer than these did; "
            "--minutes allows more time."
        )
        if len({level.requests for level in result.levels}) > 1:
            yield "The lower levels played fewer requests than the higher, so totals compare only roughly."
    if level := _level_without_overlap(result):
        yield (
            f"At {level.concurrency} at once, the most replies ever written at the same time was "
            f"{level.peak_streams}. The server may have fewer slots than it was asked for."
        )
    if any(level.completed and level.output_tokens is None for level in result.levels):
        yield "The server sends no `usage`, so token rates are missing and the pace targets were not judged."
