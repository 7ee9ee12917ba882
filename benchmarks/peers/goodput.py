"""The highest arrival rate at which 90% of the `household` workload is inside its targets."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from benchmarks.peers.results import Case, Run, Setup
from benchmarks.peers.scenarios import Figures
from benchmarks.peers.stage import Stage, now_s
from homeserve.config.settings import DEFAULT_CLASSES
from homeserve.loadgen.script import draw_shapes, with_poisson_arrivals, write_script
from homeserve.loadgen.workload import load_workload

REQUESTS = 32
"""Two whole rounds of the workload."""
ALLOWED_MISSES = REQUESTS // 10
RUNGS_PER_DOUBLING = 4
FIRST_RUNG = 16
TOP_RUNG = 64
_REST_S = 0.1
PEER_CONFIGURATIONS = tuple(itertools.product((64, 512, 2048), (8, 4)))
"""llama-server's `-b` and `-np`."""


def rate_per_minute(rung: int) -> float:
    return float(2 ** (rung / RUNGS_PER_DOUBLING))


def best_rung(held: Mapping[int, bool]) -> int | None:
    return max((rung for rung, did_hold in held.items() if did_hold), default=None)


def next_rung(held: Mapping[int, bool], to_beat: int | None = None) -> int | None:
    """The next rate to try, given those tried, or None when the search is over.

    It doubles or halves until one rate holds and another fails, then bisects. With a rung `to_beat` it
    starts just above that, and gives up if that fails.
    """
    lowest = 0 if to_beat is None else to_beat + 1
    passed = best_rung(held)
    low = lowest - 1 if passed is None else max(passed, lowest - 1)
    high = min((rung for rung in held if rung > low), default=TOP_RUNG + 1)
    if high - low <= 1:
        return None
    if low not in held:
        if to_beat is not None:
            return lowest
        return max(lowest, high - RUNGS_PER_DOUBLING) if held else FIRST_RUNG
    if high not in held:
        return min(TOP_RUNG, low + (RUNGS_PER_DOUBLING if to_beat is None else RUNGS_PER_DOUBLING // 2))
    return (low + high) // 2


def next_trial(setup: Setup, server: str, runs: Sequence[Run]) -> Case | None:
    """What the runs so far leave to try. Each configuration has to beat those before it."""
    to_beat = None
    for batch_tokens, slots in PEER_CONFIGURATIONS if server == "llama-server" else [(None, 4)]:
        case = Case(setup=setup, scenario="household", server=server, slots=slots, batch_tokens=batch_tokens)
        held = {
            run.case.rung: bool(run.figures.get("held"))
            for run in runs
            if run.case.rung is not None and run.case.at(None) == case
        }
        if (rung := next_rung(held, to_beat)) is not None:
            return case.at(rung)
        if (best := best_rung(held)) is not None:
            to_beat = max(best, to_beat or 0)
    return None


async def household(stage: Stage, rung: int) -> Figures:
    """One seeded sequence of requests and arrivals, stretched to the rate. It stops once it cannot hold."""
    workload = load_workload("household")
    script = write_script(
        draw_shapes(workload, REQUESTS, stage.estimator), stage.estimator, str(workload.seed)
    )
    for request in script.warm_up:
        await stage.client.send(request)

    def misses() -> int:
        return sum(not sample.meets(DEFAULT_CLASSES[sample.request_class]) for sample in stage.samples())

    async def wait_while_busy(until_s: float | None) -> bool:
        """False if the server ran out of work first, or too many requests missed."""
        while misses() <= ALLOWED_MISSES and (open_ := [r.task for r in stage.replies if not r.sample]):
            timeout_s = None if until_s is None else max(0, until_s - now_s())
            ended, _ = await asyncio.wait(open_, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
            if not ended:
                return True
        return False

    origin_s = now_s()
    for request in with_poisson_arrivals(script.requests, rate_per_minute(rung) / 60, workload.seed):
        if not await wait_while_busy(origin_s + request.at_s):
            if misses() > ALLOWED_MISSES:
                break
            # Nothing happens on an idle server, so the clock jumps to the next arrival.
            await asyncio.sleep(min(_REST_S, origin_s + request.at_s - now_s()))
            origin_s = now_s() - request.at_s
        stage.send(replace(request, ignore_eos=True))  # so that every server does the same work
    await wait_while_busy(None)
    return {"held": misses() <= ALLOWED_MISSES, "misses": misses(), "ended": len(stage.samples())}
