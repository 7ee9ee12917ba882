"""The slots follow from one demand, played against each candidate."""

import pytest
from pytest import approx

from homeserve.config.settings import Settings
from homeserve.loadgen.script import bursts
from homeserve.loadgen.text import TokenEstimator
from homeserve.loadgen.workload import Workload, load_workload
from homeserve.scheduler.costs import StepShape
from homeserve.scheduler.plan import MemoryTraits
from homeserve.scheduler.policy import Policy
from homeserve.tuning.simulation import MeasuredCosts, SimulatedServer
from homeserve.values.engine import EngineParams
from homeserve.values.status import SlotWork, StepView
from tests.support.fake_runner import DENSE, STATEFUL
from tests.support.scripted_box import levels, says, workload

SLOW = {"prompt_token_s": 0.004, "reply_token_s": lambda streams: 0.025 + 0.005 * streams}


def goodputs(result):
    return {trial.slots: trial.goodput for trial in result.demand.trials}


def test_one_slot_looks_on_time_alone_and_loses_on_the_same_demand(bench):
    result = bench(engine=SLOW, workload=workload(reply_tokens=100)).run()
    assert result.level(1).goodput == 1
    assert goodputs(result)[1] < 0.7 < 0.95 < goodputs(result)[4]
    assert result.demand.rate_per_minute == approx(60 * 0.8 / (100 * 0.03 + 50 * 0.004), rel=0.15)
    assert (result.recommendation.slots, result.recommendation.goodput) == (4, goodputs(result)[4])
    assert says(result, f"{goodputs(result)[1]:.0%} with 1")


def test_a_busier_household_gets_more_slots_than_usual(bench):
    busy = workload(reply_tokens=100, arrivals="timed", rate_per_minute=70)
    result = bench(engine=SLOW, workload=busy).run()
    assert (result.demand.rate_per_minute, result.recommendation.slots) == (70, 8)
    assert [trial.near_best for trial in result.demand.trials] == [False, False, False, True]


def test_a_box_that_cannot_keep_the_pace_when_shared_gets_fewer(bench):
    engine = {"reply_token_s": lambda streams: 0.09 * streams}
    busy = workload(reply_tokens=16, arrivals="timed", rate_per_minute=36)
    result = bench(engine=engine, workload=busy, all_levels=True, minutes=3).run()
    assert goodputs(result)[2] > goodputs(result)[4] + 0.05
    assert result.recommendation.slots == 2


@pytest.mark.parametrize(
    ("profile", "slots"), [("household", 4), ("throughput", 8), ("solo", 1), ("cautious", 2)]
)
def test_each_objective_makes_its_own_choice_where_all_keep_up(bench, profile, slots):
    assert bench(profile=profile).run().recommendation.slots == slots


def test_a_box_too_slow_to_measure_keeps_the_starting_slots(bench):
    crawling = {"prompt_token_s": 0.08, "reply_token_s": lambda streams: 0.5 * streams}
    result = bench(engine=crawling, workload=workload(reply_tokens=100)).run()
    assert (levels(result), result.stopped_by.rule, result.demand) == ([1], "time", None)
    assert (result.recommendation.slots, result.recommendation.batching_pays) == (4, None)
    assert says(result, "cannot judge the slots: no requests were played together")


def test_an_unsteady_box_keeps_the_starting_slots(bench):
    def busy_at_times(settings):
        return {"reply_token_s": lambda _: 0.05 * (3 if settings.batching == "static" else 1)}

    result = bench(engine=busy_at_times, profile="throughput", minutes=2).run()
    assert (result.recommendation.slots, result.demand) == (4, None)
    assert says(result, "cannot judge the slots: the box's speed varied")


@pytest.mark.parametrize("quick", [True, False])
def test_fixed_arrivals_get_the_fewest_slots_that_serve_them(bench, quick):
    together = [{"class": "voice", "prompt_tokens": 20, "reply_tokens": 30, "at_s": 0}] * 3
    run = bench(workload=Workload(arrivals="scripted", requests=together), quick=quick)
    result = run.do(run.tuning.measure())
    assert goodputs(result) == approx({1: 1 / 3, 2: 2 / 3, 4: 1, 8: 1})
    assert (result.recommendation.slots, result.demand.simulated) == (4, quick)


def test_other_slots_are_explained_by_what_they_cost(bench):
    run = bench(engine=SLOW, workload=workload(reply_tokens=100), levels=(1, 2, 4))
    on_time = goodputs(run.run())
    assert (
        run.tuning.choose(1)
        .reasons[0]
        .startswith(f"From 4 to 1 slot: on time {on_time[4]:.0%} → {on_time[1]:.0%}")
    )
    assert (run.tuning.choose(6).meets_targets, run.tuning.choose(6).goodput) == (None, None)


def true_step_s(rows, depth):
    return 0.02 + rows * 0.004 * (1 + depth / 2000)


def steps(slowness=1.0):
    def step(phase, tokens, count, depth):
        work = SlotWork(
            slot=0,
            request_id="",
            request_class="chat",
            phase=phase,
            tokens=tokens,
            computed_tokens=depth + tokens,
        )
        duration_s = slowness * true_step_s(tokens * count, depth + tokens / 2)
        return StepView(number=0, duration_s=duration_s, work=[work] * count)

    decodes = [step("decode", 1, count, depth) for count in (1, 2, 4) for depth in range(40, 400, 10)]
    return decodes + [step("prefill", size, 1, depth) for size in (30, 64) for depth in range(0, 640, 64)]


def test_step_costs_are_learned_from_the_plays_and_reach_beyond_them():
    costs = MeasuredCosts([steps(0.9), [], steps(1.1)], MemoryTraits())
    assert costs.speed_variation == approx(1.1 / 0.9 - 1)
    for rows, outputs, depth in [(1, 1, 100), (4, 4, 300), (8, 8, 200), (64, 0, 300), (64, 0, 1500)]:
        shape = StepShape(rows, outputs, depth, depth * max(outputs, 1))
        assert costs.predict(shape) == approx(true_step_s(rows, depth), rel=0.2)


@pytest.mark.parametrize("traits", [DENSE, STATEFUL])
def test_a_simulated_request_alone_takes_what_its_steps_cost(traits):
    params = EngineParams(4, 4096, 4096, 8, 64, host_cache_bytes=2**20)
    costs = MeasuredCosts([steps()], MemoryTraits())
    server = SimulatedServer(params, Policy.of(Settings()), traits, costs, 30)
    burst = next(bursts(load_workload("household"), 1e-5, TokenEstimator(), 4096))
    for shape, sample in zip(burst, server.play(burst), strict=True):
        assert sample.output_tokens == shape.reply_tokens
        if shape.kind.name == "speaker":  # its 300 tokens of system prompt are cached
            assert sample.ttft_s < 2 * true_step_s(shape.new_tokens + 8, 300)
        if shape.kind.name == "letter":
            tokens = shape.new_tokens
            assert sample.ttft_s == approx(tokens / 64 * true_step_s(64, tokens / 2), rel=0.2)
