"""How much context and pool a box gets, and the worst case that proves them."""

import pytest
from pytest import approx

from homeserve.config.units import GIB, MIB
from homeserve.config.write import draft_config
from homeserve.sizing.search import plan_for
from tests.support.projectors import write_random_projector
from tests.support.scripted_box import CONTEXT, levels, says
from tests.support.shaped import write_shape

FAST = {"prompt_token_s": 0.00001, "reply_token_s": lambda _: 0.02}


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """112 KiB of cache a token, and trained on more than 32k."""
    return write_shape("qwen3-0.6b", tmp_path_factory.mktemp("long") / "long.gguf")


@pytest.fixture
def household(bench, long_model):
    def make(free_gib, engine=FAST, **options):
        options = {"context_tokens": None, "levels": (1, 4), **options}
        run = bench(long_model, free_bytes=free_gib * GIB, engine=engine, **options)
        run.do(run.tuning.probe())
        return run

    return make


def test_an_ample_box_gives_every_slot_32k(household):
    chosen = household(30, {"prompt_token_s": 0.000001}).tuning.choose(4)
    assert (chosen.context, chosen.pool, chosen.config_changes()["limits.pool"]) == (32768, 131072, None)


def test_a_smaller_box_shares_a_pool_and_proves_it_full(household, tmp_path):
    run = household(8)
    chosen, fit = run.prove(4), run.tuning.result.fit(4)
    assert fit.largest_context < 16384 < chosen.context == 32768 < chosen.pool < 65536
    assert fit.budget_bytes == run.box.estimate(fit.limits).plan.main.needed_bytes > fit.needed_bytes
    assert says(run.tuning.result, f"share a pool of {chosen.pool:,} tokens")
    samples = run.tuning.result.worst_cases[0].measurement.samples
    held = [sample.prompt_tokens + sample.output_tokens for sample in samples]
    assert (len(held), sum(held), max(held)) == (4, approx(chosen.pool, rel=0.01), approx(32768, rel=0.01))
    saved = draft_config(tmp_path / "config.yaml", chosen.config_changes()).settings
    assert saved.limits.pool == saved.proof.geometry.pool_tokens == chosen.pool


def test_a_tight_box_gives_one_conversation_all_that_fits_and_says_what_it_lacks(household):
    run = household(2.8)
    chosen = run.tuning.choose(4)
    assert 8192 <= chosen.context <= chosen.pool < chosen.context + 1024 < 14000
    assert any("the most that fits" in reason for reason in chosen.reasons)
    assert any("coding agents (12,000)" in reason for reason in chosen.reasons)


def test_more_context_and_pool_never_cost_the_pictures(bench, tmp_path):
    model = write_shape("qwen3-0.6b", tmp_path / "seer.gguf")
    write_random_projector(tmp_path / "mmproj-seer.gguf", "idefics3", model_width=1024)
    run = bench(model, free_bytes=4.5 * GIB, context_tokens=None, levels=(1, 4))
    limits = run.tuning.result.fit(4).limits
    assert 8192 < limits.context < 32768
    assert run.box.estimate(limits).params.vision


def test_a_slow_reader_gets_what_it_can_prove_in_the_announced_time(household):
    run = household(30, {"prompt_token_s": 0.008})
    chosen = run.prove(1)
    assert 8192 < chosen.context == chosen.pool < 32768
    assert (chosen.proven, says(run.tuning.result, "too slow to read more")) == (True, True)
    announced = next(event for event in run.progress if event.text.startswith("Worst case"))
    assert announced.done_requests == 0 < run.progress[-1].elapsed_s < announced.left_s < 700
    assert "at most" in announced.text


def test_the_owners_context_and_pool_beat_the_clock(household):
    slow = {"prompt_token_s": 0.05}
    assert household(30, slow).tuning.choose(4).context == 8192
    assert household(30, slow, context_tokens=30000).tuning.choose(4).context == 30000
    bounded = household(30, slow, pool_tokens=20000).tuning.choose(4)
    assert (bounded.context, bounded.pool) == (20000, 20000)


def test_slots_that_cost_too_much_context_are_not_played(bench, tmp_path):
    hybrid = write_shape("qwen3.5-9b", tmp_path / "hybrid.gguf")
    box = bench(hybrid).box
    lean = box.settings.changed(
        {"memory.spare_sequences": 0, "memory.host_cache_bytes": 0, "speculation": "off"}
    )
    needed_bytes = plan_for(box.planner, lean, 2, 8192, 8192).host.needed_bytes
    result = bench(hybrid, free_bytes=needed_bytes + 20 * MIB, context_tokens=None).run()
    assert (levels(result), result.stopped_by.rule) == ([1, 2], "memory_margin")
    assert (result.recommendation.slots, result.recommendation.context) == (2, 8192)


def test_limits_that_load_but_die_when_full_lose_pool_before_context(bench):
    run = bench(engine={"dies_above_tokens": 4500})
    chosen = run.prove(4)
    tried = [(case.limits.pool, case.outcome) for case in run.tuning.result.worst_cases]
    assert tried == [(8192, "failed"), (6144, "failed"), (4608, "passed")]
    assert (chosen.context, chosen.proof.geometry.pool_tokens) == (CONTEXT, 4608)
    assert says(run.tuning.result, "failed with a pool of 6,144")


def test_a_worst_case_that_eats_the_headroom_fails_too(bench):
    engine = {"free_ram_bytes": lambda held: GIB - held * 200_000}
    assert bench(engine=engine).prove(2).proof.geometry.pool_tokens == 3072
    as_it_is = bench(engine=engine).prove(2, step_down=False)
    assert (as_it_is.proven, as_it_is.pool) == (False, 4096)


def test_a_pool_beyond_the_slots_is_filled_by_spare_sequences(bench):
    run = bench()
    larger = run.tuning.choose(2).limits.with_pool(3 * CONTEXT)
    assert run.do(run.tuning.prove(larger)).proven
    assert run.tuning.result.worst_cases[0].measurement.requests == 3


def test_a_worst_case_that_drags_on_is_given_up(bench):
    run = bench(engine=lambda settings: {"prompt_token_s": 1 if settings.limits.slots > 1 else 0.001})
    assert not run.prove(2).proven
    assert (run.tuning.result.elapsed_s < 700, says(run.tuning.result, "not yet full after 5 min")) == (
        True,
        True,
    )


def test_fewer_slots_than_asked_for_is_noticed_and_proves_nothing(bench):
    run = bench(engine={"slots": 1}, levels=(1, 4))
    assert "the most replies ever written at the same time was 1" in run.run().notes[0]
    assert not run.prove(4).proven
    assert says(run.tuning.result, "Only 1 of 4 slots")
