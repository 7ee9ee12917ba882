"""How large the expert cache is made, on made-up machines."""

import functools
from dataclasses import replace

import pytest

from homeserve.config.settings import Settings
from homeserve.config.units import GIB, MIB
from homeserve.kinds.survey import plan_models
from homeserve.llama import dry_run
from homeserve.sizing.as_json import estimate_json
from homeserve.sizing.estimate import Estimate
from homeserve.sizing.search import grid
from homeserve.sizing.shape import read_shape
from homeserve.sizing.survey import survey
from homeserve.sizing.views import budget_lines
from homeserve.values.engine import Device
from tests.support.boxes import box, card

MOE = "qwen3-30b-a3b"
IN_RAM = {"gpu.experts_in_ram": "all", "limits.slots": 1}


@pytest.fixture(scope="module")
def sized(header_only):
    def size(*cards, name=MOE, changes=None, **machine):
        settings = Settings().changed(IN_RAM | (changes or {}))
        shape = read_shape(name, header_only(name).header)
        return Estimate(survey(settings, shape, box(*cards, ram_gib=64, **machine)), settings)

    return size


def test_auto_takes_only_what_nothing_else_wants(sized):
    auto, off = sized(card(12)), sized(card(12), changes={"gpu.expert_cache_bytes": 0})
    assert replace(auto.params, expert_cache_bytes=0) == off.params
    assert 256 * MIB <= auto.plan.budgets[0].left_bytes < 520 * MIB
    assert auto.plan.total_bytes - off.plan.total_bytes == pytest.approx(
        auto.plan.expert_cache_bytes, abs=MIB
    )
    assert auto.plan.cache_bytes == off.plan.cache_bytes
    assert grid(auto.planner, auto.settings) == grid(off.planner, off.settings)


def test_it_is_shown(sized):
    result = sized(card(12))
    printed = estimate_json(result)
    assert printed["expert_cache_bytes"] == printed["devices"][0]["expert_cache_bytes"] > 6 * GIB
    assert any("hot experts" in line.plain for line in budget_lines(result.plan.budgets[0], 80))


def test_auto_stops_at_all_the_experts_and_at_what_vulkan_can_allocate(sized):
    ample = sized(card(80))
    assert ample.plan.expert_cache_bytes == pytest.approx(
        sum(ample.planner.shape.weights.expert_bytes), rel=1e-3
    )
    assert 11 * GIB < sized(card(80), backends=("vulkan",)).plan.expert_cache_bytes < 12 * GIB


def test_each_of_two_cards_keeps_its_headroom(sized):
    result = sized(card(12), card(8, pci_address="0000:02:00.0"), changes={"gpu.split": [1, 1]})
    first, second, _ = result.plan.budgets
    assert first.expert_cache_bytes == second.expert_cache_bytes > 0
    assert first.left_bytes > second.left_bytes >= 256 * MIB


def test_auto_makes_none_where_it_would_not_pay(sized):
    assert sized(card(5)).fits and not sized(card(5)).params.expert_cache_bytes
    assert not sized(card(None)).params.expert_cache_bytes
    result = sized(card(12))
    for kind in ({"unified": True}, {"lender": "127.0.0.1:50052"}):
        planner = replace(result.planner, cards=(Device("GPU0", "a card", 12 * GIB, 12 * GIB, **kind),))
        assert not planner.plan(result.settings).params.expert_cache_bytes


@pytest.mark.parametrize(
    ("cards", "name", "changes", "why"),
    [
        ((), MOE, {}, "for layers on a card"),
        ((card(12),), "llama-3.1-8b", {}, "for layers on a card"),
        ((card(48),), MOE, {"gpu.experts_in_ram": 0}, "for layers on a card"),
        ((card(12),), MOE, {"gpu.expert_cache_bytes": "1MiB"}, "needs at least 43"),
    ],
)
def test_a_size_that_llama_cpp_would_refuse_is_left_out_and_explained(sized, cards, name, changes, why):
    result = sized(*cards, name=name, changes={"gpu.expert_cache_bytes": "1GiB"} | changes)
    assert not result.params.expert_cache_bytes
    assert any("has no effect" in note and why in note for note in result.notes)


def test_a_set_size_must_fit(sized):
    result = sized(card(8), changes={"gpu.expert_cache_bytes": "7GiB"})
    assert {"gpu.expert_cache_bytes": None} in [advice.changes for advice in result.advice]


def test_a_small_card_is_advised_to_keep_every_expert_in_ram_and_cache_them(sized):
    advice = sized(card(12), changes={"gpu.experts_in_ram": 0}).advice
    assert {"gpu.experts_in_ram": "all"} in [each.changes for each in advice]


def test_it_gives_way_to_another_model_and_is_kept_through_a_reload(header_only, monkeypatch):
    monkeypatch.setattr(dry_run, "call", functools.cache(dry_run.call))
    alone = Settings().changed(IN_RAM | {"model": str(header_only(MOE).path)})
    second = {"model": str(header_only("llama-3.1-8b").path), "limits": {"slots": 1}}

    def combined(settings, card_mib=20 * 1024):
        return plan_models(settings, box(ram_gib=64), vram_bytes=[card_mib * MIB])

    running = combined(alone).default
    both = combined(alone.changed({"models": {"second": second}})).keeping({None: running})
    assert both.fits_together
    assert 0 < both.default.plan.expert_cache_bytes < running.plan.expert_cache_bytes
    for card_mib in (20 * 1024 - 250, 21 * 1024):
        assert combined(alone, card_mib).keeping({None: running}).default.plan == running.plan
