"""One budget for every model."""

import functools

import pytest

from homeserve.config.settings import Settings
from homeserve.config.units import GIB
from homeserve.kinds.survey import plan_models
from homeserve.llama import dry_run
from homeserve.values.errors import ConfigError
from tests.support.boxes import box
from tests.support.shaped import write_shape


@pytest.fixture(scope="module")
def combined(tmp_path_factory, embedder_model):
    """An 8B model, a second one and an embedder, on a planned card. Each dry run is made once."""
    big = write_shape("llama-3.1-8b", tmp_path_factory.mktemp("house") / "big.gguf")
    coder = {"model": str(big), "limits": {"slots": 1, "context": 4096}}
    settings = Settings.model_validate(
        {"model": str(big), "limits": {"slots": 2}, "models": {"search": str(embedder_model), "coder": coder}}
    )

    def on_card(gib, changes=None):
        return plan_models(settings.changed(changes or {}), box(), vram_bytes=[int(gib * GIB)])

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(dry_run, "call", functools.cache(dry_run.call))
        yield on_card


def stays(combined):
    return [combined.stay(model) for model in combined.models]


def test_with_room_for_all_the_budget_is_their_sum(combined):
    ample = combined(24)
    assert (stays(ample), ample.fits_together, ample.fullest) == (["resident"] * 3, True, ample.models)
    card, ram = ample.budgets
    assert card.total_bytes == sum(model.plan.budgets[0].total_bytes for model in ample.models)
    assert ram.host_cache_bytes == sum(model.plan.params.host_cache_bytes for model in ample.models) > 0
    assert (card.short_bytes, ram.short_bytes) == (0, 0)
    assert [model.place for model in ample.models] == ["Planned card"] * 3


def test_chat_models_that_do_not_fit_together_swap_beside_the_embedder(combined):
    tight = combined(14)
    default, search, _ = tight.models
    assert (stays(tight), tight.fullest) == (["resident", "resident", "swapped"], (default, search))
    assert tight.budgets[0].total_bytes == sum(m.plan.budgets[0].total_bytes for m in (default, search))
    assert (
        tight.estimate(default).plan.main.free_bytes
        == tight.budgets[0].free_bytes - search.plan.budgets[0].total_bytes
    )


def test_an_embedder_gives_up_the_card_before_any_chat_model_does(combined):
    default, _, coder = (model.plan.budgets[0] for model in combined(24).models)
    for needed_bytes, together in (
        (default.needed_bytes, False),
        (default.needed_bytes + coder.total_bytes, True),
    ):
        full = combined((needed_bytes / GIB + 0.1) / 0.97)
        assert (full.fits, full.fits_together, full.models[1].place) == (True, together, "CPU")
        assert "search runs on the CPU" in full.sharing_notes[0]
        assert not any(budget.short_bytes for budget in full.budgets)


def test_a_further_model_that_cannot_fit_is_named_with_the_ways_out(combined):
    too_large = combined(14, {"models.coder.limits": {"slots": 4, "context": 32768}})
    assert (too_large.fits, stays(too_large)[::2]) == (False, ["resident", "too_large"])
    assert all(
        words in str(too_large.refusal()) for words in ("`models.coder`", "makes it fit", "always hold")
    )


def test_a_running_model_keeps_its_extras_only_while_nobody_loses_by_it(combined):
    running = combined(24, {"memory.host_cache_bytes": "20GiB"}).default
    assert combined(24).keeping({None: running}).default.plan is running.plan
    greedy = combined(24, {"memory.host_cache_bytes": "31GiB"}).default
    assert combined(24).keeping({None: greedy}).default.plan is not greedy.plan


def test_a_further_model_may_not_take_the_default_models_name(combined):
    with pytest.raises(ConfigError, match="names both the default model and `coder`"):
        combined(24, {"models.coder.aliases": ["big"]})
