"""The limits that the wizard proposes keep what makes a model quick on a small card."""

from homeserve.config.settings import Settings
from homeserve.models.locate import inspect_model
from homeserve.sizing.combined import CombinedPlan, SizedModel
from homeserve.sizing.shape import read_shape
from homeserve.sizing.survey import survey
from homeserve.tuning.capacity import BoxCapacity, ContextGoal
from tests.support.boxes import box, card
from tests.support.shaped import SHAPES, with_head, write_shape

WANTED = ContextGoal(context_tokens=32_768, least_context_tokens=8192)


def proposed(shape, path, card_gib, **settings):
    """By arithmetic alone: given a shape and no file, `survey` starts no child."""
    info, own = inspect_model(str(write_shape(shape, path))), Settings(**settings)
    machine = box(card(card_gib), ram_gib=64)
    planner = survey(own, read_shape(info.name, info.header), machine)
    model = SizedModel(None, info, own, planner.plan(own), (*planner.cards, planner.host), planner)
    capacity = BoxCapacity(own, machine, CombinedPlan((model,)))
    estimate = capacity.estimate(capacity.fit(4, 512, WANTED).limits)
    assert estimate.fits
    return estimate.params


def test_the_head_comes_before_spares_and_a_longer_context(tmp_path):
    params = proposed(with_head(SHAPES["qwen3.5-9b"]), tmp_path / "m.gguf", 11)
    assert params.mtp_head and params.sequences < 8
    assert 8192 <= params.context_tokens < 32_768


def test_the_expert_cache_comes_before_a_larger_pool(tmp_path):
    params = proposed("qwen3-30b-a3b", tmp_path / "m.gguf", 16, gpu={"experts_in_ram": "all"})
    assert params.expert_cache_bytes
    assert params.context_tokens == 32_768 <= params.pool_tokens < 40_000
