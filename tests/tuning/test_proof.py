"""A proof is voided by whatever could need more memory, and by nothing else."""

import re
from dataclasses import fields, replace

import pytest

from homeserve.config.load import load_settings
from homeserve.config.settings import Proof
from homeserve.config.write import draft_config
from homeserve.doctor.model import check_proof
from homeserve.kinds.survey import plan_models
from homeserve.tuning.proof import current_proof, differences
from homeserve.values.engine import EngineParams, Placement, Vision
from tests.release.fields import released
from tests.support.boxes import box
from tests.support.projectors import TINY, write_random_projector

PROVEN = {"limits.slots": 4, "limits.context": 1024, "limits.pool": 2048, "threads": 2, "device": "cpu"}
VISION = Vision("mmproj", picture_tokens=256, row_bytes=512, store_rows=2048)


@pytest.fixture
def today(tiny_dense):
    def describe(changes=None, free_gib=32):
        settings = load_settings(None, {"model": str(tiny_dense), **PROVEN, **(changes or {})}).settings
        machine = box(free_gib=free_gib)
        return current_proof(settings, plan_models(settings, machine, quick=True), machine)

    return describe


@pytest.mark.parametrize(
    ("key", "more", "less"),
    [
        ("limits.slots", 5, 2),
        ("limits.context", 2048, 512),
        ("limits.pool", 4096, 1024),
        ("limits.step_tokens", 1024, 64),
        ("threads", 3, 1),
        ("memory.kv_type", "f32", "q8_0"),
        ("memory.headroom_bytes", "1GiB", 0),
        ("memory.host_cache_bytes", "1GiB", "16MiB"),
    ],
)
def test_more_voids_it_and_less_does_not(today, key, more, less):
    assert f"`{key}` was" in differences(today(), today({key: more}))[0]
    assert differences(today(), today({key: less})) == []


@pytest.mark.parametrize(
    "lean", [{"speculation": "off"}, {"memory.spare_sequences": 0}, {"memory.host_cache_bytes": 0}]
)
def test_giving_back_to_the_planner_what_was_held_down_voids_it(today, lean):
    assert (len(differences(today(lean), today())), differences(today(), today(lean))) == (1, [])


def test_the_free_ram_of_the_moment_and_other_settings_void_nothing(today):
    tight, ample = today(free_gib=1.2), today({"listen.port": 1, "sampling.temperature": 0})
    assert tight.geometry.host_cache_bytes < ample.geometry.host_cache_bytes
    assert differences(tight, ample) == []


def test_a_draft_model_is_known_by_its_file_and_may_be_dropped(today, tiny_dense, tiny_window):
    drafting, other = (
        today({"speculation": {"draft_model": str(path)}}) for path in (tiny_dense, tiny_window)
    )
    assert re.match(
        r"the draft model was tiny-dense \(.* bytes\) and is now tiny-window", *differences(drafting, other)
    )
    assert (len(differences(today(), drafting)), differences(drafting, today())) == (1, [])


def test_a_projector_is_known_by_its_file_and_may_be_dropped(today, tmp_path):
    path = write_random_projector(tmp_path / "mmproj.gguf", "idefics3")
    blind, seeing = today(), today({"projector": str(path)})
    assert re.fullmatch(r"the projector was none and is now mmproj \(.* bytes\)", *differences(blind, seeing))
    assert differences(seeing, blind) == []
    draft_config(tmp_path / "config.yaml", {"proof": seeing}).save()
    assert load_settings(tmp_path / "config.yaml").settings.proof == seeing
    write_random_projector(path, "idefics3", facts=TINY | {"block_count": 2})
    assert "the projector was mmproj" in differences(seeing, today({"projector": str(path)}))[0]


@pytest.mark.parametrize(
    ("change", "void"),
    [
        ({"picture_tokens": 257}, True),
        ({"store_rows": 4096}, True),
        ({"placement": Placement(gpu=True)}, True),
        ({"picture_tokens": 64, "store_rows": 1024}, False),
    ],
)
def test_an_encoder_that_grows_or_moves_voids_it(change, void):
    assert len(differences(on_a_card(vision=VISION), on_a_card(vision=replace(VISION, **change)))) == void


def test_each_further_model_is_recorded_and_a_saved_proof_is_replaced_whole(today, tiny_window, tmp_path):
    def with_coder(context):
        return today({"models": {"coder-2.5": {"model": str(tiny_window), "limits": {"context": context}}}})

    proof = with_coder(512)
    assert differences(today(), proof) == ["`models.coder-2.5` has been added"]
    assert "for `models.coder-2.5`, `limits.context` was 512" in differences(proof, with_coder(1024))[0]
    assert differences(proof, with_coder(256)) == differences(proof, today()) == []
    for each in (proof, today()):
        draft_config(tmp_path / "config.yaml", {"proof": each}).save()
        assert load_settings(tmp_path / "config.yaml").settings.proof == each


def on_a_card(**changes):
    params = EngineParams(4, 1024, 2048, 8, placement=Placement(gpu=True, gpu_layers=20, ram_expert_layers=4))
    placement = {name: changes.pop(name) for name in list(changes) if hasattr(Placement(), name)}
    params = replace(params, placement=replace(params.placement, **placement), **changes)
    facts = {"model": "a", "device": "RTX 3060", "engine": "1", "date": "2026-01-02", "host_cache_set": True}
    return Proof(**facts, slots=4, context=1024, geometry=params)


@pytest.mark.parametrize(
    "part", [each.name for each in (*fields(EngineParams), *fields(Placement)) if each.name != "placement"]
)
def test_no_part_of_a_geometry_is_overlooked(part):
    proven = on_a_card().geometry
    was = getattr(proven if hasattr(proven, part) else proven.placement, part)
    others = {"kv_type": "f32", "split": (1.0, 2.0), "draft_model": "small", "vision": VISION}
    now = others.get(part) or (
        not was if isinstance(was, bool) else was + 1 if isinstance(was, int) else ("x",)
    )
    assert len(differences(on_a_card(), on_a_card(**{part: now}))) == 1


@pytest.mark.parametrize(
    "change", [{"gpu_layers": None}, {"gpu_layers": 10}, {"ram_expert_layers": 0}, {"kv_type": "q8_0"}]
)
def test_on_a_card_a_move_either_way_or_a_packed_cache_could_need_more(change):
    assert differences(on_a_card(), on_a_card(**change))


def test_the_doctor_names_what_changed():
    assert check_proof(on_a_card(), on_a_card(slots=2)).level == "ok"
    finding = check_proof(
        on_a_card(), on_a_card(gpu_layers=None).model_copy(update={"model": "b", "engine": "2"})
    )
    changes = (
        "the model was a and is now b; `gpu.layers` was 20 and is now all; the engine was 1 and is now 2"
    )
    assert (finding.level, changes in finding.message, "--prove" in finding.fixes[0]) == (
        "warning",
        True,
        True,
    )


def test_a_released_proof_loads_and_vouches_only_for_what_it_recorded():
    old = Proof.model_validate(released("replay.json")["recommendation"]["proof"])

    def now(pool_tokens):
        return old.model_copy(
            update={"geometry": EngineParams(old.slots, old.context, pool_tokens, old.slots)}
        )

    assert check_proof(old, now(old.slots * old.context)).level == "note"
    assert "`limits.pool` was" in check_proof(old, now(old.slots * old.context + 1)).message
