"""Check the replay's advice: on three boxes, five quick replays against a real play of every number of slots.

    python -m benchmarks.advice [--boxes small one-thread larger] [--runs 5] [--spells 1]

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

from platformdirs import user_cache_path
from pydantic import BaseModel

from homeserve.config.files import write_atomically
from homeserve.config.settings import Settings
from homeserve.config.units import GIB
from homeserve.hardware import read_machine
from homeserve.loadgen.sample import PlannedRequest, Sample
from homeserve.loadgen.script import write
from homeserve.loadgen.server import Server
from homeserve.loadgen.speed import measure_speed
from homeserve.loadgen.spells import busy_spells
from homeserve.loadgen.text import TokenEstimator
from homeserve.loadgen.workload import load_workload
from homeserve.models.converted import build
from homeserve.models.locate import STARTER, fetch_model
from homeserve.tuning.capacity import BoxCapacity
from homeserve.tuning.launcher import private_daemon
from homeserve.tuning.options import ReplayOptions
from homeserve.tuning.result import CandidateLimits, Demand
from homeserve.tuning.run import Tuning
from homeserve.values.text import MISSING
from tests.support.real_models import SMOLLM2_360M

MOST_LOSS = 0.05
AGREEING_SHARE = 4 / 5
_RESULTS = user_cache_path("homeserve") / "advice.json"
_UNSEEN_SEED = 1000
"""The search plays other requests, at other moments, than any that a replay simulates."""


@dataclass(frozen=True, slots=True)
class Box:
    model: Callable[[], Path]
    threads: int
    ram_gib: float | None = None
    """All that the replay is told is free."""

    def read(self) -> BoxCapacity:
        machine = read_machine()
        if self.ram_gib:
            ram = machine.ram.model_copy(update={"free_bytes": int(self.ram_gib * GIB)})
            machine = machine.model_copy(update={"ram": ram})
        return BoxCapacity.read(
            Settings(model=str(self.model()), device="cpu", threads=self.threads), machine
        )


BOXES = {
    "small": Box(lambda: fetch_model(STARTER), threads=2),
    "one-thread": Box(lambda: fetch_model(STARTER), threads=1, ram_gib=1.25),
    "larger": Box(lambda: build(SMOLLM2_360M), threads=2, ram_gib=1.75),
}


class QuickRun(BaseModel):
    limits: CandidateLimits
    demand: Demand | None
    cannot_judge: str | None
    elapsed_s: float


class Findings(BaseModel):
    runs: list[QuickRun] = []
    rate_per_minute: float | None = None
    estimator: TokenEstimator | None = None
    """This and the rate are fixed by the first spell, so that every later one gets the same requests."""
    on_target: dict[int, list[list[bool]]] = {}
    """For each number of slots, each spell and each request."""


class Results(BaseModel):
    boxes: dict[str, Findings] = {}


async def quick_run(box: BoxCapacity) -> QuickRun:
    result = await Tuning(box, ReplayOptions(quick=True)).run()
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


async def play_spell(box: BoxCapacity, found: Findings, limits: CandidateLimits, number: int) -> list[bool]:
    assert found.rate_per_minute
    workload = load_workload("household").model_copy(update={"seed": _UNSEEN_SEED})
    async with private_daemon(box.settings_for(limits)) as daemon, Server(daemon.url) as server:
        estimator = found.estimator = found.estimator or (await measure_speed(server)).estimator
        spells = busy_spells(workload, found.rate_per_minute / 60, estimator, limits.context)
        script = write(next(itertools.islice(spells, number, None)), estimator, str(number))
        for request in script.warm_up:
            await server.send(request)
        samples = await play_without_idling(server, script.requests)
    return [sample.meets(box.settings.classes[sample.request_class]) for sample in samples]


async def measure(
    name: str, found: Findings, arguments: argparse.Namespace, save: Callable[[], None]
) -> None:
    box = BOXES[name].read()
    while len(found.runs) < arguments.runs:
        found.runs.append(run := await quick_run(box))
        print(f"{name}: a quick replay took {run.elapsed_s:.0f} s and gave {run.limits}", file=sys.stderr)
        save()
    rates = [run.demand.rate_per_minute for run in found.runs if run.demand and run.demand.rate_per_minute]
    if not rates:
        return
    found.rate_per_minute = found.rate_per_minute or statistics.median(rates)
    # Odd numbers first, so that a machine which slowly changes speed does not favour few slots or many.
    order = sorted(range(1, arguments.most_slots + 1), key=lambda slots: slots % 2 == 0)
    for number, slots in itertools.product(range(arguments.spells), order):
        limits = found.runs[0].limits.model_copy(update={"slots": slots})
        if len(found.on_target.get(slots, ())) <= number and box.estimate(limits).fits:
            met = await play_spell(box, found, limits, number)
            found.on_target.setdefault(slots, []).append(met)
            print(f"{name}: {slots} slots had {sum(met)} of {len(met)} on target", file=sys.stderr)
            save()


def report(name: str, found: Findings) -> tuple[list[str], bool]:
    """Its lines, and whether both targets were met."""
    advised = [run.limits.slots for run in found.runs]
    unjudged = [run.cannot_judge for run in found.runs if run.cannot_judge]
    lines = [
        f"**{name}**: {found.runs[0].limits}. Quick replays gave {', '.join(map(str, advised))} slots, "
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
    requests = len(met[1])
    return [
        *lines,
        "",
        f"| slots | {' | '.join(map(str, played))} |",
        "| --- " * (len(played) + 1) + "|",
        f"| played | {' | '.join(f'{share:.0%}' for share in played.values())} |",
        f"| simulated | {' | '.join(map(simulated, played))} |",
        "",
        f"{requests} requests at {found.rate_per_minute:.1f} a minute; one is {100 / requests:.1f} points.",
        f"The worst advice is {100 * loss:.1f} points below the best: {'met' if close else 'MISSED'}.",
        f"{agreeing} of {len(advised)} agree: {'met' if steady else 'MISSED'}.",
    ], close and steady


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--boxes", nargs="+", choices=BOXES, default=list(BOXES))
    parser.add_argument("--runs", type=int, choices=range(1, 21), default=5, metavar="N")
    parser.add_argument("--spells", type=int, default=1, metavar="N", help="of 32 requests each")
    parser.add_argument("--most-slots", type=int, default=8, metavar="N")
    parser.add_argument("--results", type=Path, default=_RESULTS, metavar="FILE")
    arguments = parser.parse_args()
    path: Path = arguments.results
    results = Results.model_validate_json(path.read_bytes()) if path.exists() else Results()
    path.parent.mkdir(parents=True, exist_ok=True)
    print(f"Results: {path}. Delete it to start afresh.", file=sys.stderr)

    def save() -> None:
        write_atomically(path, results.model_dump_json().encode())

    all_met = True
    for name in arguments.boxes:
        found = results.boxes.setdefault(name, Findings())
        asyncio.run(measure(name, found, arguments, save))
        lines, met = report(name, found)
        print("\n".join(lines), end="\n\n", flush=True)
        all_met &= met
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())
