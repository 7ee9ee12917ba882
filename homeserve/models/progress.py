"""Report how far a download has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from homeserve.values.text import format_bytes

if TYPE_CHECKING:
    import rich.progress

Progress: TypeAlias = Callable[[str, int, int], None]
"""A callback that gets a label, the bytes done and the total (0 if unknown). It may raise to cancel."""


def no_progress(label: str, done_bytes: int, total_bytes: int) -> None:
    pass


def to_each(*listeners: Progress) -> Progress:
    def report(label: str, done_bytes: int, total_bytes: int) -> None:
        for listener in listeners:
            listener(label, done_bytes, total_bytes)

    return report


@contextmanager
def terminal_progress() -> Iterator[Progress]:
    """Show progress on stderr: a bar on a terminal, or else a line for every 10%."""
    if not sys.stderr.isatty():
        yield ProgressLines()
        return
    bar = ProgressBar()
    try:
        yield bar
    finally:
        bar.close()


class ProgressLines:
    def __init__(self) -> None:
        self.last = ("", 0)

    def __call__(self, label: str, done_bytes: int, total_bytes: int) -> None:
        tenths = 10 * done_bytes // total_bytes if total_bytes else 0
        if (label, tenths) != self.last:
            self.last = (label, tenths)
            share = f": {10 * tenths}% of {format_bytes(total_bytes)}" if total_bytes else ""
            print(label + share, file=sys.stderr, flush=True)


class ProgressBar:
    def __init__(self) -> None:
        self.display: rich.progress.Progress | None = None
        self.label = ""

    def __call__(self, label: str, done_bytes: int, total_bytes: int) -> None:
        if self.display is None or label != self.label:
            self.close()
            self.label, self.display = label, start_display(label, done_bytes, total_bytes)
        self.display.update(self.display.task_ids[0], completed=done_bytes)

    def close(self) -> None:
        if self.display:
            self.display.stop()


def start_display(label: str, done_bytes: int, total_bytes: int) -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn(None)]
    if total_bytes:
        columns += [progress.DownloadColumn(binary_units=True), progress.TimeRemainingColumn()]
    display = progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    display.add_task(label, completed=done_bytes, total=total_bytes or None)
    display.start()
    return display
