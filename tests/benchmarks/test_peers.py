"""The peer benchmark's own logic. Nothing here judges speed."""

import asyncio

import pytest

from benchmarks.peers import goodput, scenarios
from benchmarks.peers.results import Case, Results, Run, Setup
from benchmarks.peers.stage import Stage, UnfitRunError
from benchmarks.peers.table import render
from homeserve.loadgen.sample import Sample
from homeserve.loadgen.text import TokenEstimator
from homeserve.values.errors import HomeserveError

SETUP = Setup(model="small", threads=2)


def make_run(scenario, server, figures, problem="", **case):
    return Run(
        case=Case(setup=SETUP, scenario=scenario, server=server, **case),
        figures=figures,
        problem=problem,
        started="2026-01-01T00:00:00+00:00",
        duration_s=1,
        client_cpu_s=0,
        samples=[],
    )


def row(runs, title):
    [line] = [line for line in render(runs).splitlines() if line.startswith(f"| {title}")]
    return [cell.strip() for cell in line.split("|")[2:-1]]


def search(capacity_rung, to_beat):
    held = {}
    while (rung := goodput.next_rung(held, to_beat)) is not None:
        assert rung not in held
        held[rung] = rung <= capacity_rung
    return held


@pytest.mark.parametrize("to_beat", [None, 0, 15, goodput.TOP_RUNG])
def test_the_search_finds_the_highest_rate_and_tries_none_that_cannot_win(to_beat):
    floor = -1 if to_beat is None else to_beat
    for capacity in range(-1, goodput.TOP_RUNG + 1):
        held = search(capacity, to_beat)
        assert goodput.best_rung(held) == (capacity if capacity > floor else None)
        assert all(rung > floor for rung in held)


def test_a_configuration_that_is_no_better_costs_one_trial():
    assert search(12, to_beat=15) == {16: False}


class InstantClient:
    labels = knows_ignore_eos = True

    def __init__(self, outcome="completed"):
        self.outcome, self.requests = outcome, []

    async def send(self, request, origin_s=None, stream=None):
        self.requests.append(request)
        return Sample(name=request.name, outcome=self.outcome, sent_s=0, completion_s=0, output_tokens=1)


def play(scenario, client, *arguments):
    async def run():
        return await scenario(Stage(client, TokenEstimator(), "salt"), *arguments)

    return asyncio.run(run())


def test_a_household_trial_skips_idle_time_and_sends_the_same_requests_at_every_rate(monkeypatch):
    monkeypatch.setattr(goodput, "_REST_S", 0)
    slow, fast = InstantClient(), InstantClient()
    assert play(goodput.household, slow, 0) == {"held": True, "misses": 0, "ended": 32}  # one a minute
    play(goodput.household, fast, 40)
    assert [request.messages for request in slow.requests] == [request.messages for request in fast.requests]


def test_a_household_trial_ends_at_the_miss_that_decides_it():
    assert play(goodput.household, InstantClient("failed"), 0) == {"held": False, "misses": 4, "ended": 4}


@pytest.mark.parametrize(
    ("scenario", "arguments", "problem"),
    [
        (scenarios.document, (), "a chat ended"),
        (scenarios.busy, (), "a job left its slot"),
        (scenarios.rooms, (), "was read as 0"),
        (scenarios.throughput, (1, 1), "it wrote 4 of 328"),
    ],
)
def test_a_scenario_that_did_not_happen_gives_no_figures(scenario, arguments, problem):
    with pytest.raises(UnfitRunError, match=problem):
        play(scenario, InstantClient(), *arguments)


def test_the_table_compares_medians_and_names_the_runs_it_left_out():
    runs = [make_run("busy", "homeserve", {"voice_first_token_s": s}) for s in (0.1, 0.5, 9)]
    runs += [
        make_run("busy", "llama-server", {"voice_first_token_s": 8}),
        make_run("busy", "llama-server", {}, "it broke", number=2),
    ]
    assert row(runs, "busy") == ["0.50 s (3)", "8.00 s (1)", "16.0×", "20× sooner", "**missed**"]
    assert "Left out: busy, llama-server, run 2: it broke." in render(runs)


@pytest.mark.parametrize(("ours_s", "verdict"), [(13, "met"), (15, "**missed**")])
def test_the_documents_own_wait_has_a_ceiling(ours_s, verdict):
    figures = {"voice_first_token_s": 1, "longest_pause_s": 1}
    runs = [
        make_run("document", server, {**figures, "document_first_token_s": seconds})
        for server, seconds in (("homeserve", ours_s), ("llama-server", 10))
    ]
    assert row(runs, "document: its own")[-1] == verdict


def test_the_household_row_takes_llama_servers_best_configuration_once_all_are_tried():
    capacities = {(None, 4): 20, (64, 8): 12, (512, 8): 16}
    runs = []
    for server in ("homeserve", "llama-server"):
        while case := goodput.next_trial(SETUP, server, runs):
            held = case.rung <= capacities.get((case.batch_tokens, case.slots), 10)
            runs.append(make_run(figures={"held": held}, **case.model_dump(exclude={"setup"})))
    assert row(runs, "household") == ["32.0 (5)", "16.0, `-b 512 -np 8` (12)", "2.00×", "2×", "met"]
    assert row(runs[:-1], "household")[1:] == ["search unfinished (11)", "–", "2×", "–"]


def test_retired_runs_stay_in_the_file_but_no_longer_count(tmp_path):
    path = tmp_path / "results.jsonl"
    ours, theirs = (make_run("overflow", name, {"completed": 4}) for name in ("homeserve", "llama-server"))
    Results(path).add(ours)
    Results(path).add(theirs)
    Results(path).retire(lambda case: case.server == "homeserve")
    assert Results(path).runs == [theirs]
    assert len(path.read_text().splitlines()) == 2


def test_a_damaged_results_file_is_named_with_its_line(tmp_path):
    path = tmp_path / "results.jsonl"
    path.write_text("\n{}\n")
    with pytest.raises(HomeserveError, match=r"results\.jsonl:2 is not a run"):
        Results(path)
