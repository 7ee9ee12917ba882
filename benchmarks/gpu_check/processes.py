"""Run other programs so that a part's timeout ends them, and their last words reach the report."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.report import Section
from homeserve.tuning.launcher import kill_process_tree
from homeserve.values.errors import HomeserveError
from tests.support.daemon import ROOT

_POLL_S = 0.02


class Ended(NamedTuple):
    code: int
    stdout: str
    stderr: str


async def run_module(section: Section, *arguments: str | Path, variables: Mapping[str, str] = {}) -> Ended:
    """As `python -m ARGUMENTS`."""
    with tempfile.TemporaryDirectory(prefix="homeserve-") as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        with stdout.open("wb") as out, stderr.open("wb") as err:
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", *arguments],
                cwd=ROOT,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        try:
            while process.poll() is None:
                await asyncio.sleep(_POLL_S)
        except asyncio.CancelledError:
            kill_process_tree(process)
            section.quote("Its output so far", _read(stdout) + _read(stderr))
            raise
        return Ended(process.returncode, _read(stdout), _read(stderr))


async def run_homeserve(section: Section, *arguments: str | Path) -> str:
    """Return the command's JSON, which it prints for a bad verdict too."""
    ended = await run_module(section, "homeserve", *arguments, "--json")
    if not ended.stdout.strip():
        raise HomeserveError(f"`homeserve {arguments[0]}` exited with {ended.code}.\n{ended.stderr}")
    return ended.stdout


def _read(path: Path) -> str:
    return path.read_text(errors="replace")
