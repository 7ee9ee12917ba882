"""The dashboard's speed panel: tokens a second, from the growth of the engine's totals between readings."""

from collections import deque
from typing import NamedTuple

from rich.text import Text

from homeserve.status import DaemonStatus
from homeserve.tui.text import count, fit, spread_apart
from homeserve.tui.top.recent import against_target, cache_hits
from homeserve.values.text import MISSING, format_duration

KEPT_RATES = 600
SMOOTHED_READINGS = 3
"""The readings that a rate is averaged over. A CPU's step can outlast one, which would show as zero."""


class _Totals(NamedTuple):
    uptime_s: float
    prompt_tokens: int
    output_tokens: int


class Speed:
    def __init__(self) -> None:
        self._totals: deque[_Totals] = deque(maxlen=SMOOTHED_READINGS)
        self._output_rates: deque[float] = deque([0.0] * KEPT_RATES, maxlen=KEPT_RATES)
        self.prompt_tokens_per_s = 0.0

    @property
    def output_tokens_per_s(self) -> float:
        return self._output_rates[-1]

    def add(self, status: DaemonStatus) -> None:
        each = [status.totals, *(model.totals for model in status.models[1:] if model.kind == "chat")]
        now = _Totals(status.uptime_s, sum(t.prompt_tokens for t in each), sum(t.output_tokens for t in each))
        if self._totals and any(new < old for new, old in zip(now, self._totals[-1], strict=True)):
            self._totals.clear()  # The daemon was restarted.
        self._totals.append(now)
        then = self._totals[0]
        elapsed_s = now.uptime_s - then.uptime_s or 1.0
        self.prompt_tokens_per_s = (now.prompt_tokens - then.prompt_tokens) / elapsed_s
        self._output_rates.append((now.output_tokens - then.output_tokens) / elapsed_s)

    def latest(self, readings: int) -> list[float]:
        return list(self._output_rates)[-max(1, readings) :]

    def draw(self) -> Text:
        return Text.assemble(
            (count(self.output_tokens_per_s), "bold"),
            (" tok/s written · ", "muted"),
            count(self.prompt_tokens_per_s),
            (" read", "muted"),
        )


def draw_digest(status: DaemonStatus, width: int) -> list[Text]:
    """Summarize the last hour in three lines. Each latency is that of the class nearest to a miss."""
    recent, targets = status.recent, status.classes
    first_tokens = [
        (summary.first_token_s.p95, target_s, name)
        for name, summary in recent.classes.items()
        if summary.first_token_s and (target_s := targets[name].first_token_s)
    ]
    per_tokens = [
        (summary.per_token_s.p95, target_s, name)
        for name, summary in recent.classes.items()
        if summary.per_token_s and (target_s := targets[name].per_token_s)
    ]
    lines = []
    for title, times in (("1st token ", first_tokens), ("per token ", per_tokens)):
        line = Text.assemble((title, "muted"))
        if times:
            p95_s, target_s, name = max(times, key=lambda time: time[0] / time[1])
            line = Text.assemble(
                line, against_target(p95_s, target_s), (f" of {format_duration(target_s)}", "muted")
            )
            lines.append(spread_apart(line, Text(name[: max(3, width - line.cell_len - 1)], name), width))
        else:
            lines.append(line.append(MISSING, "muted"))
    refused = sum(recent.rejections.values())
    refusals = Text(f"{refused:,} refused", "warn" if refused else "muted")
    hits = Text.assemble(("cache hits ", "muted"), cache_hits(recent))
    return [*(fit(line, width) for line in lines), spread_apart(hits, refusals, width)]


def drafts_caption(status: DaemonStatus) -> str:
    """Say how many drafted tokens have been accepted since the daemon started."""
    drafted, accepted = status.totals.drafted_tokens, status.totals.accepted_tokens
    return f"{count(accepted)} of {count(drafted)} drafts right" if drafted else ""
