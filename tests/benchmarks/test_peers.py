"""The peer benchmark's own logic. Nothing here judges speed."""

import asyncio
import time

import pytest

from benchmarks.peers import card, goodput, paced, scenarios, writing
from benchmarks.peers.comparison import BEST_DRAFTS, best_draft_flags
from benchmarks.peers.results import Case, Results, Run, Setup
from benchmarks.peers.servers import Client, Homeserve, Rig
from benchmarks.peers.stage import Stage, UnfitRunError
from benchmarks.peers.table import render
from homeserve.loadgen.sample import Sample
from homeserve.loadgen.text import TokenEstimator
from homeserve.values.errors import HomeserveError
from tests.support.shaped import SHAPES, Vocabulary, with_head, write_shape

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
        (scenarios.rooms, (1,), "was read as 0"),
        (scenarios.deep, (1,), "was read as 0"),
        (writing.write, ("edits", 1), "12 replies held only 0 tokens"),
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


def test_one_slow_document_misses_the_target_though_the_median_meets_it():
    runs = [
        make_run("document", server, {"document_first_token_s": seconds}, number=number)
        for server, times_s in (("homeserve", (11, 19, 12)), ("llama-server", (10, 10, 12)))
        for number, seconds in enumerate(times_s, 1)
    ]
    assert row(runs, "document: its own")[-1] == "met"
    assert row(runs, "each run's")[-3:] == ["1.10×, 1.90×, 1.00×", "at most 1.4× later", "**missed**"]


def test_each_number_of_clients_meets_the_draft_length_that_is_best_for_it():
    speeds = {(1, "--long"): 240, (1, "--short"): 200, (4, "--long"): 500, (4, "--short"): 600}
    runs = [
        make_run(f"head_sweep-{clients}", BEST_DRAFTS, {"tokens_per_s": speed}, draft_flags=flags)
        for (clients, flags), speed in speeds.items()
    ]
    assert [best_draft_flags(SETUP, f"card_head-{n}", runs) for n in (1, 4)] == ["--long", "--short"]


def test_the_idle_share_counts_only_what_lies_inside_the_window(tmp_path):
    (log := tmp_path / "log").write_text("0 1 1 0 0\n9 11 1 0 0\n13 14 1 0 0\n19 25 1 0 0\n26 2")
    assert card.Card(tmp_path, log, "", 0).idle_share(10, 20) == pytest.approx(0.7)


def test_the_paced_card_holds_the_real_engine_to_its_pace_and_its_head_to_the_stated_acceptance(tmp_path):
    model = write_shape(with_head(SHAPES["tiny-hybrid"]), tmp_path / "head.gguf", Vocabulary(size=41_000))

    async def write(paced_card):
        async with Homeserve().start(Rig(model, threads=1, card=paced_card)) as client:
            stage = Stage(client, TokenEstimator(), "salt")
            started_at_s = time.monotonic()
            figures = await paced.write(stage, paced_card, paced.stories(stage, 4), clients=4)
            return figures, paced_card.graphs(started_at_s, time.monotonic())

    with card.paced_card(head=True) as paced_card, paced_card.plugged_in():
        figures, graphs = asyncio.run(write(paced_card))

    steps = [graph for graph in graphs if not graph.is_head]
    priced_s = sum(card.PASS_S + card.ROW_S * step.rows for step in steps)
    assert sum(step.end_s - step.start_s for step in steps) == pytest.approx(priced_s, rel=1e-3)
    assert 4 * 300 / figures["tokens_per_s"] > priced_s  # a busy machine can only make it slower
    assert figures["acceptance"] == pytest.approx(card.ACCEPTANCE, abs=0.05)


def test_no_text_is_sent_twice_and_a_structured_one_is_sent_greedy_with_its_schema():
    requests = [request for kind in writing.REPLY_TOKENS for request in writing.requests(kind)]
    body = Client("http://127.0.0.1:1")._body(writing.requests("structured")[1])

    assert len({request.messages[0]["content"] for request in requests}) == len(requests) == 36
    assert body["temperature"] == 0 and "ignore_eos" not in body
    assert body["response_format"]["json_schema"]["schema"]["properties"]["action"]["enum"][0] == "turn_on"


def test_edits_are_held_against_llama_servers_default_and_its_fastest_setting():
    runs = [
        make_run("sweep", BEST_DRAFTS, {"tokens_per_s": speed}, draft_flags=flags)
        for flags, speed in (("--slow", 20), ("--fast", 30), ("--fair", 25))
    ]
    runs.append(make_run("sweep", BEST_DRAFTS, {}, "it broke", draft_flags="--broken"))
    flags = best_draft_flags(SETUP, "edits", runs)
    runs += [
        make_run("edits", server, {"tokens_per_s": speed, "drafted_share": 0.5}, **case)
        for server, speed, case in (
            ("homeserve", 36, {}),
            ("llama-server", 20, {}),
            (BEST_DRAFTS, 40, {"draft_flags": flags}),
        )
    ]

    assert row(runs, "edits: tok/s") == ["36.0 (1)", "20.0 (1)", "40.0 (1)", "1.800×", "1.6× as fast", "met"]
    assert row(runs, "same, against its best")[-3:] == ["0.900×", "1× as fast", "**missed**"]
    assert "best drafts for edits: `--fast`." in render(runs)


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
