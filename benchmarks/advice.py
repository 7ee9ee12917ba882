"""Check the replay's advice: on three boxes, five quick replays against a real play of every number of slots.

    python -m benchmarks.advice [--real] [--boxes NAME ...] [--runs 5] [--spells N]

The boxes are tiny generated models in time-lapse: one that writes ten times as fast as the box it stands for
gets ten times the requests, and a tenth of the time for each target. `--real` has real models in real time.

Each finished piece is kept in the results file, so the same command goes on where it stopped, and a higher
`--spells` refines the search. It exits with 1 if a target is missed. Use a quiet machine.
"""

import argparse
import asyncio
import itertools
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from platformdirs import user_cache_path
from pydantic import BaseModel

from homeserve.config.files import write_atomically
from homeserve.config.settings import Section, Settings
from homeserve.config.units import MIB
from homeserve.hardware import read_machine
from homeserve.loadgen.sample import PlannedRequest, Sample
from homeserve.loadgen.script import bursts, write_script
from homeserve.loadgen.server import REQUEST_TIMEOUT_S, Server
from homeserve.loadgen.speed import measure_speed
from homeserve.loadgen.text import TokenEstimator
from homeserve.loadgen.workload import load_workload
from homeserve.models.locate import STARTER, fetch_model
from homeserve.models.remote import build_recipe
from homeserve.tuning.capacity import BoxCapacity
from homeserve.tuning.launcher import private_daemon, private_server
from homeserve.tuning.objective import ReplayOptions, load_objective
from homeserve.tuning.result import CandidateLimits, Demand
from homeserve.tuning.run import Tuning
from homeserve.values.text import MISSING
from tests.support.real_models import SMOLLM2_360M
from tests.support.shaped import SHAPES, Vocabulary, write_shape

MOST_LOSS = 0.05
AGREEING_SHARE = 4 / 5
_CACHE = user_cache_path("homeserve") / "advice"
_TIME_LAPSE_MINUTES = 0.3
"""For a quick replay. Starting daemons takes most of it, and what is left holds about as many requests."""
_PROBE_CONTEXT_TOKENS, _PROBE_REPLY_TOKENS = 2048, 64
_STEADY = 1.25
_UNSEEN_SEED = 1000
"""The search plays other requests, at other moments, than any that a replay simulates."""

SectionT = TypeVar("SectionT", bound=Section)


@dataclass(frozen=True, slots=True)
class Box:
    model: Callable[[], Path]
    threads: int
    ram_mib: int | None = None
    """All that the replay is told is free."""
    stands_for_tokens_per_s: float | None = None
    """The speed of one reply on the box that this is a time-lapse of."""

    def read(self, haste: float) -> BoxCapacity:
        machine = read_machine()
        if self.ram_mib:
            ram = machine.ram.model_copy(update={"free_bytes": self.ram_mib * MIB})
            machine = machine.model_copy(update={"ram": ram})
        usual = Settings(model=str(self.model()), device="cpu", threads=self.threads)
        changes = {f"classes.{name}": _hastened(targets, haste) for name, targets in usual.classes.items()}
        scheduling = _hastened(usual.scheduling, haste)
        return BoxCapacity.read(usual.changed({**changes, "scheduling": scheduling}), machine)

    def options(self, haste: float) -> ReplayOptions:
        minutes = _TIME_LAPSE_MINUTES if self.stands_for_tokens_per_s else None
        objective = _hastened(load_objective("household"), haste)
        return ReplayOptions(quick=True, minutes=minutes, objective=objective)


def _hastened(section: SectionT, haste: float) -> SectionT:
    """Its rates that many times higher, and its times that many times shorter. Names carry their units."""
    rates = {
        key: value * haste for key, value in section if value and key.endswith(("_per_s", "_per_minute"))
    }
    times = {key: value / haste for key, value in section if value and key.endswith("_s")}
    return section.model_copy(update=times | rates)


def _generated(kind: str, layers: int, width: int) -> Path:
    path = _CACHE / f"{kind}-{layers}x{width}.gguf"
    if not path.exists():
        sizes = {"block_count": layers, "embedding_length": width, "feed_forward_length": 3 * width}
        shape = SHAPES[f"tiny-{kind}"] | sizes | {"attention.head_count_kv": 1, "attention.head_count": 2}
        write_shape(shape, path.with_suffix(".part"), Vocabulary(size=2048)).rename(path)
    return path


BOXES = {
    "brisk": Box(lambda: _generated("dense", 4, 512), 2, stands_for_tokens_per_s=50),
    "middling": Box(lambda: _generated("hybrid", 4, 640), 1, ram_mib=1200, stands_for_tokens_per_s=25),
    "slow": Box(lambda: _generated("window", 6, 768), 1, ram_mib=900, stands_for_tokens_per_s=12),
}
REAL_BOXES = {
    "small": Box(lambda: fetch_model(STARTER), 2),
    "one-thread": Box(lambda: fetch_model(STARTER), 1, ram_mib=1280),
    "larger": Box(lambda: build_recipe(SMOLLM2_360M), 2, ram_mib=1792),
}


class QuickRun(BaseModel):
    limits: CandidateLimits
    demand: Demand | None
    cannot_judge: str | None
    elapsed_s: float


class Findings(BaseModel):
    haste: float
    """How many times faster than life everything happens."""
    estimator: TokenEstimator
    runs: list[QuickRun] = []
    rate_per_minute: float | None = None
    """Fixed by the first spell, so that every later one gets the same requests."""
    on_target: dict[int, list[list[bool]]] = {}
    """For each number of slots, each spell and each request."""
    speeds: list[float] = []
    """Of one reply, before the quick replays and before each play of the search."""


class Results(BaseModel):
    boxes: dict[str, Findings] = {}


async def reply_tokens_per_s(server: Server) -> float:
    request = PlannedRequest(({"role": "user", "content": "Hello."},), _PROBE_REPLY_TOKENS, ignore_eos=True)
    sample = await server.send(request)
    assert sample.tpot_s, sample.error
    return 1 / sample.tpot_s


async def calibrate(box: Box) -> Findings:
    settings = box.read(1).settings.changed({"limits.context": _PROBE_CONTEXT_TOKENS})
    async with private_server(private_daemon, settings, REQUEST_TIMEOUT_S) as (server, _):
        estimator, tokens_per_s = (await measure_speed(server)).estimator, await reply_tokens_per_s(server)
    haste = tokens_per_s / (box.stands_for_tokens_per_s or tokens_per_s)
    if haste < 1:
        sys.exit(f"A tiny model wrote only {tokens_per_s:.1f} tokens/s. Try again on a quiet machine.")
    return Findings(haste=haste, estimator=estimator, speeds=[tokens_per_s])


async def quick_run(box: BoxCapacity, options: ReplayOptions) -> QuickRun:
    result = await Tuning(box, options).run()
    assert result.recommendation
    facts = result.model_dump(include={"demand", "cannot_judge", "elapsed_s"})
    return QuickRun(limits=result.recommendation.limits, **facts)


async def play_without_idling(server: Server, requests: Sequence[PlannedRequest]) -> list[Sample]:
    """Nothing happens on an idle server, so there the clock jumps to the next arrival."""
    origin_s, sent = time.monotonic(), list[asyncio.Task[Sample]]()
    async with asyncio.TaskGroup() as group:
        for request in requests:
            if running := [task for task in sent if not task.done()]:
                await asyncio.wait(running, timeout=max(0, origin_s + request.at_s - time.monotonic()))
            if all(task.done() for task in sent):
                origin_s = time.monotonic() - request.at_s
            sent.append(group.create_task(server.send(replace(request, ignore_eos=True))))
    return [task.result() for task in sent]


async def play_spells(
    box: BoxCapacity, found: Findings, limits: CandidateLimits, numbers: range
) -> list[list[bool]]:
    assert found.rate_per_minute
    workload = load_workload("household").model_copy(update={"seed": _UNSEEN_SEED})
    spells, met = bursts(workload, found.rate_per_minute / 60, found.estimator, limits.context), []
    async with private_server(private_daemon, box.settings_for(limits), REQUEST_TIMEOUT_S) as (server, _):
        found.speeds.append(await reply_tokens_per_s(server))
        for number, spell in enumerate(itertools.islice(spells, numbers.start, numbers.stop), numbers.start):
            script = write_script(spell, found.estimator, str(number))
            for request in script.warm_up:
                await server.send(request)
            samples = await play_without_idling(server, script.requests)
            met.append([sample.meets(box.settings.classes[sample.request_class]) for sample in samples])
    return met


async def measure(
    name: str, box: Box, found: Findings, arguments: argparse.Namespace, save: Callable[[], None]
) -> None:
    capacity = box.read(found.haste)
    while len(found.runs) < arguments.runs:
        found.runs.append(run := await quick_run(capacity, box.options(found.haste)))
        print(f"{name}: a quick replay took {run.elapsed_s:.0f} s and gave {run.limits}", file=sys.stderr)
        save()
    rates = [run.demand.rate_per_minute for run in found.runs if run.demand and run.demand.rate_per_minute]
    if not rates:
        return
    found.rate_per_minute = found.rate_per_minute or statistics.median(rates)
    # Odd numbers first, so that a machine which slowly changes speed does not favour few slots or many.
    for slots in sorted(range(1, arguments.most_slots + 1), key=lambda slots: slots % 2 == 0):
        limits = found.runs[0].limits.model_copy(update={"slots": slots})
        numbers = range(len(found.on_target.get(slots, ())), arguments.spells)
        if numbers and capacity.estimate(limits).fits:
            began_s = time.monotonic()
            spells = await play_spells(capacity, found, limits, numbers)
            found.on_target.setdefault(slots, []).extend(spells)
            met, took_s = list(itertools.chain(*spells)), time.monotonic() - began_s
            print(f"{name}: {slots} slots, {sum(met)} of {len(met)} on time, {took_s:.0f} s", file=sys.stderr)
            save()


def report(name: str, found: Findings) -> tuple[list[str], bool]:
    """Its lines, and whether both targets were met."""
    advised = [run.limits.slots for run in found.runs]
    unjudged = [run.cannot_judge for run in found.runs if run.cannot_judge]
    lines = [
        f"**{name}**, at {found.haste:.0f}× real time: {found.runs[0].limits}.",
        f"Quick replays gave {', '.join(map(str, advised))} slots, "
        f"in up to {max(run.elapsed_s for run in found.runs):.0f} s.",
        *(f"{count} could not judge: {why}." for why, count in Counter(unjudged).items()),
    ]
    spells = min(map(len, found.on_target.values()), default=0)
    if not spells:
        return [*lines, "Nothing was searched."], False
    met = {slots: list(itertools.chain(*own[:spells])) for slots, own in sorted(found.on_target.items())}
    played = {slots: statistics.fmean(own) for slots, own in met.items()}

    def simulated(slots: int) -> str:
        trials = [trial for run in found.runs if run.demand and (trial := run.demand.trial(slots))]
        return f"{statistics.median(trial.goodput for trial in trials):.0%}" if trials else MISSING

    loss = max(played.values()) - min(played.get(slots, 0) for slots in advised)
    agreeing = max(Counter(advised).values())
    close, steady = loss <= MOST_LOSS, agreeing >= AGREEING_SHARE * len(advised)
    requests, slowest, fastest = len(met[1]), min(found.speeds), max(found.speeds)
    doubt = " THE MACHINE WAS NOT STEADY, so the plays do not compare." * (fastest > _STEADY * slowest)
    return [
        *lines,
        "",
        f"| slots | {' | '.join(map(str, played))} |",
        "| --- " * (len(played) + 1) + "|",
        f"| played | {' | '.join(f'{share:.0%}' for share in played.values())} |",
        f"| simulated | {' | '.join(map(simulated, played))} |",
        "",
        f"{requests} requests at {found.rate_per_minute:.1f} a minute; one is {100 / requests:.1f} points.",
        f"One reply by itself ran at {slowest:.0f} to {fastest:.0f} tokens/s.{doubt}",
        f"The worst advice is {100 * loss:.1f} points below the best: {'met' if close else 'MISSED'}.",
        f"{agreeing} of {len(advised)} agree: {'met' if steady else 'MISSED'}.",
    ], close and steady


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    boxes = parser.add_mutually_exclusive_group()
    boxes.add_argument("--boxes", nargs="+", choices=BOXES | REAL_BOXES, default=list(BOXES))
    boxes.add_argument("--real", dest="boxes", action="store_const", const=list(REAL_BOXES))
    parser.add_argument("--runs", type=int, choices=range(1, 21), default=5, metavar="N")
    parser.add_argument("--spells", type=int, default=1, metavar="N", help="of 32 requests each")
    parser.add_argument("--most-slots", type=int, default=8, metavar="N")
    parser.add_argument("--results", type=Path, default=_CACHE / "results.json", metavar="FILE")
    arguments = parser.parse_args()
    path: Path = arguments.results
    results = Results.model_validate_json(path.read_bytes()) if path.exists() else Results()
    for folder in (_CACHE, path.parent):
        folder.mkdir(parents=True, exist_ok=True)
    print(f"Results: {path}. Delete it to start afresh.", file=sys.stderr)

    def save() -> None:
        write_atomically(path, results.model_dump_json().encode())

    all_met = True
    for name in arguments.boxes:
        box = (BOXES | REAL_BOXES)[name]
        found = results.boxes[name] = results.boxes.get(name) or asyncio.run(calibrate(box))
        asyncio.run(measure(name, box, found, arguments, save))
        lines, met = report(name, found)
        print("\n".join(lines), end="\n\n", flush=True)
        all_met &= met
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())
