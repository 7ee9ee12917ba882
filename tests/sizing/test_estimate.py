"""Engine parameters, budgets and verdicts, on made-up machines."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from homeserve.config.settings import Settings
from homeserve.config.units import GIB, MIB
from homeserve.hardware import Machine
from homeserve.sizing.estimate import Estimate
from homeserve.sizing.search import grid, largest_context, plan_for
from homeserve.sizing.shape import read_shape, typed_shape
from homeserve.sizing.survey import survey
from homeserve.values.engine import Allocation, Held, Placement
from homeserve.values.errors import ConfigError
from tests.support.boxes import box, card


@pytest.fixture(scope="module")
def sized(header_only):
    """By arithmetic alone: given a shape and no file, `survey` starts no child."""

    def size(name, machine, released=None, vram_bytes=(), **settings):
        settings = Settings.model_validate(settings)
        shape = read_shape(name, header_only(name).header)
        return Estimate(survey(settings, shape, machine, released=released, vram_bytes=vram_bytes), settings)

    return size


def test_defaults(sized):
    params = sized("llama-3.1-8b", box()).params
    assert (params.slots, params.context_tokens, params.pool_tokens) == (4, 8192, 32768)
    assert (params.sequences, params.threads, params.placement) == (8, 4, Placement())
    assert params.host_cache_bytes >= 4 * GIB  # every slot can be paused
    assert sized("llama-2-7b", box()).params.context_tokens == 4096


def test_context_beyond_the_trained_length_is_noted_and_kept(sized):
    result = sized("llama-2-7b", box(), limits={"slots": 1, "context": 6144})
    assert (result.verdict, result.params.context_tokens) == ("fits", 6144)
    assert "trained on 4,096" in result.notes[0]


def test_context_is_lowered_to_the_pool(sized):
    result = sized("llama-3.1-8b", box(), limits={"context": 8192, "pool": 300})
    assert (result.params.context_tokens, result.params.step_tokens) == (300, 300)
    assert "lowered to 300" in result.notes[0]


def test_a_step_has_room_for_every_sequence(sized):
    params = sized("llama-3.2-1b", box(), limits={"slots": 12, "step_tokens": 8}).params
    assert params.step_tokens == 2 * params.sequences == 32
    with pytest.raises(ConfigError, match=r"limits\.pool"):
        sized("llama-3.2-1b", box(), limits={"slots": 20, "pool": 16})


def test_a_cache_type_the_model_cannot_have():
    with pytest.raises(ConfigError, match=r"multiples of 32.* 80"):
        survey(Settings.model_validate({"memory": {"kv_type": "q8_0"}}), typed_shape(4, 2, 80), box())


def test_costly_spares_give_way_before_anything_is_refused(sized):
    results = [sized("gemma-3-12b", box(card(gib))) for gib in (24, 17.8, 16.4)]
    assert all(result.fits for result in results)
    assert [result.params.sequences for result in results] == [8, 6, 4]


@pytest.mark.parametrize("spares", [0, 6])
def test_pinned_spares(sized, spares):
    result = sized("gemma-3-12b", box(card(16.4)), memory={"spare_sequences": spares})
    assert (result.params.sequences, result.fits) == (4 + spares, spares == 0)


def test_the_host_cache_shrinks_unless_it_is_pinned(sized):
    nas = box(card(16), ram_gib=4)
    assert 0 < sized("llama-3.1-8b", nas).params.host_cache_bytes < GIB
    pinned = sized("llama-3.1-8b", nas, memory={"host_cache_bytes": 4 * GIB})
    assert (pinned.fits, pinned.plan.main.device) == (False, "CPU")
    assert [advice.title for advice in pinned.advice] == ["A smaller host cache"]


def test_embeddings_stay_in_ram_and_a_tied_head_is_copied(sized, header_only):
    for name, copies in (("llama-3.1-8b", 0), ("gemma-3-12b", 1)):
        header = header_only(name).header
        embeddings = next(each.size_bytes for each in header.tensors if each.name == "token_embd.weight")
        gpu, ram = sized(name, box(card(24))).plan.budgets
        assert (ram.weights_bytes, ram.cache_bytes) == (embeddings, 0)
        assert gpu.weights_bytes == header.weights_bytes - embeddings + copies * embeddings


def test_a_layers_cache_goes_with_it(sized):
    gpu, ram = sized("llama-3.1-8b", box(card(24)), gpu={"layers": 9}).plan.budgets
    assert (gpu.cache_bytes, ram.cache_bytes) == (1 * GIB, 3 * GIB)  # eight layers and the output head


def test_experts_in_ram_leave_the_cache_on_the_card(sized):
    gpu, ram = sized("qwen3-30b-a3b", box(card(8), ram_gib=64), gpu={"experts_in_ram": "all"}).plan.budgets
    assert gpu.weights_bytes < 1.5 * GIB < 28 * GIB < ram.weights_bytes
    assert (gpu.cache_bytes, gpu.short_bytes) == (3 * GIB, 0)


@pytest.mark.parametrize(("split", "layers"), [([], [23, 9]), ([1, 3], [9, 23])])
def test_cards_share_the_layers(sized, split, layers):
    machine = box(card(16), card(8, pci_address="0000:02:00.0"))
    budgets = sized("llama-3.1-8b", machine, gpu={"split": split}).plan.budgets
    assert [budget.cache_bytes // (128 * MIB) for budget in budgets] == [*layers, 0]


def test_an_integrated_gpu_draws_on_ram_beyond_what_is_set_aside(sized):
    apu = card(2, name="AMD Radeon 780M", vendor="amd", unified=True)
    result = sized("llama-3.1-8b", box(apu, ram_gib=10, backends=("vulkan",)))
    gpu, ram = result.plan.budgets
    assert (ram.shared_bytes, gpu.cache_bytes, result.fits) == (gpu.total_bytes - 2 * GIB, 4 * GIB, False)
    assert result.params.placement.gpu


@pytest.mark.parametrize("device", ["auto", "0000:01:00.0"])
def test_an_expected_gpu_that_is_absent_refuses_nothing(sized, device):
    result = sized("gemma-3-12b", box(ram_gib=4, backends=("cuda",)), device=device)
    assert (result.fits, result.verdict, result.params.placement.gpu) == (True, "unknown", True)
    assert result.params.sequences == 4  # no costly spares on a card of unknown size
    assert "device: cpu" in result.notes[0]


def test_missing_readings_stay_missing(sized):
    result = sized("llama-3.1-8b", Machine())
    assert (result.verdict, result.plan.host.free_bytes) == ("unknown", None)
    assert "no reading" in result.summary
    assert all(row.largest_context_tokens is None for row in grid(result.planner, result.settings))


def test_a_known_capacity_is_enough_to_refuse(sized):
    assert sized("llama-3.1-8b", box(card(8, free_bytes=None))).verdict == "does_not_fit"


def test_a_planned_card_replaces_the_boxes_own(sized):
    assert sized("llama-3.1-8b", box(card(4)), vram_bytes=[16 * GIB]).verdict == "fits"
    assert sized("llama-3.1-8b", box(), vram_bytes=[8 * GIB], device="cpu").verdict == "does_not_fit"


def test_a_running_daemons_memory_does_not_count_against_its_successor(sized):
    busy = box(card(16, free_gib=3))
    assert not sized("llama-3.1-8b", busy).fits
    assert sized("llama-3.1-8b", busy, released=Held(0, (Allocation("CUDA0", 8 * GIB, 4 * GIB, 0),))).fits
    serving = box(ram_gib=16, free_gib=3)
    assert not sized("llama-3.1-8b", serving).fits
    assert sized("llama-3.1-8b", serving, released=Held(12 * GIB)).fits


def test_refusal_is_final_only_when_waiting_cannot_help(sized):
    too_small = sized("llama-3.1-8b", box(card(12))).refusal()
    assert too_small.exit_code == 78
    assert "limits.context: " in str(too_small)
    occupied = sized("llama-3.1-8b", box(card(24, free_gib=12))).refusal()
    assert occupied.exit_code == 1
    assert "other programs" in str(occupied)


def test_each_kind_of_advice_is_the_nearest_that_fits(sized):
    result = sized("qwen3-30b-a3b", box(card(33)))
    nearer = {
        "limits.context": 256,
        "limits.slots": 1,
        "limits.pool": 256,
        "gpu.experts_in_ram": -1,
        "gpu.layers": 1,
    }
    offered = {key: value for advice in result.advice for key, value in advice.changes.items()}
    assert offered.keys() == {*nearer, "memory.kv_type"}
    for key, step in nearer.items():
        assert result.planner.plan(result.settings.changed({key: offered[key]})).fits
        assert not result.planner.plan(result.settings.changed({key: offered[key] + step})).fits


def test_changes_are_combined_when_none_is_enough_alone(sized):
    advice = sized("qwen3-30b-a3b", box(card(12), ram_gib=23)).advice
    assert min(len(each.changes) for each in advice) > 1
    assert {"limits.pool", "gpu.experts_in_ram"} in [each.changes.keys() for each in advice]


def test_quantizing_is_priced_for_the_device(sized):
    def price(machine):
        return next(each.price for each in sized("llama-3.1-8b", machine).advice if "q8_0" in each.title)

    assert "every reply slows" in price(box(card(12)))
    assert "half as fast" in price(box(ram_gib=12))


def test_a_model_too_large_for_any_limits(sized):
    result = sized("qwen3-30b-a3b", box(ram_gib=8))
    assert result.advice == ()
    assert "smaller model" in str(result.refusal())


@hypothesis_settings(max_examples=40)
@given(
    name=st.sampled_from(["llama-3.1-8b", "gemma-4-12b", "qwen3.5-9b", "gpt-oss-20b"]),
    vram_gib=st.sampled_from([0, 6, 12, 16, 24]),
    ram_gib=st.integers(4, 32),
    slots=st.integers(1, 16),
    context=st.integers(512, 131_072),
    pool=st.none() | st.integers(512, 500_000),
    spares=st.none() | st.integers(0, 8),
)
def test_advice_and_largest_context_always_fit(sized, name, vram_gib, ram_gib, slots, context, pool, spares):
    machine = box(*[card(vram_gib)] * bool(vram_gib), ram_gib=ram_gib)
    limits = {"slots": slots, "context": context, "pool": pool}
    result = sized(name, machine, limits=limits, memory={"spare_sequences": spares})
    planner, settings = result.planner, result.settings
    for advice in result.advice:
        assert replace(result, settings=settings.changed(advice.changes)).fits
    largest = largest_context(planner, settings, slots) or 0
    assert not largest or plan_for(planner, settings, slots, largest).fits
    if largest < planner.shape.trained_tokens:
        assert not plan_for(planner, settings, slots, largest + 256).fits


@pytest.mark.parametrize(("name", "trained"), [("llama-2-7b", 4096), ("qwen3.5-9b", 262_144)])
def test_the_grid_ends_at_the_trained_length(sized, name, trained):
    result = sized(name, box())
    rows = grid(result.planner, result.settings)
    assert [row.slots for row in rows] == [1, 2, 4, 8]
    assert max(plan.params.context_tokens for plan in rows[0].plans) == trained
