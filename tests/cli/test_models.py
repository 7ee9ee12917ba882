"""`homeserve models`, `pull` and `estimate` with no daemon running."""

import json

import pytest

from homeserve.cli.main import main
from homeserve.config import paths
from homeserve.config.load import load_settings
from homeserve.config.units import GIB
from homeserve.kinds import survey as model_survey
from homeserve.serving import pulling
from tests.support.boxes import box
from tests.support.shaped import write_shape


@pytest.fixture
def run(tiny_dense, tmp_path, monkeypatch, capsys):
    """On a box with 8 GiB of RAM, and a home of its own."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(model_survey, "read_machine", lambda: box(ram_gib=8))
    paths.user_config_path().parent.mkdir(parents=True)
    paths.user_config_path().write_text(f"model: {tiny_dense}\nlimits: {{context: 512}}\n")

    def command(*arguments):
        code, said = main([str(argument) for argument in arguments]), capsys.readouterr()
        return code, said.out + said.err * bool(code)

    return command


def test_a_model_is_listed_with_its_fit_and_pulled_with_the_slots_that_fit(run, embedder_model, tmp_path):
    (tmp_path / "models").mkdir()
    phi = write_shape("phi-4-mini", tmp_path / "models/phi.gguf")
    vast = write_shape("qwen3-30b-a3b", tmp_path / "models/vast.gguf")
    stays = {other["name"]: other["stay"] for other in json.loads(run("models", "--json")[1])["others"]}
    assert [stays[name] for name in ("phi", "vast", "qwen3.8:27b")] == ["resident", "too_large", "too_large"]

    code, said = run("pull", vast)
    assert code == 1 and "vast was not added" in said and "Does not fit" in said
    assert "It has 2 slots" in run("pull", phi)[1]
    assert "already has it, as phi" in run("pull", phi)[1]
    assert "is taken" in run("pull", embedder_model, "--as", "Phi")[1]
    assert run("pull", embedder_model, "--as", "search")[0] == 0
    assert load_settings().settings.for_model("phi").limits.slots == 2

    code, said = run("estimate")
    assert code == 0 and "The most at once  tiny-dense, phi, search" in said


def test_a_mixture_of_experts_is_pulled_with_its_experts_in_ram(run, tmp_path, monkeypatch):
    def on_a_small_card(settings, released):
        return model_survey.plan_models(settings, box(ram_gib=64), vram_bytes=[8 * GIB], released=released)

    monkeypatch.setattr(pulling, "plan_models", on_a_small_card)
    assert "experts are kept in RAM" in run("pull", write_shape("qwen3-30b-a3b", tmp_path / "vast.gguf"))[1]
    assert load_settings().settings.for_model("vast").gpu.experts_in_ram == "all"
