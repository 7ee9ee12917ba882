"""One number of slots on one line, in an owner's words."""

from rich.text import Text

from homeserve.tui.text import Column, heading_row, row
from homeserve.tuning.result import GOOD_SHARE, CandidateLimits, ReplayResult
from homeserve.values.text import MISSING, format_duration, format_rate, format_tokens

_COLUMNS = (
    Column("slots", 5, "right"),
    Column("context", 7, "right"),
    Column("pool", 6, "right"),
    Column("total", 10, "right"),
    Column("one reply", 11, "right"),
    Column("first word", 11, "right"),
    Column("on time", 7, "right"),
)
LEVEL_HEADING = heading_row(_COLUMNS).plain
LEVEL_TERMS = ("context", "pool", "total", "one reply", "first word", "on time")
TOTAL_NOTE = "The total counts reading time too, so it can be below one reply's pace."


def level_line(result: ReplayResult, slots: int, limits: CandidateLimits | None = None) -> Text:
    """Draw the table row for a number of slots, with `limits` or else those that the replay used."""
    fit, level = result.fit(slots), result.level(slots)
    trial = result.demand.trial(slots) if result.demand else None
    missing = on_time = Text(MISSING, "muted")
    if trial:
        on_time = Text(f"{trial.goodput:.0%}", "good" if trial.goodput >= GOOD_SHARE else "warn")
    limits = limits or (fit.limits if fit else None)
    sizes = map(format_tokens, (limits.context, limits.pool)) if limits else (missing, missing)
    speeds = (level.output_tokens_per_s, level.reply_tokens_per_s) if level else (None, None)
    return row(
        _COLUMNS,
        str(slots),
        *sizes,
        *(f"{format_rate(speed)} tok/s" if speed else missing for speed in speeds),
        format_duration(level.ttft_s.p95) if level and level.ttft_s else missing,
        on_time,
    )
