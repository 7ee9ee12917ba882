"""Which server runs what, and in which order. Whatever the results file has already is skipped."""

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.peers import card, goodput, paced, scenarios, writing
from benchmarks.peers.card import Card
from benchmarks.peers.results import Case, Results, Run, Setup
from benchmarks.peers.servers import Contender, LlamaServer, Rig
from benchmarks.peers.stage import Stage, UnfitRunError
from homeserve.loadgen.text import TokenEstimator
from homeserve.values.errors import HomeserveError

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
    "card": ("homeserve", "llama-server"),
    "card_document": ("homeserve", "llama-server"),
    "card_head": ("homeserve", BEST_DRAFTS),
}
"""Each scenario, and the servers that play it."""


def _sweep_of(scenario: str) -> tuple[str, Sequence[str]]:
    """The sweep that chooses llama-server's speculation for this scenario, and the settings that it tries."""
    if scenario.startswith("card_head"):
        return scenario.replace("card_head", "head_sweep"), paced.HEAD_SETTINGS
    return "sweep", writing.DRAFT_SETTINGS


def _variants(name: str, clients: Sequence[int]) -> dict[str, int]:
    """A row's scenarios, each with its slots."""
    if name == "throughput":
        return {f"{name}-{n}": max(4, n) for n in clients}
    if name == "card_head":
        return {f"{name}-{n}": card.SLOTS for n in clients if n in paced.HEAD_CLIENTS}
    return {name: card.SLOTS if name.startswith("card") else 4}


@dataclass(frozen=True, slots=True)
class Comparison:
    setup: Setup
    model: Path
    estimator: TokenEstimator
    contenders: Mapping[str, Contender]
    results: Results
    card: Card | None = None

    async def measure(self, names: Sequence[str], clients: Sequence[int], runs: int) -> None:
        for case in self._sweeps(names, clients):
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

    def _sweeps(self, names: Sequence[str], clients: Sequence[int]) -> Iterator[Case]:
        for name in (name for name in names if BEST_DRAFTS in self._servers(name)):
            for scenario, slots in _variants(name, clients).items():
                sweep, settings = _sweep_of(scenario)
                for flags in settings:
                    yield Case(
                        setup=self.setup, scenario=sweep, server=BEST_DRAFTS, slots=slots, draft_flags=flags
                    )

    def _alternating(self, names: Sequence[str], clients: Sequence[int], runs: int) -> Iterator[Case]:
        """Every other round goes backwards, so that a machine that drifts favours nobody."""
        for number, name in itertools.product(range(1, runs + 1), names):
            servers = self._servers(name)[:: 1 if number % 2 else -1]
            for (scenario, slots), server in itertools.product(_variants(name, clients).items(), servers):
                flags = (
                    best_draft_flags(self.setup, scenario, self.results.runs) if server == BEST_DRAFTS else ""
                )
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

    def _rig(self, case: Case) -> Rig:
        rig = Rig(self.model, self.setup.threads, case.slots)
        if self.card:
            return replace(
                rig, pool_tokens=card.POOL_TOKENS, context_tokens=card.CONTEXT_TOKENS, card=self.card
            )
        if case.scenario == "overflow":
            tokens = scenarios.OVERFLOW_POOL_TOKENS
            return replace(rig, pool_tokens=tokens, context_tokens=tokens)
        return rig

    async def _run(self, case: Case) -> None:
        print(describe(case), end=": ", file=sys.stderr, flush=True)
        contender = self.contenders[case.server]
        if isinstance(contender, LlamaServer):
            batch_tokens = case.batch_tokens or contender.batch_tokens
            contender = replace(contender, batch_tokens=batch_tokens, draft_flags=case.draft_flags)
        async with contextlib.AsyncExitStack() as stack:
            if self.card:
                stack.enter_context(self.card.plugged_in())
            client = await stack.enter_async_context(contender.start(self._rig(case)))
            stage = Stage(client, self.estimator, f"{case.scenario} {case.number}")
            started, started_at_s, cpu_s = datetime.now(UTC), time.monotonic(), time.process_time()
            figures: scenarios.Figures = {}
            problem = ""
            try:
                figures = await (_play_paced(case, stage, self.card) if self.card else _play(case, stage))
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


def best_draft_flags(setup: Setup, scenario: str, runs: Sequence[Run]) -> str:
    """The setting with which llama-server wrote fastest in this scenario's sweep."""
    sweep, _ = _sweep_of(scenario)
    swept = [run for run in runs if (run.case.setup, run.case.scenario) == (setup, sweep) and run.figures]
    if not swept:
        raise HomeserveError("llama-server ran with none of its speculation settings. The causes are above.")
    return max(swept, key=lambda run: run.figures["tokens_per_s"]).case.draft_flags


def describe(case: Case) -> str:
    flags = f" -b {case.batch_tokens} -np {case.slots}" if case.batch_tokens else ""
    if case.rung is None:
        return f"{case.scenario}, {f'{case.server} {case.draft_flags}'.strip()}, run {case.number}"
    return f"{case.scenario} at {goodput.rate_per_minute(case.rung):.1f} a minute, {case.server}{flags}"


async def _play_paced(case: Case, stage: Stage, card: Card) -> scenarios.Figures:
    name, _, clients = case.scenario.partition("-")
    match name:
        case "card":
            return await paced.replies(stage, card)
        case "card_document":
            return await paced.document(stage, card)
        case "head_sweep":  # llama-server has nothing to settle
            return await paced.prose_with_head(stage, card, int(clients), settle=False)
    return await paced.prose_with_head(stage, card, int(clients))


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
