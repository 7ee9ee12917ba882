"""The runs of a results file as Markdown: medians, ratios to llama-server, and each target met or missed."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from benchmarks.peers import goodput
from benchmarks.peers.comparison import BEST_DRAFTS, describe
from benchmarks.peers.paced import HEAD_CLIENTS
from benchmarks.peers.results import Run, Setup
from benchmarks.peers.scenarios import CLIENTS

_COLUMNS = {
    "homeserve-off": "same, no speculation",
    "homeserve-draft-model": "same, the starter drafting",
    "llama-server": "llama-server",
    "llama-server-b64": "same, `-b 64`",
    BEST_DRAFTS: "llama-server, its best drafts",
    "ollama": "Ollama",
}
_NONE = "–"
_LEAST_MEAN_RATIO = {"homeserve": 0.95, "homeserve-throughput": 1.0}
_LEAST_RATIO = 0.95
_LEAST_SOLO_RATIO = 0.98
_MOST_DOCUMENT_RATIO = 1.4
_LEAST_RATE_RATIO = 2
_FORMS = {"tokens_per_s": "{:.1f}", **dict.fromkeys(("drafted_share", "idle_share", "acceptance"), "{:.0%}")}
"""By how a figure's name begins. The others are seconds."""


@dataclass(frozen=True, slots=True)
class _Goal:
    title: str
    scenario: str
    figure: str
    target: float | None = None
    """None for a figure that only explains another."""
    word: Literal["sooner", "shorter", "later", "as fast"] = "sooner"
    """For "later" the target is the most that is allowed, otherwise the least."""
    server: str = "homeserve"
    against: str = "llama-server"


def _clients(count: int) -> str:
    return f"{count} client{'s' if count > 1 else ''}"


def _card_goals() -> Iterator[_Goal]:
    for clients, target in zip(CLIENTS, (1, 1, 1.1, 1.2), strict=True):
        yield _Goal(f"tok/s at {_clients(clients)}", "card", f"tokens_per_s_at_{clients}", target, "as fast")
        yield _Goal("same, the card idle", "card", f"idle_share_at_{clients}")
    yield _Goal("tok/s, 1.2 s after a load", "card", "tokens_per_s_after_load", 1, "as fast")
    yield _Goal("same, the card idle", "card", "idle_share_after_load")
    yield _Goal("long document: voice's first token", "card_document", "voice_first_token_s", 25)
    yield _Goal("long document: the chats' longest pause", "card_document", "longest_pause_s", 3, "shorter")
    yield _Goal("long document: its own first token", "card_document", "document_first_token_s", 1.1, "later")
    yield _Goal("same, the card idle", "card_document", "idle_share")
    for clients, target in zip(HEAD_CLIENTS, (1, 1.1), strict=True):
        title, scenario = f"prose: tok/s at {_clients(clients)}", f"card_head-{clients}"
        yield _Goal(title, scenario, "tokens_per_s", target, "as fast", against=BEST_DRAFTS)
        yield _Goal("same, drafts accepted", scenario, "acceptance")
        yield _Goal("same, tokens from drafts", scenario, "drafted_share")
        yield _Goal("same, the card idle", scenario, "idle_share")


_GOALS = (
    _Goal("document: voice's first token", "document", "voice_first_token_s", 50),
    _Goal("same, with no class labels", "document", "voice_first_token_s", 12, server="homeserve-unlabelled"),
    _Goal("document: the chats' longest pause", "document", "longest_pause_s", 8, "shorter"),
    _Goal(
        "document: its own first token", "document", "document_first_token_s", _MOST_DOCUMENT_RATIO, "later"
    ),
    _Goal("deep chats: voice's first token", "deep", "voice_first_token_s", 20),
    _Goal("deep chats: their longest pause", "deep", "longest_pause_s", 14, "shorter"),
    _Goal("deep chats: the document's first token", "deep", "document_first_token_s", 2, "later"),
    _Goal("deep chats: everything done", "deep", "done_s", 1.1, "later"),
    _Goal("busy: voice's first token", "busy", "voice_first_token_s", 20),
    _Goal("rooms: slowest first token", "rooms", "slowest_first_token_s", 12),
    _Goal("edits: tok/s written", "edits", "tokens_per_s", 1.6, "as fast"),
    _Goal("same, against its best n-grams", "edits", "tokens_per_s", 1, "as fast", against=BEST_DRAFTS),
    _Goal("edits: tokens from drafts", "edits", "drafted_share"),
    _Goal("structured: tok/s written", "structured", "tokens_per_s", 1.2, "as fast"),
    _Goal("structured: a whole reply", "structured", "reply_s"),
    _Goal("structured: tokens from drafts", "structured", "drafted_share"),
    _Goal("prose: tok/s written", "prose", "tokens_per_s", _LEAST_SOLO_RATIO, "as fast"),
    *_card_goals(),
)


@dataclass(frozen=True, slots=True)
class _Row:
    title: str
    ours: str
    peers: dict[str, str]
    ratio: str = _NONE
    target: str = _NONE
    met: bool | None = None


def render(runs: Sequence[Run]) -> str:
    setups = dict.fromkeys(run.case.setup for run in runs)
    return "\n\n".join(
        _Section(setup, [run for run in runs if run.case.setup == setup]).render() for setup in setups
    )


@dataclass(frozen=True, slots=True)
class _Section:
    setup: Setup
    runs: Sequence[Run]

    def render(self) -> str:
        rows = [*map(self._goal, _GOALS), self._each_document(), self._overflow()]
        rows += [*self._throughput(), self._household()]
        rows = [row for row in rows if row.ours != _NONE or set(row.peers.values()) - {_NONE}]
        peers = [peer for peer in _COLUMNS if any(run.case.server == peer for run in self.runs)]
        header = ["", "homeserve", *(_COLUMNS[peer] for peer in peers), "ratio", "target", ""]
        lines = [header, ["---"] * len(header)]
        for row in rows:
            verdict = {True: "met", False: "**missed**", None: _NONE}[row.met]
            theirs = (row.peers.get(peer, _NONE) for peer in peers)
            lines.append([row.title, row.ours, *theirs, row.ratio, row.target, verdict])
        scale = "" if self.setup.scale == 1 else f", shortened to {self.setup.scale:g}×"
        drafting = (
            run.case for run in self.runs if run.case.draft_flags and "sweep" not in run.case.scenario
        )
        used = sorted({(case.scenario, case.draft_flags) for case in drafting})
        parts = [
            f"**{self.setup.model}**, threads: {self.setup.threads}{scale}. Medians; (n) counts runs.",
            "\n".join(f"| {' | '.join(line)} |" for line in lines),
            "\n".join(f"- llama-server's best drafts for {scenario}: `{flags}`." for scenario, flags in used),
            "\n".join(f"- Left out: {describe(r.case)}: {r.problem}." for r in self.runs if r.problem),
        ]
        return "\n\n".join(filter(None, parts))

    def _values(self, scenario: str, figure: str, server: str) -> list[float]:
        return [
            run.figures[figure]
            for run in self.runs
            if (run.case.scenario, run.case.server) == (scenario, server) and figure in run.figures
        ]

    def _cell(self, scenario: str, figure: str, server: str, form: str) -> str:
        values = self._values(scenario, figure, server)
        return f"{form.format(statistics.median(values))} ({len(values)})" if values else _NONE

    def _cells(self, scenario: str, figure: str, server: str, form: str) -> tuple[str, dict[str, str]]:
        peers = {peer: self._cell(scenario, figure, peer, form) for peer in _COLUMNS}
        return self._cell(scenario, figure, server, form), peers

    def _ratio(self, scenario: str, figure: str, server: str, against: str = "llama-server") -> float | None:
        """Our median over the other's."""
        ours, theirs = (self._values(scenario, figure, name) for name in (server, against))
        return statistics.median(ours) / statistics.median(theirs) if ours and theirs else None

    def _goal(self, goal: _Goal) -> _Row:
        form = next((form for name, form in _FORMS.items() if goal.figure.startswith(name)), "{:.2f} s")
        cells = self._cells(goal.scenario, goal.figure, goal.server, form)
        if goal.target is None:
            return _Row(goal.title, *cells)
        target = f"{'at most ' if goal.word == 'later' else ''}{goal.target:g}× {goal.word}"
        if (ratio := self._ratio(goal.scenario, goal.figure, goal.server, goal.against)) is None:
            return _Row(goal.title, *cells, target=target)
        if goal.word in ("sooner", "shorter"):
            return _Row(goal.title, *cells, f"{1 / ratio:.1f}×", target, 1 / ratio >= goal.target)
        met = ratio <= goal.target if goal.word == "later" else ratio >= goal.target
        return _Row(goal.title, *cells, f"{ratio:.3f}×", target, met)

    def _each_document(self) -> _Row:
        """Each of our runs over llama-server's of the same round, since a median would hide a bad start."""
        ours, theirs = (
            {
                run.case.number: run.figures["document_first_token_s"]
                for run in self.runs
                if (run.case.scenario, run.case.server) == ("document", server) and run.figures
            }
            for server in ("homeserve", "llama-server")
        )
        title, target = "each run's document: its first token", f"at most {_MOST_DOCUMENT_RATIO}× later"
        if not (ratios := [ours[number] / theirs[number] for number in sorted(ours.keys() & theirs.keys())]):
            return _Row(title, _NONE, {})
        listed = ", ".join(f"{ratio:.2f}×" for ratio in ratios)
        return _Row(title, "", {}, listed, target, max(ratios) <= _MOST_DOCUMENT_RATIO)

    def _overflow(self) -> _Row:
        cells = self._cells("overflow", "completed", "homeserve", "{:g} of 4")
        completed = self._values("overflow", "completed", "homeserve")
        met = min(completed) == 4 if completed else None
        return _Row("overflow: completed", *cells, target="4 of 4, in every run", met=met)

    def _throughput(self) -> Iterator[_Row]:
        for server, least_mean in _LEAST_MEAN_RATIO.items():
            if server != "homeserve" and not any(run.case.server == server for run in self.runs):
                continue
            title = "throughput" if server == "homeserve" else "`throughput` profile"
            ratios = []
            for clients in CLIENTS:
                scenario = f"throughput-{clients}"
                row_title = f"{title}: tok/s at {_clients(clients)}"
                cells = self._cells(scenario, "tokens_per_s", server, "{:.1f}")
                if (ratio := self._ratio(scenario, "tokens_per_s", server)) is None:
                    yield _Row(row_title, *cells)
                    continue
                ratios.append(ratio)
                least = _LEAST_SOLO_RATIO if clients == 1 else _LEAST_RATIO
                yield _Row(row_title, *cells, f"{ratio:.3f}×", f"{least}×", ratio >= least)
            if len(ratios) == len(CLIENTS):
                mean = statistics.geometric_mean(ratios)
                target = f"{least_mean}×"
                yield _Row(f"{title}: geometric mean", "", {}, f"{mean:.3f}×", target, mean >= least_mean)

    def _best_rate(self, server: str) -> tuple[int | None, str]:
        trials = [run for run in self.runs if run.case.scenario == "household" and run.case.server == server]
        if goodput.next_trial(self.setup, server, trials):
            return None, f"search unfinished ({len(trials)})" if trials else _NONE
        held = [run.case for run in trials if run.figures.get("held")]
        if not held:
            return None, f"no rate held ({len(trials)})"
        best = max(held, key=lambda case: case.rung or 0)
        if best.rung == goodput.TOP_RUNG:  # that is one burst, and tells of no rate it could keep up
            return None, f"too fast for {goodput.REQUESTS} requests ({len(trials)})"
        flags = f", `-b {best.batch_tokens} -np {best.slots}`" if best.batch_tokens else ""
        return best.rung, f"{goodput.rate_per_minute(best.rung or 0):.1f}{flags} ({len(trials)})"

    def _household(self) -> _Row:
        title, target = "household: requests a minute, 90% inside targets", f"{_LEAST_RATE_RATIO}×"
        (ours, our_cell), (theirs, their_cell) = map(self._best_rate, ("homeserve", "llama-server"))
        if ours is None or theirs is None:
            return _Row(title, our_cell, {"llama-server": their_cell}, target=target)
        ratio = goodput.rate_per_minute(ours - theirs)  # the ladder is geometric, and this is exact at 2×
        met = ratio >= _LEAST_RATE_RATIO
        return _Row(title, our_cell, {"llama-server": their_cell}, f"{ratio:.2f}×", target, met)
