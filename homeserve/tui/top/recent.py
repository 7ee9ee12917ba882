"""The dashboard's panels on the last hour: latency against targets, use per person, and refusals."""

from rich.cells import cell_len
from rich.text import Text

from homeserve.history.summary import Spread, Summary
from homeserve.status import DaemonStatus
from homeserve.tui.text import Column, count, fit, fit_owner, heading_row, meter, row
from homeserve.values.text import MISSING, format_duration, inert


def against_target(seconds: float, target_s: float | None) -> Text:
    """Format a time with ✓ or ✗ for whether it met its target, so that it reads without colour too."""
    if target_s is None:
        return Text(f"{format_duration(seconds)}  ")
    met = seconds <= target_s
    return Text(f"{format_duration(seconds)} {'✓' if met else '✗'}", "good" if met else "bad")


def cache_hits(recent: Summary) -> str:
    return f"{recent.cached_tokens / recent.prompt_tokens:.0%}" if recent.prompt_tokens else MISSING


def draw_latency(status: DaemonStatus, width: int) -> list[Text]:
    if not status.recent.classes:
        return [Text("No requests in the last hour.", "muted")]
    extra = min(3, max(0, width - 76) // 9)
    times = [
        Column("p50", 7 + extra, "right"),
        Column("p95  ", 8 + extra, "right"),
        Column("target", 7 + extra, "right"),
    ]
    columns = [
        Column("CLASS", 10),
        Column("DONE", 5 + extra, "right"),
        *times,
        *times,
        Column("ON TARGET", 9 + extra, "right"),
    ]
    group_width = sum(column.width for column in times) + 2
    groups = [
        Column("", 16 + extra),
        *(Column(title, group_width, "right") for title in ("FIRST TOKEN", "EACH TOKEN")),
    ]
    lines = [heading_row(groups), heading_row(columns)]
    for name, summary in status.recent.classes.items():
        targets = status.classes[name]
        share = f"{100 * summary.on_target // summary.completed}%" if summary.completed else MISSING
        lines.append(
            row(
                columns,
                Text(name, name),
                count(summary.completed),
                *_draw_spread(summary.first_token_s, targets.first_token_s),
                *_draw_spread(summary.per_token_s, targets.per_token_s),
                Text(share, "warn" if summary.on_target < 0.9 * summary.completed else ""),
            )
        )
    return lines


def draw_people(recent: Summary, width: int, height: int) -> list[Text]:
    if not recent.owners:
        return [Text("Nobody has asked anything in the last hour.", "muted")]
    who = max(8, min(width - 21, 24, max(cell_len(use.label) for use in recent.owners)))
    share = spare if (spare := width - who - 22) >= len("SHARE") else 0
    columns = [
        Column("WHO", who),
        Column("ASKED", 6, "right"),
        Column("PROMPT", 6, "right"),
        Column("REPLY", 6, "right"),
        Column("SHARE", share),
    ]
    all_tokens = sum(use.prompt_tokens + use.output_tokens for use in recent.owners)
    lines = [
        row(
            columns,
            fit_owner(inert(use.label), who),
            count(use.requests),
            count(use.prompt_tokens),
            count(use.output_tokens),
            meter([(use.prompt_tokens + use.output_tokens, "accent")], all_tokens, share),
        )
        for use in recent.owners
    ]
    return [heading_row(columns), *_first(lines, height - 1)]


def draw_refusals(recent: Summary, width: int, height: int) -> list[Text]:
    lines = [
        fit(Text.assemble((f"{count(number):>5} {verb:<7} ", role), inert(reason).replace("_", " ")), width)
        for reasons, verb, role in (
            (recent.failures, "failed", "bad"),
            (recent.rejections, "refused", "warn"),
        )
        for reason, number in reasons.items()
    ]
    return _first(lines, height) or [Text("Nothing was refused in the last hour.", "muted")]


def _draw_spread(spread: Spread | None, target_s: float | None) -> tuple[Text | str, ...]:
    target = Text(MISSING if target_s is None else format_duration(target_s), "muted")
    if spread is None:
        return MISSING, f"{MISSING}  ", target
    return format_duration(spread.p50), against_target(spread.p95, target_s), target


def _first(lines: list[Text], room: int) -> list[Text]:
    if len(lines) <= room or room < 2:
        return lines
    return [*lines[: room - 1], Text(f"{len(lines) - room + 1} more: see `homeserve status`", "muted")]
