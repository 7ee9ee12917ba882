"""The parts that run one of the project's own commands."""

import importlib.util
import json
import os
import platform
import re
import subprocess
from contextlib import suppress
from datetime import date
from importlib.metadata import version
from pathlib import Path

from benchmarks.gpu_check.lab import Lab
from benchmarks.gpu_check.processes import run_homeserve, run_module
from benchmarks.gpu_check.report import Section
from homeserve.config.settings import Settings
from homeserve.config.units import GIB
from homeserve.hardware import Card
from homeserve.hardware.drivers import driver_variables, mesa_version
from homeserve.hardware.host import read_text
from homeserve.hardware.nvidia import read_cuda_version
from homeserve.install.candidate import dotted
from homeserve.tuning.objective import LEVELS
from homeserve.tuning.report.tables import LEGEND, summary_tables
from homeserve.tuning.result import ReplayResult
from homeserve.values.text import MISSING, format_bytes, format_rate
from tests.support.daemon import ROOT

REVISION_FILE = "REVISION"
"""Stands in for git, in a tree that was packed for an offline box."""

_LLAMA_VARIABLE = re.compile(r"LLAMA_(?!ARG_|.*KEY)")  # the rest are llama-server's, and may be secrets
_MOST_TEST_WORKERS = 12
_CARD_BYTES_PER_TEST_WORKER = 3 * GIB
_REPLAY_MINUTES, _TINY_REPLAY_MINUTES = 1.0, 0.1


async def describe_box(lab: Lab, section: Section) -> None:
    machine, cuda, mesa = lab.machine, read_cuda_version(), mesa_version()
    system = "Linux"
    with suppress(OSError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    drivers = {
        "NVIDIA": read_text(Path("/sys/module/nvidia/version")),
        "CUDA": cuda and dotted(cuda),
        "Mesa": mesa and dotted(mesa),
    }
    variables = driver_variables() | {
        name: value for name, value in os.environ.items() if _LLAMA_VARIABLE.match(name)
    }
    ram = f"{_size(machine.ram.free_bytes)} of RAM free of {_size(machine.ram.total_bytes)}"
    facts = {
        "homeserve": f"{version('homeserve')} at {read_revision()}, on {date.today()}",
        "system": f"{system}, kernel {platform.release()}, Python {platform.python_version()}",
        "processor": f"{machine.cpu.name}, {machine.cpu.cores} cores, {ram}",
        **{f"card {number}": _describe_card(card) for number, card in enumerate(machine.cards)},
        "drivers": ", ".join(f"{name} {found}" for name, found in drivers.items() if found),
        "variables set": ", ".join(variables),
        "checked on": f"`device: {lab.device}`" if lab.on_card else "no card, but this box's CPU, lent to it",
    }
    section.table("The box", "what", "is").extend([name, fact] for name, fact in facts.items() if fact)
    section.summary += [f"{name}: {fact}" for name, fact in facts.items() if fact]
    section.warnings += [f"{card.name}: {card.problem}" for card in machine.cards if card.problem]
    section.quote("Variables", "\n".join(f"{name}={value}" for name, value in variables.items()))

    config = lab.config(Settings(device=lab.device))
    check = json.loads(await run_homeserve(section, "engine", "check", "--config", config))
    engine = check["engine"]["title"] if check["engine"] else "none"
    section.summary.append(f"engine: {engine}, for llama-cpp-python {version('llama-cpp-python')}")
    section.quote("The engine", json.dumps(check["engine"]))
    section.table("Its logits against NumPy's", "device", "which is", "tokens in the step", "off by").extend(
        [step["device"], step["description"], str(step["tokens"]), _share(step["error"])]
        for step in check["steps"]
    )
    section.quote("A warning", check["warning"] or "")
    if not check["ok"]:
        section.problems.append(check["problem"])


def read_revision() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        if (ROOT / ".git").exists():
            return subprocess.check_output(
                ["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True
            ).strip()
    return read_text(ROOT / REVISION_FILE) or "an unknown commit"


def _describe_card(card: Card) -> str:
    facts = [
        card.name,
        f"{_size(card.free_bytes)} free of {_size(card.total_bytes)}",
        card.unified and "integrated",
        card.compute_capability and f"compute capability {dotted(card.compute_capability)}",
    ]
    return ", ".join(fact for fact in facts if isinstance(fact, str))


def _size(size_bytes: int | None) -> str:
    return MISSING if size_bytes is None else format_bytes(size_bytes)


def _share(share: float | None) -> str:
    return "not a number" if share is None else f"{share:.1%}"


async def run_tests(lab: Lab, section: Section) -> None:
    flags = ["-v", "--no-header", "--tb=short", "--durations=3", "-p", "no:cacheprovider"]
    if (workers := _count_test_workers(lab)) > 1 and importlib.util.find_spec("xdist"):
        flags += ["-p", "xdist.plugin", f"--numprocesses={workers}"]
    # An offline box lends its own packages, and with them plugins that these tests have never met.
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "240"}
    ended = await run_module(section, "pytest", "tests/gpu", "-m", "gpu", *flags, variables=variables)
    output = (ended.stdout + ended.stderr).strip().splitlines()
    section.summary += re.findall(r"^=+ (.+ in \d.*?) =+$", ended.stdout, re.MULTILINE)
    if ended.code:
        failures = [line for line in output if line.startswith(("FAILED ", "ERROR "))]
        section.problems += failures or ["\n".join([f"pytest exited with {ended.code}.", *output[-1:]])]
    # What is left out is a line for each test that began or passed.
    noise = [
        line for line in output if " PASSED " in line or (line.startswith("tests/gpu/") and "::" in line)
    ]
    section.quote("pytest -m gpu", "\n".join(line for line in output if line and line not in noise))


def _count_test_workers(lab: Lab) -> int:
    """Each opens the card twice over, and a context takes up to half a GiB."""
    free = [card.free_bytes for card in lab.machine.cards if lab.on_card and not card.unified]
    room = [(free_bytes or 0) // _CARD_BYTES_PER_TEST_WORKER for free_bytes in free]
    return min(_MOST_TEST_WORKERS, lab.machine.cpu.cores or 1, *room)


async def run_replay(lab: Lab, section: Section) -> None:
    model = await lab.model("small")
    flags = [
        f"--levels={','.join(map(str, LEVELS))}",
        "--all-levels",
        f"--context={lab.context_tokens}",
        f"--minutes={_TINY_REPLAY_MINUTES if lab.tiny else _REPLAY_MINUTES}",
    ]
    section.blocks.append(f"`homeserve replay {' '.join(flags)}` on {model}.")
    printed = await run_homeserve(section, "replay", "--config", lab.config(lab.settings(model)), *flags)
    judge_replay(result := ReplayResult.model_validate_json(printed), section)
    rates = (f"{format_rate(each.output_tokens_per_s or 0)} at {each.concurrency}" for each in result.levels)
    section.summary.append(f"{model}, tokens/s by level: {', '.join(rates)}")


def judge_replay(result: ReplayResult, section: Section) -> None:
    """A slow card passes. One that loses a request, or cannot hold a level or the worst case, does not."""
    section.blocks += [*summary_tables(result), LEGEND.replace("*", "\\*")]
    worst = [f"Worst case at {run.limits}: {run.outcome}. {run.reason}" for run in result.worst_cases]
    section.quote("Its findings", "\n".join([*worst, *result.remarks()]))
    for number in LEVELS:
        if not (level := result.level(number)):
            section.problems.append(
                f"Level {number} did not run. {result.stopped_by and result.stopped_by.reason}"
            )
        elif level.completed < level.requests or not level.safe:
            section.problems.append(f"Level {number}: {level.breaches[0].reason}")
    if not result.worst_cases or any(run.outcome == "failed" for run in result.worst_cases):
        section.problems.append("The worst case did not hold at the limits that the estimate allowed.")
    elif result.worst_cases[-1].outcome != "passed":
        section.problems.append("The worst case proved nothing.")
