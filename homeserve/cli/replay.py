"""`homeserve replay`: measure overlapping requests, on private daemons or on any server."""

import asyncio
import contextlib
import json
import math
import os
import signal
import sys
from collections.abc import Coroutine
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from homeserve.cli.options import WITH_URL, Flags, JsonFlag, decimal, refuse_unused, takes
from homeserve.config.load import LoadedConfig, load_settings
from homeserve.config.settings import MAX_SLOTS
from homeserve.history.store import read_records
from homeserve.loadgen.recorded import read_overlap_stats, recorded_workload
from homeserve.loadgen.server import REQUEST_TIMEOUT_S, Server
from homeserve.loadgen.workload import RECORDED, Workload, load_workload, shipped_workloads
from homeserve.models.progress import terminal_progress
from homeserve.tui.roles import terminal_console
from homeserve.tuning.capacity import BoxCapacity, check_running_daemon, fetch_models
from homeserve.tuning.objective import LEVELS, ReplayOptions
from homeserve.tuning.remote import RemoteReplay
from homeserve.tuning.report.html import html_report
from homeserve.tuning.report.tables import raw_timings
from homeserve.tuning.report.terminal import ProgressDisplay, draw_result
from homeserve.tuning.result import ReplayResult
from homeserve.tuning.run import Tuning
from homeserve.values.errors import HomeserveError, UsageError

app = typer.Typer()

_INTERRUPTED = 128 + signal.SIGINT


class ArrivalsFlag(StrEnum):
    closed = "closed"
    timed = "timed"
    waves = "waves"


def _flag(name: str, text: str, metavar: str | None = None, panel: str = "What to play") -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


def _number(name: str, text: str, metavar: str = "N") -> Any:
    return typer.Option(
        name, metavar=metavar, help=text, parser=decimal, rich_help_panel="What to play", show_default=False
    )


_WORKLOAD_HELP = f"A YAML file, or one of {', '.join([*shipped_workloads(), RECORDED])}. Else household."


@app.command()
@takes("config", "model", "slots", "context", "pool", "kv_type", "threads", "url", "api_key")
def replay(
    flags: Flags,
    workload: Annotated[str, _flag("--workload", _WORKLOAD_HELP, "NAME")] = "household",
    arrivals: Annotated[ArrivalsFlag | None, _flag("--arrivals", "closed, timed or waves.", "HOW")] = None,
    rate: Annotated[float | None, _number("--rate", "Timed arrivals a minute, times the level.")] = None,
    profile: Annotated[
        str | None, _flag("--profile", "solo, household, throughput or cautious.", "NAME")
    ] = None,
    levels: Annotated[str | None, _flag("--levels", "Else 1,2,4,8. Level 1 always runs.", "N,N")] = None,
    all_levels: Annotated[bool, _flag("--all-levels", "Go on wherever memory allows.")] = False,
    quick: Annotated[bool, _flag("--quick", "Under a minute, with no worst case: unproven.")] = False,
    minutes: Annotated[float | None, _number("--minutes", "Time for the levels. Else 5.")] = None,
    timeout: Annotated[
        float, _number("--timeout", "For one request. Else 300.", "SECONDS")
    ] = REQUEST_TIMEOUT_S,
    report: Annotated[
        Path | None, _flag("--report", "Write a page with charts.", "FILE.html", "Output")
    ] = None,
    raw: Annotated[Path | None, _flag("--raw", "Write each request's timings.", "FILE.csv", "Output")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure 1, 2, 4 and 8 overlapping requests, and recommend limits. With --url, measure any server."""
    for name, value in (("--rate", rate), ("--minutes", minutes), ("--timeout", timeout)):
        if value is not None and not (math.isfinite(value) and value >= 0.01):
            raise UsageError(f"{name} is {value:g}: expected a number of at least 0.01.")
    outputs = [
        (_writable(path), render) for path, render in ((report, html_report), (raw, raw_timings)) if path
    ]
    loaded = _load(flags, profile)
    played, notes = _choose_workload(workload, loaded, arrivals, rate)
    limits = loaded.settings.limits
    options = ReplayOptions(
        workload=played,
        levels=_parse_levels(levels, limits.slots if flags.slots else None),
        quick=quick,
        all_levels=all_levels,
        context_tokens=limits.context if flags.context else None,
        pool_tokens=limits.pool if flags.pool else None,
        minutes=minutes,
        timeout_s=timeout,
    )
    if flags.url and played.arrivals == "scripted" and options.levels[1:]:
        refuse_unused(f"{WITH_URL} on a scripted workload", levels=levels, slots=flags.slots)
    display = ProgressDisplay()
    job: Tuning | RemoteReplay
    if flags.url:
        server = Server(flags.url, flags.api_key, flags.model or "", timeout)
        job = RemoteReplay(server, loaded.settings, options, display)
    else:
        notes += filter(None, [check_running_daemon(loaded)])
        with terminal_progress() as progress:
            fetch_models(loaded.settings, progress)
        job = Tuning(BoxCapacity.read(loaded.settings), options, display)
    with contextlib.closing(display):
        job.result.interrupted = not asyncio.run(until_interrupted(job.run()))
    job.result.notes += notes
    _show(job.result, as_json)
    for path, render in outputs:
        _write(path, render(job.result))
    raise typer.Exit(_exit_code(job.result))


def _load(flags: Flags, profile: str | None) -> LoadedConfig:
    if not flags.url:
        refuse_unused("without --url", api_key=flags.typed_api_key)
        return flags.load({"profile": profile})
    for name in ("pool", "kv_type", "threads"):
        if getattr(flags, name):
            raise UsageError(
                f"--{name.replace('_', '-')} sets up a private daemon. With --url there is none."
            )
    overrides = {**flags.overrides, "model": None, "profile": profile}  # --model names a remote model
    loaded = load_settings(flags.config, overrides)
    print(f"Targets: {loaded.source}", file=sys.stderr)
    return loaded


def _choose_workload(
    name: str, loaded: LoadedConfig, arrivals: ArrivalsFlag | None, rate: float | None
) -> tuple[Workload, list[str]]:
    notes = []
    if name == RECORDED:
        records = read_records(loaded.state_dir)
        workload, overlap = recorded_workload(records), read_overlap_stats(records)
        notes = [" ".join(overlap.sentences())] if overlap else []
    else:
        workload = load_workload(name)
    if not (arrivals or rate):
        return workload, notes
    if workload.arrivals == "scripted":
        raise UsageError(
            f"The {workload.name} workload has its own arrival times. Leave out --arrivals and --rate."
        )
    if rate and arrivals not in (None, ArrivalsFlag.timed):
        raise UsageError("--rate is for timed arrivals. Leave out --arrivals, or make it timed.")
    changes = {
        "arrivals": (arrivals or ArrivalsFlag.timed).value,
        "rate_per_minute": rate or workload.rate_per_minute,
    }
    return workload.model_copy(update=changes), notes


def _parse_levels(text: str | None, most_slots: int | None) -> tuple[int, ...]:
    """Parse `--levels` into rising numbers from 1. If `--slots` was given, that is the last level."""
    words = text.replace(",", " ").split() if text is not None else [str(level) for level in LEVELS]
    if not words or not all(
        word.isdecimal() and len(word) < 4 and 1 <= int(word) <= MAX_SLOTS for word in words
    ):
        raise UsageError(f"--levels is {text!r}: expected numbers from 1 to {MAX_SLOTS}, such as 1,2,4,8.")
    levels = {1, *map(int, words)}
    if text and most_slots and max(levels) > most_slots:
        raise UsageError(f"--levels goes up to {max(levels)}, but --slots is {most_slots}. Change one.")
    if most_slots:
        levels = {most_slots, *(level for level in levels if level < most_slots)}
    return tuple(sorted(levels))


def _writable(path: Path) -> Path:
    """Return the path, or raise now if it cannot be written, before minutes are spent on measuring."""
    path = path.expanduser()
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise UsageError(
            f"Cannot write {path}. Name a file in a folder that exists and that you may write to."
        )
    return path


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise HomeserveError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Wrote {path}", file=sys.stderr)


async def until_interrupted(work: Coroutine[Any, Any, object]) -> bool:
    """Run `work`, and return False if Ctrl-C, SIGTERM or a closed terminal cancelled it."""
    task = asyncio.create_task(work)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    return not task.cancelled()


def _show(result: ReplayResult, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.model_dump(mode="json"), indent=2))
    else:
        terminal_console().print(draw_result(result))


def _exit_code(result: ReplayResult) -> int:
    if result.interrupted:
        return _INTERRUPTED
    nothing_completed = not any(level.completed for level in result.levels)
    return int(nothing_completed or (bool(result.worst_cases) and result.worst_cases[-1].outcome == "failed"))
