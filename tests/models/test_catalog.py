"""What a name in the catalog downloads, on a new box and on one that has an earlier release's files."""

import logging
import os

import pytest

from homeserve.cli.main import main
from homeserve.config import paths
from homeserve.config.settings import Settings
from homeserve.daemon.preflight import preflight
from homeserve.models.catalog import find_in_catalog
from homeserve.models.companions import choose_drafter, fetch_with_companions, find_projector
from homeserve.models.discover import find_models
from homeserve.models.errors import ModelError
from homeserve.models.locate import inspect_model, local_path
from homeserve.models.progress import no_progress
from homeserve.models.reference import parse_reference
from homeserve.service.deployment import read_deployment
from homeserve.service.host import Scope
from homeserve.setup.decisions import Setup
from homeserve.setup.offers import missing_files
from homeserve.tuning.capacity import fetch_models
from homeserve.tuning.objective import ReplayOptions
from tests.support.shaped import SHAPES, Vocabulary, eagle_for, write_shape
from tests.support.stores import put

RELEASED = {
    "qwen3.5:2b": "unsloth/Qwen3.5-2B-GGUF/Qwen3.5-2B-Q4_K_M.gguf",
    "qwen3.5:4b": "unsloth/Qwen3.5-4B-GGUF/Qwen3.5-4B-Q4_K_M.gguf",
    "qwen3.5:9b": "unsloth/Qwen3.5-9B-GGUF/Qwen3.5-9B-Q4_K_M.gguf",
    "gemma4:12b": "bartowski/gemma-4-12B-it-GGUF/gemma-4-12B-it-Q4_K_M.gguf",
    "gpt-oss:20b": "lmstudio-community/gpt-oss-20b-GGUF/gpt-oss-20b-MXFP4.gguf",
    "qwen3.5:27b": "unsloth/Qwen3.5-27B-GGUF/Qwen3.5-27B-Q4_K_M.gguf",
    "qwen3:30b-a3b": "unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF/Qwen3-30B-A3B-Instruct-2507-Q4_K_M.gguf",
}
NAME = "gpt-oss:20b"
LISTED = find_in_catalog(NAME)
SMALL = {"model": NAME, "device": "cpu", "limits": {"slots": 1, "context": 512}}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Tiny stand-ins for gpt-oss and its drafter, by their references."""
    folder, shape = tmp_path_factory.mktemp("catalog"), SHAPES["tiny-gpt-oss"]
    return {
        LISTED.reference: write_shape(shape, folder / "model.gguf", Vocabulary()),
        LISTED.drafter.reference: write_shape(eagle_for(shape), folder / "eagle.gguf", Vocabulary()),
    }


def publish(hub, files):
    for reference, path in files.items():
        hub.publish(path, parse_reference(reference).file, parse_reference(reference).repo)


@pytest.fixture
def upgraded(files):
    """The model as the first release downloaded it, with no drafter."""
    return put(files[LISTED.reference], paths.models_dir() / RELEASED[NAME])


@pytest.mark.parametrize(("name", "file"), RELEASED.items())
def test_a_released_name_means_the_file_that_was_downloaded_for_it(name, file, hub, tiny_dense):
    path = put(tiny_dense, paths.models_dir() / file)
    assert local_path(name) == path
    projector = find_projector(name)
    assert projector is None or parse_reference(projector).repo == file.rpartition("/")[0]
    assert (choose_drafter(Settings(model=name)), hub.requests) == (None, 0)


def test_a_name_moves_to_the_newer_file_once_that_is_here(tiny_dense):
    newer = paths.models_dir() / find_in_catalog("qwen3.5:9b").reference.removeprefix("hf:")
    put(tiny_dense, paths.models_dir() / RELEASED["qwen3.5:9b"])
    assert put(tiny_dense, newer) == local_path("qwen3.5:9b")


def test_a_first_start_downloads_the_drafter_and_uses_it(hub, files):
    publish(hub, files)
    params = preflight(Settings(**SMALL), no_progress).combined.default.plan.params
    assert params.draft_model == str(local_path(LISTED.drafter.reference))
    assert choose_drafter(Settings(model=str(local_path(NAME)))) == LISTED.drafter.reference
    assert [model.path for model in find_models()] == [local_path(NAME)]
    with pytest.raises(ModelError, match="is a drafter"):
        inspect_model(LISTED.drafter.reference)


def test_with_speculation_off_it_is_neither_downloaded_nor_used(hub, files):
    publish(hub, files)
    off = Settings(**SMALL, speculation="off")
    fetch_with_companions(off, no_progress, top_up=True)
    assert local_path(NAME) and not local_path(LISTED.drafter.reference)
    fetch_with_companions(Settings(**SMALL), no_progress, top_up=True)
    assert local_path(LISTED.drafter.reference) and choose_drafter(off) is None


def test_a_drafter_that_the_hub_lacks_does_not_stop_the_model(hub, files, caplog):
    publish(hub, {LISTED.reference: files[LISTED.reference]})
    with caplog.at_level(logging.INFO):
        assert not preflight(Settings(**SMALL), no_progress).combined.default.plan.params.draft_model
    assert "has not been downloaded" in caplog.text


@pytest.mark.parametrize("fault", ["for another model", "not loadable", "cut short"])
def test_a_drafter_that_cannot_be_used_is_only_a_note(upgraded, fault):
    path = paths.models_dir() / LISTED.drafter.reference.removeprefix("hf:")
    path.parent.mkdir(parents=True)
    changes = {"for another model": {"target_hidden_size": 64}}.get(fault, {})
    metadata = {"eagle3.feed_forward_length": 32} if fault == "not loadable" else None
    write_shape(eagle_for(SHAPES["tiny-gpt-oss"]) | changes, path, Vocabulary(), metadata=metadata)
    if fault == "cut short":
        os.truncate(path, 1000)
    combined = preflight(Settings(**SMALL), no_progress).combined
    assert not combined.default.plan.params.has_drafter
    assert any("runs without its drafter" in note for note in combined.notes)


def test_the_system_service_is_given_the_owners_drafter(files, upgraded, tmp_path, monkeypatch):
    drafter = put(files[LISTED.drafter.reference], paths.models_dir() / LISTED.drafter.reference[3:])
    (config := tmp_path / "config.yaml").write_text(f"model: {NAME}\nspeculation: auto\n")
    monkeypatch.setattr(paths, "system_config_path", lambda: tmp_path / "system.yaml")
    deployment = read_deployment(Scope.SYSTEM, config)
    assert deployment.settings.speculation.draft_model == str(drafter)
    assert drafter in deployment.files


def test_an_upgraded_box_starts_without_the_network_and_gets_the_drafter_by_asking(
    hub, files, upgraded, caplog, capsys
):
    publish(hub, files)
    with caplog.at_level(logging.INFO):
        running = preflight(Settings(**SMALL), no_progress)
    fetch_models(Settings(**SMALL), no_progress)  # as a replay does
    assert (hub.requests, running.combined.default.plan.params.draft_model) == (0, None)
    assert f"`homeserve pull {NAME}` fetches it" in caplog.text

    paths.user_config_path().parent.mkdir(parents=True)
    paths.user_config_path().write_text(f"model: {NAME}\n")
    assert main(["pull", NAME]) == 0, capsys.readouterr()
    reloaded = preflight(Settings(**SMALL), no_progress, running)
    assert reloaded.combined.default.plan.params.draft_model == str(local_path(LISTED.drafter.reference))


def test_the_wizard_asks_before_it_downloads_the_drafter(hub, files, upgraded, tmp_path):
    publish(hub, files)
    box = Setup(tmp_path / "config.yaml", {"device": "cpu"}, ReplayOptions()).read_box(NAME)
    size_bytes = files[LISTED.drafter.reference].stat().st_size
    assert missing_files(box) == [("Its drafter, to write faster", size_bytes)]
    hub.status = 503
    assert missing_files(box) == []
