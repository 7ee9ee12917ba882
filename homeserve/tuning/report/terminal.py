"""Draw a replay's result and progress on a terminal of 80 columns, in the styles of `tui.roles`."""

from collections.abc import Iterable, Iterator

import rich.progress
import rich.table
import yaml
from rich.console import Console, Group, RenderableType
from rich.text import Text

from homeserve.tuning.progress import ReplayProgress
from homeserve.tuning.report.tables import LEGEND, Table, summary_tables
from homeserve.tuning.result import Recommendation, ReplayResult
from homeserve.values.text import format_forecast, inert


def draw_table(table: Table) -> Group:
    drawn = rich.table.Table(header_style="muted", box=None, pad_edge=False)
    for name in table.columns:
        drawn.add_column(name, justify="right", overflow="fold")
    for number, row in enumerate(table.rows):
        drawn.add_row(*map(Text, row), style="accent" if number == table.chosen else None)
    return Group(Text(table.title, "bold"), drawn, *([Text(table.about, "muted")] if table.about else ()))


def draw_sentences(sentences: Iterable[str], style: str = "") -> rich.table.Table:
    bullets = rich.table.Table.grid(padding=(0, 1))
    for sentence in sentences:
        bullets.add_row(Text("•", "muted"), Text(inert(sentence), style))
    return bullets


def _config_lines(recommendation: Recommendation) -> str:
    changes = recommendation.config_changes()
    limits = {name: changes[f"limits.{name}"] or "auto" for name, _ in recommendation.limits}
    proof = recommendation.model_dump(mode="json", include={"proof"}, exclude_defaults=True)
    return yaml.safe_dump({"limits": limits, **proof}, sort_keys=False, allow_unicode=True, width=72)


def _parts(result: ReplayResult) -> Iterator[RenderableType]:
    where = f" at {result.url}" if result.url else ""
    yield Text(inert(f"{result.model}{where} · {result.workload.name} workload · {result.profile} objective"))
    yield from map(draw_table, summary_tables(result))
    if result.levels:
        yield Text(LEGEND, "muted")
    if notes := result.remarks():
        yield draw_sentences(notes, "warn" if result.recommendation else "")
    if recommendation := result.recommendation:
        verdict = ("proven", "good") if recommendation.proven else ("unproven", "warn")
        headline = Text.assemble((f"Recommended: {recommendation.limits}", "bold"), " (", verdict, ")")
        yield Group(headline, draw_sentences(recommendation.reasons))
        yield Group(Text("For the config:", "muted"), Text(_config_lines(recommendation).rstrip()))


def draw_result(result: ReplayResult) -> Group:
    return Group(*[line for part in _parts(result) for line in (part, Text())][:-1])


class ProgressDisplay:
    """Prints a line on standard error for each stage, with a live progress bar on a terminal."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(30),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("")
        self._stage = ""

    def __call__(self, progress: ReplayProgress) -> None:
        left = f"about {format_forecast(progress.left_s or 0)} left"
        if progress.text != self._stage:
            self._stage = progress.text
            self._bar.start()
            in_a_log = progress.left_s is not None and not self._console.is_terminal
            self._console.print(f"{progress.text} ({left})" if in_a_log else progress.text, soft_wrap=True)
        if progress.left_s is not None:
            requests = f"{progress.done_requests}/{progress.total_requests} requests"
            words = f"{requests} · {left}"
            total_s = progress.elapsed_s + progress.left_s
            self._bar.update(self._task, description=words, completed=progress.elapsed_s, total=total_s)
        self._bar.refresh()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
