"""Send many requests to a private daemon while its models swap and reload, and its children die and hang.

    python -m benchmarks.soak [--shapes dense window hybrid] [--requests N] [--kills N] [--freezes N] ...

It prints a verdict for each shape of the main model. It exits with 1 unless every answer equals its solo run,
nothing failed or leaked, and each kind of event was seen to happen. docs/benchmarks.md has the method.
"""

import argparse
import asyncio
import json
import random
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx

from benchmarks.soak.cases import GROUPS, Answer, Case, is_near_tie, make_cases, solo_answers
from benchmarks.soak.events import CHILD_KINDS, Events
from benchmarks.soak.leaks import MemoryGrowth, find_leaks, own_files
from benchmarks.soak.models import MAIN, SECOND, Models
from benchmarks.soak.traffic import CLIENTS, Traffic
from tests.support.daemon import Daemon

SHAPES = ("dense", "window", "hybrid")
_LARGEST_ROUND = 500
_DISTURBED_SHARE = 0.75
"""The events fall in this first part, so that the last worker lives long enough to show a leak."""
_GOOD_OUTCOMES = {"equal", "new_picture", "near_tie", "too_long", "hung_up", "queue_full"}
_NEAR_TIE_LOGITS = {"window": 0.002}
"""This shape is inexact even in f32, because llama.cpp looks its GELU up in an f16 table."""
_MOST_NEAR_TIES = 10

_FAULT = re.compile(
    r"The cache was lost|The ledger and llama.cpp disagree|Traceback"
    r"|was ended by (?!SIGKILL)\w+|exited with code \d+"
)
_KILLED = re.compile(r"was ended by SIGKILL")
_HUNG = re.compile(r"made no progress")
_SWAPPED_OUT = re.compile(r"Unloading (\S+) to make room")


async def soak(
    daemon: Daemon, solo: dict[Case, Answer], memory: MemoryGrowth, arguments: argparse.Namespace
) -> tuple[Traffic, Events]:
    """Send requests until every event is over, and then the last part undisturbed."""
    rng, disturbed = random.Random(arguments.seed), int(_DISTURBED_SHARE * arguments.requests)
    counts = {name: getattr(arguments, name) for name in ("kills", "freezes", "reloads", "visits")}
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=CLIENTS)
    async with httpx.AsyncClient(base_url=daemon.url, timeout=120, limits=limits, trust_env=False) as client:
        traffic = Traffic(client, solo, rng)
        events = Events(daemon, traffic, rng)

        async def send_round() -> None:
            await traffic.send_round(min(_LARGEST_ROUND, max(arguments.requests // 8, 1)))
            await asyncio.to_thread(memory.sample)

        disturbing = asyncio.create_task(events.run(disturbed, arguments.frozen, **counts))
        while not disturbing.done() or traffic.outcomes.total() < disturbed:
            await send_round()
        await disturbing
        last = traffic.outcomes.total() + arguments.requests - disturbed
        while traffic.outcomes.total() < last:
            await send_round()
    return traffic, events


def excuse_near_ties(traffic: Traffic, models: Models, folder: Path, logits: float) -> None:
    for number, ((case, answer), count) in enumerate(traffic.differences.most_common(_MOST_NEAR_TIES)):
        if is_near_tie(models, folder / str(number), case, answer, logits):
            del traffic.differences[case, answer]
            traffic.outcomes += Counter(near_tie=count)
            traffic.outcomes -= Counter(different=count)


def find_misses(traffic: Traffic, events: Events, log: str, arguments: argparse.Namespace) -> list[str]:
    """What went wrong, and what was meant to happen and did not."""
    hangs, swapped_out = len(_HUNG.findall(log)), set(_SWAPPED_OUT.findall(log))
    checks = {
        "most requests were not answered": 2 * traffic.outcomes["equal"] < traffic.outcomes.total(),
        **{f"no {group} request was answered": not traffic.equal[group] for group in GROUPS},
        "the chat models did not swap both ways": arguments.visits and not swapped_out >= {MAIN, SECOND},
        "children died unkilled": len(_KILLED.findall(log)) > events.killed.total(),
        "children hung unfrozen": hangs > events.frozen_children,
    }
    return [
        *sorted(traffic.outcomes.keys() - _GOOD_OUTCOMES),
        *events.misses,
        *(miss for miss, found in checks.items() if found),
        *(f"{count} times in the log: {fault}" for fault, count in Counter(_FAULT.findall(log)).items()),
    ]


def judge(shape: str, folder: Path, arguments: argparse.Namespace) -> bool:
    """Soak one shape, print its verdict, and return whether it passed."""
    models = Models.write(f"tiny-{shape}", folder)
    with models.serve(folder / "solo") as daemon:
        solo = solo_answers(daemon, make_cases(arguments.distinct, random.Random(arguments.seed)))
        daemon.status()  # as the soak does, so that both have the same files open
        usual_files = own_files(daemon)
    with models.serve(folder / "soak", swapping=True) as daemon:
        memory, began_s = MemoryGrowth(daemon), time.monotonic()
        traffic, events = asyncio.run(soak(daemon, solo, memory, arguments))
        took_s = time.monotonic() - began_s
        daemon.wait_for(lambda: not daemon.status()["requests"])
        leaks, log = find_leaks(daemon, memory, usual_files), daemon.log()
    if arguments.logs:
        shutil.copy(daemon.log_path, arguments.logs / f"soak-{shape}.log")
    if shape in _NEAR_TIE_LOGITS:
        excuse_near_ties(traffic, models, folder / "ties", _NEAR_TIE_LOGITS[shape])

    misses, (http_mb, worker_mb) = find_misses(traffic, events, log, arguments) + leaks, memory.growth_mb
    counts = {
        "outcomes": traffic.outcomes,
        "equal": traffic.equal,
        "killed": events.killed,
        "frozen and replaced": events.replaced,
        "reloaded": events.reloaded,
        "swapped out": Counter(_SWAPPED_OUT.findall(log)),
    }
    print(f"tiny-{shape}: {'MISSED ' + '; '.join(misses) if misses else 'met'}")
    for title, counter in counts.items():
        print(f"    {title}: " + ", ".join(f"{count:,} {name}" for name, count in counter.most_common()))
    print(f"    memory grew by {http_mb:.1f} MB (HTTP) and {worker_mb:.1f} MB (worker)")
    print(f"    {traffic.outcomes.total():,} requests in {took_s:.0f} s")
    for (case, answer), count in traffic.differences.most_common(3):
        print(f"    {count:,} times {answer!s:.300} instead of {solo[case]!s:.300}")
        print(f"      {case.group}: {json.dumps(case.body):.2000}")
    sys.stdout.flush()
    return not misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--requests", type=int, default=50_000, help="more are sent if the events need them")
    parser.add_argument("--kills", type=int, default=50, help="10 reach every kind of child")
    parser.add_argument("--freezes", type=int, default=12, help="6 reach every kind of child")
    parser.add_argument("--frozen", nargs="+", choices=CHILD_KINDS, default=CHILD_KINDS, help="who is frozen")
    parser.add_argument("--reloads", type=int, default=21, help="3 reach every model")
    parser.add_argument("--visits", type=int, default=20, help="how often the second chat model is asked")
    parser.add_argument("--distinct", type=int, default=300, help="how many different requests are repeated")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the daemon's logs")
    arguments, passed = parser.parse_args(), True
    for shape in arguments.shapes:
        with tempfile.TemporaryDirectory() as folder:
            passed &= judge(shape, Path(folder), arguments)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
