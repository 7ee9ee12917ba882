"""Which server runs what, and in which order. Whatever the results file has already is skipped."""

import itertools
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.peers import goodput, scenarios, writing
from benchmarks.peers.results import Case, Results, Run, Setup
from benchmarks.peers.servers import Contender, Homeserve, LlamaServer, Rig
from benchmarks.peers.stage import Stage, UnfitRunError
from homeserve.loadgen.text import TokenEstimator
from homeserve.values.errors import HomeserveError

CLIENTS = (1, 2, 4, 8)
_EVERYONE = ("homeserve", "llama-server", "llama-server-b64", "ollama")
BEST_DRAFTS = "llama-server-drafts"
_WRITERS = ("homeserve", "llama-server", BEST_DRAFTS, "homeserve-off", "homeserve-draft-model")
ENTRANTS = {
    "document": ("homeserve-unlabelled", *_EVERYONE),
    "deep": _EVERYONE,
    "busy": _EVERYONE,
    "rooms": _EVERYONE,
    "overflow": ("homeserve", "llama-server", "llama-server-b64"),  # Ollama's slots share no pool
    "throughput": ("homeserve", "llama-server", "homeserve-throughput", "llama-server-b64", "ollama"),
    "household": ("homeserve", "llama-server"),
    **dict.fromkeys(writing.REPLY_TOKENS, _WRITERS),
    "gpu": ("homeserve", "homeserve-off"),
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
        if BEST_DRAFTS in self.contenders and any(BEST_DRAFTS in ENTRANTS[name] for name in names):
            for flags in writing.DRAFT_SETTINGS:
                case = Case(setup=self.setup, scenario="sweep", server=BEST_DRAFTS, draft_flags=flags)
                if not self.results.has(case):
                    await self._run(case)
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
                flags = best_draft_flags(self.setup, self.results.runs) if server == BEST_DRAFTS else ""
                yield Case(
                    setup=self.setup,
                    scenario=scenario,
                    server=server,
                    slots=slots,
                    number=number,
                    draft_flags=flags,
                )

    def _household_trials(self) -> list[Case]:
        """One for each side whose search is not over."""
        servers = self._servers("household")
        return list(filter(None, (goodput.next_trial(self.setup, s, self.results.runs) for s in servers)))

    async def _recorded_edits(self) -> dict[str, str]:
        """The model's replies by their prompts, from a run without drafts, which is made now if need be."""
        case = Case(setup=self.setup, scenario="edits", server="homeserve-off")
        if not self.results.has(case):
            await self._run(case, Homeserve(speculation="off"))
        run = next(run for run in self.results.runs if run.case == case)
        if run.problem:
            raise HomeserveError(f"There are no replies to replay: {run.problem}. Redo the edits row.")
        prompts = (request.messages[0]["content"] for request in writing.requests("edits", self.setup.scale))
        return dict(zip(prompts, run.replies, strict=True))

    async def _run(self, case: Case, contender: Contender | None = None) -> None:
        recorded = await self._recorded_edits() if case.scenario == "gpu" else None
        print(describe(case), end=": ", file=sys.stderr, flush=True)
        contender = contender or self.contenders[case.server]
        if isinstance(contender, LlamaServer):
            batch_tokens = case.batch_tokens or contender.batch_tokens
            contender = replace(contender, batch_tokens=batch_tokens, draft_flags=case.draft_flags)
        pool_tokens = scenarios.OVERFLOW_POOL_TOKENS if case.scenario == "overflow" else None
        rig = Rig(self.model, self.setup.threads, case.slots, pool_tokens, recorded)
        async with contender.start(rig) as client:
            stage = Stage(client, self.estimator, f"{case.scenario} {case.number}")
            started, started_at_s, cpu_s = datetime.now(UTC), time.monotonic(), time.process_time()
            figures: scenarios.Figures = {}
            problem = ""
            try:
                playing = (
                    writing.replay(stage, case.setup.scale, recorded) if recorded else _play(case, stage)
                )
                figures = await playing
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
                replies=[reply.text for reply in stage.replies if figures and not reply.request.ignore_eos],
            )
            self.results.add(run)
            await stage.hang_up()
        outcome = problem or ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
        print(f"{outcome} ({run.duration_s:.0f} s)", file=sys.stderr)


def best_draft_flags(setup: Setup, runs: Sequence[Run]) -> str:
    """The setting with which llama-server wrote the sweep's edits fastest."""
    swept = [run for run in runs if (run.case.setup, run.case.scenario) == (setup, "sweep") and run.figures]
    if not swept:
        raise HomeserveError("llama-server ran with none of its speculation settings. The causes are above.")
    return max(swept, key=lambda run: run.figures["tokens_per_s"]).case.draft_flags


def describe(case: Case) -> str:
    flags = f" -b {case.batch_tokens} -np {case.slots}" if case.batch_tokens else ""
    if case.rung is None:
        return f"{case.scenario}, {f'{case.server} {case.draft_flags}'.strip()}, run {case.number}"
    return f"{case.scenario} at {goodput.rate_per_minute(case.rung):.1f} a minute, {case.server}{flags}"


async def _play(case: Case, stage: Stage) -> scenarios.Figures:
    if case.rung is not None:
        return await goodput.household(stage, case.rung)
    name, _, clients = case.scenario.partition("-")
    scale = case.setup.scale
    match name:
        case "throughput":
            return await scenarios.throughput(stage, int(clients), scale)
        case "sweep":
            return await writing.write(stage, "edits", scale * writing.SWEEP_SHARE)
        case "deep" | "rooms":
            return await (scenarios.deep if name == "deep" else scenarios.rooms)(stage, scale)
        case "document" | "busy" | "overflow":
            scripted = (scenarios.document, scenarios.busy, scenarios.overflow)
            return await {scenario.__name__: scenario for scenario in scripted}[name](stage)
    return await writing.write(stage, name, scale)
