"""Where a model's projector goes, and what is said when it cannot be used."""

import pytest

from homeserve.config.settings import Settings
from homeserve.models.locate import inspect_model
from homeserve.values.errors import ConfigError
from tests.support.boxes import box, estimate
from tests.support.projectors import write_random_projector
from tests.support.shaped import Vocabulary, write_shape


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seer")
    write_shape("tiny-window", folder / "seer.gguf", Vocabulary())
    write_random_projector(folder / "mmproj-seer.gguf", "gemma3")
    return folder


def sized(folder, machine=None, **settings):
    settings = Settings.model_validate({"model": str(folder / "seer.gguf"), **settings})
    return estimate(settings, inspect_model(settings.model), machine or box())


def test_pictures_are_counted_and_give_way_before_the_model_does(folder):
    seeing, blind = sized(folder), sized(folder, projector="off")
    assert seeing.params.vision and not blind.params.vision
    assert seeing.plan.total_bytes - blind.plan.total_bytes > 650 * 2**20

    cramped = box(ram_gib=1.2)
    automatic = sized(folder, cramped)
    assert automatic.fits and any("Pictures are off" in note for note in automatic.notes)
    assert not sized(folder, cramped, projector=str(folder / "mmproj-seer.gguf")).fits


def test_another_models_projector_is_an_error_only_if_the_owner_named_it(tmp_path):
    write_shape("tiny-window", tmp_path / "seer.gguf", Vocabulary())
    wrong = write_random_projector(tmp_path / "mmproj-seer.gguf", "gemma3", model_width=64)
    assert any("is for a model 64 wide" in note for note in sized(tmp_path).notes)
    with pytest.raises(ConfigError, match="is for a model 64 wide"):
        sized(tmp_path, projector=str(wrong))
