"""Check homeserve on this box's card, and write a short report to paste into a bug, with details beside it.

With no card it runs on a lent CPU, with tiny models. It exits with 1 unless every part passed.
"""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import platformdirs

from benchmarks.gpu_check import commands, pool, timings
from benchmarks.gpu_check.lab import Lab
from benchmarks.gpu_check.models import Kind
from benchmarks.gpu_check.report import Report, Section
from homeserve.install.system import say
from homeserve.values.errors import HomeserveError
from homeserve.values.text import format_duration
from tests.support.daemon import ROOT


class Part(NamedTuple):
    title: str
    run: Callable[[Lab, Section], Awaitable[None]]
    models: tuple[Kind, ...] = ()


PARTS = {
    "box": Part("The box and its engine", commands.describe_box),
    "tests": Part("The GPU tests", commands.run_tests),
    "memory": Part("The estimate against the driver", pool.check_memory, ("dense", "hybrid", "window")),
    "cache": Part("The price of a q8_0 cache", pool.price_cache, ("dense",)),
    "first": Part("First requests against later ones", timings.time_first_requests, ("dense",)),
    "saving": Part("Saving and restoring a conversation", timings.time_saving, ("dense",)),
    "experts": Part("Experts in RAM", timings.time_experts, ("experts",)),
    "drafts": Part("What speculation gains", timings.time_drafts, ("dense", "hybrid", "window")),
    "replay": Part("A replay of 1, 2, 4 and 8", commands.run_replay, ("small",)),
}


async def run_parts(lab: Lab, parts: Mapping[str, Part], report: Report, timeout_s: float) -> None:
    lab.start_writing(kind for part in parts.values() for kind in part.models)
    try:
        for section in report.sections:
            section.outcome = "cut short"  # as it will stand if this process is killed
            report.write()
            say(f"{section.title}...")
            await _run_part(parts[section.name], lab, section, timeout_s)
            say(f"  {section.outcome} after {format_duration(section.elapsed_s)}")
    finally:
        report.write()
        await lab.close()


async def _run_part(part: Part, lab: Lab, section: Section, timeout_s: float) -> None:
    began_s = time.monotonic()
    try:
        async with asyncio.timeout(timeout_s):
            with section.attempt():
                await part.run(lab, section)
        section.outcome = "failed" if section.problems else "passed"
    except TimeoutError:
        section.outcome = "timed out"
        section.problems.append(f"It took over {timeout_s:g} s. --timeout allows more.")
    finally:
        section.elapsed_s = time.monotonic() - began_s


async def _until_stopped(work: Awaitable[None]) -> None:
    task = asyncio.ensure_future(work)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            # A second signal must not interrupt the clearing up after the first.
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    with contextlib.suppress(asyncio.CancelledError):
        await task


def _part_names(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if not names or set(names) - PARTS.keys():
        raise argparse.ArgumentTypeError(f"expected some of {','.join(PARTS)}, not {text!r}")
    return names


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    add = parser.add_argument
    add("--only", type=_part_names, default=list(PARTS), metavar="PARTS", help=f"of {','.join(PARTS)}")
    add("--skip", type=_part_names, default=[], metavar="PARTS", help="to leave out")
    add("--report", type=Path, default=Path("gpu-check.md"), metavar="FILE", help="else gpu-check.md")
    add("--device", default="auto", help="as the setting; else auto")
    add("--timeout", type=_seconds, default=900, metavar="SECONDS", help="for each part; else 900")
    add("--tiny", action="store_true", help="tiny models, for a slow device")
    add("--folder", type=Path, metavar="DIR", help="for the models while it runs; else ~/.cache/homeserve")
    arguments = parser.parse_args()
    arguments.only = [name for name in arguments.only if name not in arguments.skip]
    if not arguments.only:
        parser.error("--skip leaves no part to run")
    return arguments


def _leave_the_owners_settings(folder: Path) -> None:
    for name in [name for name in os.environ if name.startswith("HOMESERVE_")]:
        del os.environ[name]
    os.environ |= {"HOMESERVE_STATE_DIR": str(folder), "HOMESERVE_SYSTEM_ROOT": str(folder)}


def main() -> None:
    arguments = _parse()
    parts = {name: PARTS[name] for name in arguments.only}
    parent = (arguments.folder or platformdirs.user_cache_path("homeserve")).expanduser().resolve()
    try:
        parent.mkdir(parents=True, exist_ok=True)  # not /tmp, which is often in RAM
        with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=parent) as name:
            _leave_the_owners_settings(folder := Path(name))
            sections = [Section(name, part.title) for name, part in parts.items()]
            folders = {"~": Path.home(), "CHECKOUT": ROOT, "PYTHON": Path(sys.prefix), "SCRATCH": folder}
            report = Report(arguments.report.expanduser(), sections, folders)
            lab = Lab(folder, arguments.device, arguments.tiny)
            report.write()
            asyncio.run(_until_stopped(run_parts(lab, parts, report, arguments.timeout)))
    except HomeserveError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"Cannot write {error.filename}: {error.strerror}. See --report and --folder.")
    print(report.path.read_text(encoding="utf-8"), end="")
    say(f"That report is in {report.path}, ready to paste. The details are in {report.details_path}.")
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()
