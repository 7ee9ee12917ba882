"""What the owner's answers do to the limits and to the file, with no screen and no replay."""

from dataclasses import replace

import pytest

from homeserve.config.settings import Listen
from homeserve.config.units import GIB
from homeserve.kinds.survey import plan_models
from homeserve.models.progress import no_progress
from homeserve.setup.decisions import Setup
from homeserve.setup.handover import Handover
from homeserve.setup.offers import missing_files
from homeserve.setup.pinned import FULL_POOL, PinnedLimits, trade_context
from homeserve.setup.sharing import Sharing, split_names
from homeserve.tuning import capacity
from homeserve.tuning.capacity import fetch_models
from homeserve.tuning.objective import ReplayOptions
from homeserve.tuning.result import CandidateLimits
from homeserve.values.errors import UsageError
from tests.support.boxes import box
from tests.support.hub import running_hub
from tests.support.projectors import write_random_projector
from tests.support.shaped import write_shape

BY_HAND = "limits: {slots: 3, context: 2k, pool: 4k}"


def over(tmp_path, text, afresh=False, **overrides):
    config = tmp_path / "config.yaml"
    config.write_text(f"version: 1\ndevice: cpu\n{text}\n")
    return Setup(config, overrides, ReplayOptions(levels=(1,)), afresh)


def decide(setup):
    setup.use_box(setup.read_box(setup.settings.model))
    setup.chosen = setup.choose(setup.default_slots)
    return setup.draft()


@pytest.mark.parametrize(
    ("text", "given", "pinned"),
    [
        ("profile: cautious", {}, PinnedLimits()),
        (BY_HAND, {}, PinnedLimits(3, 2048, 4096, 512)),
        ("limits: {slots: 3, context: 2k, pool: auto}", {}, PinnedLimits(3, 2048, FULL_POOL, 512)),
        ("limits: {slots: 3}", {}, PinnedLimits(slots=3)),
        (BY_HAND, {"limits.context": "8k"}, PinnedLimits(3, 8192)),
        (BY_HAND, {"afresh": True}, PinnedLimits()),
        (BY_HAND, {"profile": "solo"}, PinnedLimits()),
        (BY_HAND, {"model": "/another.gguf", "limits.slots": 2}, PinnedLimits(slots=2)),
    ],
)
def test_the_files_limits_count_for_its_own_model_and_objective(tmp_path, text, given, pinned):
    assert over(tmp_path, text, **given).pinned == pinned


@pytest.mark.parametrize("pool", ["6k", "8k"])
def test_a_full_or_a_larger_pool_stays_as_it_was_written(tmp_path, tiny_dense, pool):
    line = f"  pool: {pool}  # by hand"
    draft = decide(over(tmp_path, f"model: {tiny_dense}\nlimits:\n  slots: 3\n  context: 2k\n{line}"))
    assert line in draft.text


def test_the_trade_spends_the_same_pool_either_way():
    shared = CandidateLimits(slots=4, context=32768, pool=49152, step_tokens=512)
    private = trade_context(shared, 32768)
    assert (private.context, private.pool, private.shares_pool) == (12288, 49152, False)
    assert trade_context(private, 32768) == shared
    assert trade_context(shared.model_copy(update={"pool": 4 * 32768}), 32768) is None


def test_documents_add_an_embedder_that_apps_are_told_of(tmp_path, tiny_dense, embedder_model):
    setup = over(tmp_path, f"model: {tiny_dense}")
    setup.read_household()
    setup.set_uses(["documents"])
    assert setup.settings.models["all-minilm"].model == "all-minilm"
    setup.set_uses(["voice"])
    assert not setup.settings.models
    setup.set_uses(["documents"])
    setup.sharing = replace(setup.sharing, apps=("paperless",))
    (handover := Handover(setup)).save(decide(setup))
    assert {kind.request_class for kind in setup.workload.requests} == {"document", "background"}
    told = {key: value for step in handover.app_settings["paperless"] for key, value in step.settings.items()}
    assert told["PAPERLESS_AI_LLM_EMBEDDING_MODEL"] == "all-minilm"
    assert not setup.keys  # on this box alone, a first key would shut other apps out

    rerun = Setup(setup.path, {}, setup.options)
    rerun.read_household()
    assert "documents" in rerun.present_uses
    rerun.set_uses(["voice"])
    assert list(rerun.settings.models) == ["all-minilm"]


def test_a_second_run_starts_with_the_ticks_of_the_first(tmp_path, tiny_dense):
    setup = over(tmp_path, f"model: {tiny_dense}")
    setup.read_household()
    for ticks in ({"voice"}, {"chat", "code"}, {"voice", "chat", "code"}):
        setup.set_uses(ticks)
        Handover(setup).save(decide(setup))
        setup = Setup(setup.path, {}, setup.options)
        setup.read_household()
        assert setup.present_uses == ticks


@pytest.mark.parametrize(
    ("written", "use", "projector"), [("auto", "chat", "off"), ("off", "photos", "auto")]
)
def test_photos_turn_the_projector_on_and_off(tmp_path, tiny_dense, written, use, projector):
    model = tmp_path / "seer.gguf"
    model.symlink_to(tiny_dense)
    (tmp_path / "mmproj-seer.gguf").write_bytes(tiny_dense.read_bytes())  # only its name is looked at here
    setup = over(tmp_path, f"model: {model}\nprojector: {written}")
    setup.read_household()
    assert ("photos" in setup.present_uses) == (written == "auto")
    setup.set_uses([use])
    assert decide(setup).settings.projector == projector


def test_an_address_picked_by_hand_stays():
    mine = Listen(host="192.0.2.7")
    assert Sharing(network=True).listen(mine) == mine
    assert Sharing(network=False).listen(mine).host == "127.0.0.1"
    assert Sharing(network=True, url="nas:80/v1").address(mine) == "http://nas:80"


def test_a_container_must_be_told_its_hosts_address(monkeypatch):
    monkeypatch.setenv("HOMESERVE_IMAGE", "cpu")
    sharing = Sharing(network=True, people=split_names(["maya, Maya", "sam,"]))
    assert sharing.people == ("maya", "sam")
    with pytest.raises(UsageError, match="does not know its host's address"):
        sharing.check(Listen(), [])
    replace(sharing, url="http://nas:11435").check(Listen(), [])


def test_a_projector_is_asked_about_and_counted_only_for_photos(tmp_path, tiny_hybrid, monkeypatch):
    projector = write_random_projector(tmp_path / "mmproj-F16.gguf", "qwen3vl_merger")
    with running_hub(monkeypatch) as hub:
        reference = hub.publish(tiny_hybrid)
        hub.publish(projector)
        setup = over(tmp_path, "")
        setup.set_uses(["chat"])
        assert missing_files(setup.read_box(reference)) == [("tiny-hybrid", tiny_hybrid.stat().st_size)]
        setup.set_uses(["photos"])
        box = setup.read_box(reference)
        assert missing_files(box)[1] == ("Its projector, to see photos", projector.stat().st_size)
        fetch_models(box.settings, no_progress)
        setup.use_box(setup.read_box(reference))
    assert missing_files(setup.box) == []
    assert setup.estimate().plan.main.pictures_bytes


def test_experts_go_to_ram_for_the_model_that_needs_it_and_no_other(tmp_path, tiny_dense, monkeypatch):
    def on_a_small_card(settings, machine, quick):
        return plan_models(settings, box(ram_gib=64), vram_bytes=[8 * GIB])

    monkeypatch.setattr(capacity, "plan_models", on_a_small_card)
    setup = over(tmp_path, "", model=str(write_shape("qwen3-30b-a3b", tmp_path / "vast.gguf")))
    assert decide(setup).settings.gpu.experts_in_ram == "all"
    assert setup.estimate().fits
    setup.use_box(setup.read_box(str(tiny_dense)))
    assert "experts_in_ram" not in decide(setup).text
