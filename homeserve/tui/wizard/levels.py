"""One level of a replay on one line, in an owner's words."""

from rich.text import Text

from homeserve.tui.text import Column, heading_row, row
from homeserve.tuning.result import GOOD_SHARE, ReplayResult
from homeserve.values.text import MISSING, format_duration, format_rate, format_tokens

_COLUMNS = (
    Column("slots", 5, "right"),
    Column("context", 7, "right"),
    Column("total", 12, "right"),
    Column("one reply", 12, "right"),
    Column("first word", 11, "right"),
    Column("on time", 8, "right"),
)
LEVEL_HEADING = heading_row(_COLUMNS).plain


def level_line(result: ReplayResult, slots: int) -> Text:
    fit, level = result.fit(slots), result.level(slots)
    trial = result.demand.trial(slots) if result.demand else None
    on_time = Text(MISSING, "muted")
    if trial:
        on_time = Text(f"{trial.goodput:.0%}", "good" if trial.goodput >= GOOD_SHARE else "warn")
    context = format_tokens(fit.limits.context) if fit and fit.limits else MISSING
    if level is None:
        return row(_COLUMNS, str(slots), context, *[Text(MISSING, "muted")] * 3, on_time)
    return row(
        _COLUMNS,
        str(slots),
        context,
        *(
            f"{format_rate(speed)} tok/s" if speed else MISSING
            for speed in (level.output_tokens_per_s, level.reply_tokens_per_s)
        ),
        format_duration(level.ttft_s.p95) if level.ttft_s else MISSING,
        on_time,
    )
