"""Which server runs what, and in which order. Whatever the results file has already is skipped."""

import itertools
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.peers import goodput, scenarios
from benchmarks.peers.results import Case, Results, Run, Setup
from benchmarks.peers.servers import Contender, LlamaServer, Rig
from benchmarks.peers.stage import Stage, UnfitRunError
from homeserve.loadgen.text import TokenEstimator

CLIENTS = (1, 2, 4, 8)
_EVERYONE = ("homeserve", "llama-server", "llama-server-b64", "ollama")
ENTRANTS = {
    "document": ("homeserve-unlabelled", *_EVERYONE),
    "busy": _EVERYONE,
    "rooms": _EVERYONE,
    "overflow": ("homeserve", "llama-server", "llama-server-b64"),  # Ollama's slots share no pool
    "throughput": ("homeserve", "llama-server", "homeserve-throughput", "llama-server-b64", "ollama"),
    "household": ("homeserve", "llama-server"),
}
"""Each scenario, and the servers that play it."""


def slots_for(clients: int) -> int:
    return max(4, clients)


@dataclass(frozen=True, slots=True)
class Comparison:
    setup: Setup
    model: Path
    estimator: TokenEstimator
    contenders: Mapping[str, Contender]
    results: Results

    async def measure(self, names: Sequence[str], clients: Sequence[int], runs: int) -> None:
        for case in self._alternating([name for name in names if name != "household"], clients, runs):
            if not self.results.has(case):
                await self._run(case)
        while "household" in names and (trials := self._household_trials()):
            for case in trials:
                await self._run(case)

    def _servers(self, scenario: str) -> list[str]:
        return [server for server in ENTRANTS[scenario] if server in self.contenders]

    def _alternating(self, names: Sequence[str], clients: Sequence[int], runs: int) -> Iterator[Case]:
        """Every other round goes backwards, so that a machine that drifts favours nobody."""
        for number, name in itertools.product(range(1, runs + 1), names):
            servers = self._servers(name)[:: 1 if number % 2 else -1]
            variants = {f"{name}-{n}": slots_for(n) for n in clients} if name == "throughput" else {name: 4}
            for (scenario, slots), server in itertools.product(variants.items(), servers):
                yield Case(setup=self.setup, scenario=scenario, server=server, slots=slots, number=number)

    def _household_trials(self) -> list[Case]:
        """One for each side whose search is not over."""
        servers = self._servers("household")
        return list(filter(None, (goodput.next_trial(self.setup, s, self.results.runs) for s in servers)))

    async def _run(self, case: Case) -> None:
        print(describe(case), end=": ", file=sys.stderr, flush=True)
        contender = self.contenders[case.server]
        if isinstance(contender, LlamaServer) and case.batch_tokens:
            contender = replace(contender, batch_tokens=case.batch_tokens)
        pool_tokens = scenarios.OVERFLOW_POOL_TOKENS if case.scenario == "overflow" else None
        async with contender.start(Rig(self.model, self.setup.threads, case.slots, pool_tokens)) as client:
            stage = Stage(client, self.estimator, f"{case.scenario} {case.number}")
            started, started_at_s, cpu_s = datetime.now(UTC), time.monotonic(), time.process_time()
            figures: scenarios.Figures = {}
            problem = ""
            try:
                figures = await _play(case, stage)
            except UnfitRunError as error:
                problem = str(error)
            run = Run(
                case=case,
                figures=figures,
                problem=problem,
                started=started.isoformat(timespec="seconds"),
                duration_s=time.monotonic() - started_at_s,
                client_cpu_s=time.process_time() - cpu_s,
                samples=stage.samples(),
            )
            self.results.add(run)
            await stage.hang_up()
        outcome = problem or ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
        print(f"{outcome} ({run.duration_s:.0f} s)", file=sys.stderr)


def describe(case: Case) -> str:
    flags = f" -b {case.batch_tokens} -np {case.slots}" if case.batch_tokens else ""
    if case.rung is None:
        return f"{case.scenario}, {case.server}, run {case.number}"
    return f"{case.scenario} at {goodput.rate_per_minute(case.rung):.1f} a minute, {case.server}{flags}"


async def _play(case: Case, stage: Stage) -> scenarios.Figures:
    if case.rung is not None:
        return await goodput.household(stage, case.rung)
    name, _, clients = case.scenario.partition("-")
    if name == "throughput":
        return await scenarios.throughput(stage, int(clients), case.setup.scale)
    scripted = (scenarios.document, scenarios.busy, scenarios.rooms, scenarios.overflow)
    return await {scenario.__name__: scenario for scenario in scripted}[name](stage)
