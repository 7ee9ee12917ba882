"""The rule that chooses the slots from the measured levels, and the sentence that states it."""

import pytest
from pytest import approx

from homeserve.loadgen.workload import Workload
from tests.support.scripted_box import levels, loads_up_to, says, workload


def goodputs(result):
    return {trial.slots: trial.goodput for trial in result.demand.trials}


def sharing_of(tokens_per_s):
    return {"prompt_token_s": 1e-6, "reply_token_s": lambda streams: streams / tokens_per_s}


@pytest.mark.parametrize(
    ("tokens_per_s", "slots", "reason"),
    [
        (28, 4, "7.0 tokens/s, which meets your target of 5. The household objective takes no more than 4."),
        (16, 2, "8.0 tokens/s, which meets your target of 5. With 4 it fell to 4.0."),
        (8, 2, "4.0 tokens/s, below your target of 5. With 1, though, a second person would wait"),
    ],
)
def test_the_most_slots_that_keep_the_pace_are_chosen_and_two_at_least(bench, tokens_per_s, slots, reason):
    result = bench(engine=sharing_of(tokens_per_s), minutes=3).run()
    chosen = result.recommendation
    assert (chosen.slots, chosen.goodput, result.cannot_judge) == (slots, result.level(slots).goodput, None)
    assert chosen.reasons[0].startswith(f"With {slots} slots a reply came at {reason}")
    assert goodputs(result) == {level.concurrency: level.goodput for level in result.levels}
    assert says(result, "Fewer slots were more often on time") == (tokens_per_s == 8)


def test_the_pace_to_keep_is_the_households_own(bench):
    run = bench(engine=sharing_of(28), minutes=3)
    targets = run.tuning.result.targets
    targets["chat"] = targets["chat"].model_copy(update={"pace_tokens_per_s": 10})
    result = run.run()
    assert (result.recommendation.slots, says(result, "meets your target of 10")) == (2, True)


@pytest.mark.parametrize("most", [1, 2])
def test_memory_bounds_the_slots(bench, most):
    result = bench(fails=loads_up_to(most)).run()
    assert (result.recommendation.slots, says(result, "No higher level was played safely")) == (most, True)


def test_a_household_shares_even_if_its_usual_number_is_not_played(bench):
    assert bench(levels=(1, 8)).run().recommendation.slots == 8


@pytest.mark.parametrize(
    ("profile", "slots"), [("household", 4), ("throughput", 8), ("solo", 1), ("cautious", 2)]
)
def test_each_objective_makes_its_own_choice_where_all_keep_up(bench, profile, slots):
    assert bench(profile=profile).run().recommendation.slots == slots


def test_a_box_too_slow_to_measure_keeps_the_starting_slots(bench):
    crawling = {"prompt_token_s": 0.08, "reply_token_s": lambda streams: 0.5 * streams}
    result = bench(engine=crawling, workload=workload(reply_tokens=100)).run()
    assert (levels(result), result.stopped_by.rule) == ([1], "time")
    assert (result.recommendation.slots, result.recommendation.batching_pays) == (4, None)
    assert says(result, "cannot judge the slots: it ended before it had played 4 slots")


def test_an_unsteady_box_keeps_the_starting_slots(bench):
    def busy_at_times(settings):
        return {"reply_token_s": lambda _: 0.05 * (3 if settings.batching == "static" else 1)}

    result = bench(engine=busy_at_times, profile="throughput", minutes=2).run()
    assert (result.recommendation.slots, result.cannot_judge is None) == (4, False)
    assert says(result, "cannot judge the slots: the box's speed varied")


@pytest.mark.parametrize("quick", [True, False])
def test_fixed_arrivals_get_the_fewest_slots_that_serve_them(bench, quick):
    together = [{"class": "voice", "prompt_tokens": 20, "reply_tokens": 30, "at_s": 0}] * 3
    run = bench(workload=Workload(arrivals="scripted", requests=together), quick=quick)
    result = run.do(run.tuning.measure())
    assert goodputs(result) == approx({1: 1 / 3, 2: 2 / 3, 4: 1, 8: 1})
    assert (result.recommendation.slots, result.demand.simulated) == (4, False)


def test_other_slots_are_explained_by_what_they_cost(bench):
    run = bench(engine=sharing_of(28), levels=(1, 2, 4))
    run.run()
    [reason, *_] = run.tuning.choose(1).reasons
    assert reason.startswith("From 4 to 1 slot: people queue once 2 ask at once; one reply 7.0 → 28")
    assert (run.tuning.choose(6).meets_targets, run.tuning.choose(6).goodput) == (None, None)
