import json

import pytest

from homeserve.models.discover import find_models
from homeserve.models.errors import ModelError
from homeserve.models.header import SERVABLE
from homeserve.models.locate import inspect_model
from tests.support.shaped import write_shape
from tests.support.stores import put, put_in_ollama


def test_finds_every_programs_models(home, tmp_path, tiny_dense, shards, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    put_in_ollama(tiny_dense, home / ".ollama/models", "qwen3:8b")
    put_in_ollama(tiny_dense, tmp_path / "store", "hf.co/acme/tiny:Q8_0")
    put(tiny_dense, home / ".cache/huggingface/hub/models--acme--a/snapshots/1/cached.gguf")
    put(tiny_dense, home / ".lmstudio/models/acme/b/studio.gguf")
    put(tiny_dense, tmp_path / "disk/acme/c/moved.gguf")
    (home / ".lmstudio/settings.json").write_text(json.dumps({"downloadsFolder": str(tmp_path / "disk")}))
    for shard in shards:
        put(shard, home / ".cache/llama.cpp" / shard.name)

    found = find_models()

    assert [(model.name, model.source) for model in found] == [
        ("cached", "Hugging Face"),
        ("hf.co/acme/tiny:Q8_0", "Ollama"),
        ("moved", "LM Studio"),
        ("qwen3:8b", "Ollama"),
        ("studio", "LM Studio"),
        ("tiny", "llama.cpp"),
    ]
    assert found[-1].file_bytes == sum(shard.stat().st_size for shard in shards)
    assert [inspect_model(str(model.path)).name for model in found] == [model.name for model in found]


def test_leaves_out_duplicates_and_whatever_cannot_chat(home, tiny_dense):
    good = put(tiny_dense, home / "models/good.gguf")
    good.with_name("link.gguf").symlink_to(good)
    good.with_name("dangling.gguf").symlink_to("gone")
    good.with_name("loop").symlink_to(".")
    good.with_name("cut.gguf").write_bytes(good.read_bytes()[:-1])
    write_shape("tiny-dense", good.with_name("mmproj.gguf"), metadata={"general.type": "mmproj"})
    (manifests := home / ".ollama/models/manifests/host/library/broken").mkdir(parents=True)
    for tag, text in enumerate(["", "[]", '{"layers": null}', '{"layers": [{}]}']):
        (manifests / str(tag)).write_text(text)

    embedder = write_shape("tiny-dense", good.with_name("index.gguf"), metadata={"llama.pooling_type": 1})

    assert [model.path for model in find_models()] == [good]
    assert [(m.path, m.kind) for m in find_models(SERVABLE)] == [(good, "chat"), (embedder, "embedding")]


def test_follows_the_pointers_that_other_programs_leave(home, tmp_path, tiny_dense, monkeypatch):
    (home / ".lmstudio-home-pointer").write_text(f"{tmp_path}/studio\n")
    put(tiny_dense, tmp_path / "studio/models/acme/a/pointed.gguf")
    monkeypatch.setenv("HUGGINGFACE_HUB_CACHE", str(tmp_path / "old"))
    put(tiny_dense, tmp_path / "old/models--acme--a/snapshots/1/cached.gguf")

    assert [model.name for model in find_models()] == ["cached", "pointed"]


def test_a_missing_model_suggests_what_was_meant(home, tmp_path, tiny_dense):
    put_in_ollama(tiny_dense, home / ".ollama/models", "qwen3:8b")
    put(tiny_dense, tmp_path / "gemma-3-12b.gguf")

    for typed, advice in (
        ("qwen3:4b", "no model in Ollama or the catalog, is named qwen3:4b. Did you mean qwen3:8b?"),
        ("nomic-embed", "Did you mean nomic-embed-text?"),
        (f"{tmp_path}/gemma3-12b.gguf", f"Did you mean {tmp_path}/gemma-3-12b.gguf?"),
        ("~/nothing.gguf", f"no model at {home}/nothing.gguf. A model is the path"),
        ("~nobody-at-all/x.gguf", "A model is the path"),
    ):
        with pytest.raises(ModelError) as raised:
            inspect_model(typed)
        assert advice in str(raised.value)
