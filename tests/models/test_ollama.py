import os

import pytest

from homeserve.config import paths
from homeserve.models import ollama
from homeserve.models.discover import find_models
from homeserve.models.errors import ModelError, OllamaOnlyError
from homeserve.models.header import read_header
from homeserve.models.locate import fetch_model, inspect_model, local_path
from tests.support import shaped
from tests.support.shaped import SHAPES, Vocabulary, write_shape
from tests.support.stores import put_in_newer_ollama, put_in_ollama

THREE_SECTIONS = SHAPES["tiny-hybrid"] | {"rope.dimension_sections": [4, 2, 2]}


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        ("qwen3:8b", "Qwen3:8B"),
        ("mistral:latest", "mistral"),
        ("mistral:latest", "registry.ollama.ai/library/mistral"),
        ("ann/helper:latest", "ann/helper"),
        ("qwen3.5:9b", "qwen3.5:9b"),
        ("hf.co/acme/tiny:Q8_0", "hf.co/acme/tiny:Q8_0"),
        ("hf.co/acme/tiny:Q8_0", "hf:acme/tiny:q8_0"),
    ],
)
def test_a_name_in_the_store_is_used_where_it_lies(hub, store, tiny_dense, stored, typed):
    blob = put_in_ollama(tiny_dense, store, stored)

    assert (fetch_model(typed), inspect_model(typed).name, hub.requests) == (blob, stored, 0)


@pytest.mark.parametrize("runner", [None, "llamacpp", "ggml"])
@pytest.mark.parametrize("name", ["qwen3:8b", "ann/helper:latest", "hf.co/acme/tiny:Q8_0"])
def test_the_newer_store_is_read_and_wins_over_the_older(store, tiny_dense, name, runner):
    put_in_ollama("the weights from before a pull", store, name)
    blob = put_in_newer_ollama(tiny_dense, store, name, runner)

    assert [(model.name, model.path) for model in ollama.all_models()] == [(name, blob)]
    assert local_path(name) == blob
    assert {folder.name for folder in ollama.manifest_folders_of(blob)} == {
        "manifests",
        "manifests-v2",
        "blobs",
    }


@pytest.mark.parametrize(
    "folder", ["DATA/AppData/ollama-nvidia/models", "var/lib/docker/volumes/ai_ollama/_data/models"]
)
def test_a_containers_store_is_found(tiny_dense, folder):
    assert put_in_ollama(tiny_dense, paths.system_root() / folder, "a:b") == local_path("a:b")


@pytest.mark.parametrize(
    ("line", "folder"),
    [
        ('Environment="OLLAMA_MODELS={}"', "big disk"),
        ("Environment=OLLAMA_HOST=0.0.0.0 OLLAMA_MODELS={} X=1", "disk"),
        ('Environment="OLLAMA_HOST=0.0.0.0" "OLLAMA_MODELS={}" "X=1"', "disk"),
        ('Environment=OLLAMA_MODELS="{}"', "big disk"),
    ],
)
@pytest.mark.parametrize("file", ["ollama.service", "ollama.service.d/override.conf"])
def test_the_store_named_in_ollamas_unit_is_found(tmp_path, line, folder, file):
    (unit := paths.system_root() / "etc/systemd/system" / file).parent.mkdir(parents=True)
    unit.write_text(f"[Service]\n#Environment=OLLAMA_MODELS=/old\n{line.format(tmp_path / folder)}\n")

    assert ollama.stores()[0] == tmp_path / folder


def test_a_store_that_is_closed_to_this_user_is_named(store, monkeypatch):
    def refuse(path):
        raise PermissionError

    monkeypatch.setattr(os, "scandir", refuse)  # Permissions would not stop root.

    with pytest.raises(ModelError, match=f"may not read Ollama's models in {store}"):
        inspect_model("mistral")


def test_what_a_modelfile_adds_is_not_dropped_in_silence(store, tiny_dense):
    put_in_ollama(tiny_dense, store, "base:1b", params='{"stop": ["x"]}')
    put_in_ollama(tiny_dense, store, "mario:latest", system="Be Mario.", adapter="x", params='{"top_k": 5}')

    assert inspect_model("base:1b").notes == ()
    assert inspect_model("mario").notes == (
        "Only the weights of Ollama's mario:latest are used, not its system prompt, LoRA adapter, top_k 5.",
    )


@pytest.mark.parametrize(
    ("shape", "metadata", "change"),
    [
        (THREE_SECTIONS, {}, dict),
        ("tiny-window", {}, lambda tensors: tensors | {"v.post_layernorm.weight": (32,)}),
        ("tiny-window", {}, lambda tensors: tensors | {"dense.0.weight": (32, 32)}),
        ("tiny-window", {}, lambda tensors: tensors | {"token_embd.weight": (128, 260)}),
        ("tiny-hybrid", {}, lambda tensors: {n.replace("dt.bias", "dt"): s for n, s in tensors.items()}),
        (
            "tiny-dense",
            {"general.architecture": "gptoss"}
            | {f"gptoss.{key}": 4 for key in ("block_count", "context_length", "embedding_length")},
            dict,
        ),
    ],
)
def test_what_is_marked_is_what_the_engine_refuses(tmp_path, monkeypatch, shape, metadata, change):
    import llama_cpp

    usual = shaped.tensors
    monkeypatch.setattr(shaped, "tensors", lambda *args: change(usual(*args)))
    path = write_shape(shape, tmp_path / "m.gguf", Vocabulary(), metadata=metadata)

    assert ollama.ollama_only_reason(read_header(path))
    with pytest.raises(ValueError, match="Failed to load model"):
        llama_cpp.Llama(str(path), verbose=False)


@pytest.mark.parametrize("shape", SHAPES)
def test_no_ordinary_file_is_marked(tmp_path, shape):
    assert ollama.ollama_only_reason(read_header(write_shape(shape, tmp_path / "m.gguf"))) is None


@pytest.mark.parametrize(
    ("name", "offered"),
    [
        ("qwen3.5:9b", "Qwen3.5-9B-MTP"),
        ("qwen3.5:27b-q8_0", "Qwen3.5-27B"),
        ("mine:latest", "Qwen3.5-2B-MTP"),
    ],
)
def test_a_file_that_only_ollama_loads_is_marked_with_its_equivalent(store, tmp_path, name, offered):
    put_in_ollama(write_shape(THREE_SECTIONS, tmp_path / "m.gguf", Vocabulary()), store, name)

    with pytest.raises(OllamaOnlyError, match=f"this copy of {name}.* hf:unsloth/{offered}-GGUF/") as raised:
        inspect_model(name)
    assert [model.problem for model in find_models()] == [str(raised.value)]
