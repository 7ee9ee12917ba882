import json
import math
import struct
from unittest import mock

import gguf
import numpy as np
import pytest

from homeserve.models import remote
from homeserve.models.catalog import RECIPES
from homeserve.models.convert import plan_llama
from homeserve.models.errors import ModelError
from homeserve.models.header import read_header
from homeserve.models.locate import fetch_model, inspect_model, local_path

CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 128,
    "rope_theta": 10000,
    "rms_norm_eps": 1e-5,
    "vocab_size": 4,
    "eos_token_id": 0,
}
TOKENIZER = {
    "added_tokens": [{"id": 0, "content": "<end>", "special": True}],
    "model": {"vocab": {"ab": 3, "<end>": 0, "a": 1, "b": 2}, "merges": ["a b"]},
}


def numbered_safetensors():
    """Every value in a tensor's row n is n, in bfloat16."""
    index, data = {}, b""
    for weight in plan_llama(CONFIG).values():
        rows = np.arange(weight.shape[0], dtype=np.float32).repeat(math.prod(weight.shape[1:]))
        raw = (rows.view(np.uint32) >> 16).astype(np.uint16).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        index[weight.source_name] = {
            "dtype": "BF16",
            "shape": weight.shape,
            "data_offsets": offsets,
        }
        data += raw
    text = json.dumps(index).encode()
    return struct.pack("<Q", len(text)) + text + data


def publish_miniature(hub, folder, weights):
    files = {
        "config.json": CONFIG,
        "tokenizer.json": TOKENIZER,
        "tokenizer_config.json": {"chat_template": "T"},
    }
    for name, content in (
        {n: json.dumps(c).encode() for n, c in files.items()} | {remote.WEIGHTS_FILE: weights}
    ).items():
        (folder / name).write_bytes(content)
        hub.publish(folder / name, repo=RECIPES["starter"].repo)


def test_is_sized_without_its_weights_and_converted_once(hub, tmp_path):
    publish_miniature(hub, tmp_path, weights := numbered_safetensors())
    preview = inspect_model("starter")
    assert preview.path is None and hub.sent_bytes < len(weights)

    path = fetch_model("starter")
    requests, model = hub.requests, inspect_model("starter")

    assert fetch_model("starter") == path and hub.requests == requests
    assert (preview.header.metadata, preview.file_bytes) == (model.header.metadata, model.file_bytes)
    assert model.header.metadata["tokenizer.ggml.tokens"] == ["<end>", "a", "b", "ab"]
    assert list(path.parent.glob("[!.]*")) == [path]
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    assert tensors["blk.0.attn_v.weight"][:8, 0].round().tolist() == [0, 1, 2, 3, 4, 5, 6, 7]
    assert tensors["blk.0.attn_k.weight"][:8, 0].round().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def test_a_conversion_that_dies_leaves_no_model(hub, tmp_path):
    publish_miniature(hub, tmp_path, numbered_safetensors()[:-100])

    with pytest.raises(ModelError, match="Converting the starter model failed"):
        fetch_model("starter")
    assert local_path("starter") is None


def load(path, **options):
    import llama_cpp

    params = llama_cpp.llama_model_default_params()
    params.use_extra_bufts = False  # no AMX, as in the worker
    with mock.patch.object(llama_cpp.llama_cpp, "llama_model_default_params", return_value=params):
        return llama_cpp.Llama(str(path), n_threads=1, n_threads_batch=1, verbose=False, **options)


def test_the_real_starter_talks_sense(starter_model):
    model = load(starter_model, n_ctx=128)
    question = [{"role": "user", "content": "What is the capital of France? Answer in one short sentence."}]

    (choice,) = model.create_chat_completion(question, max_tokens=32, temperature=0)["choices"]

    assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"


def test_the_real_embedder_agrees_with_its_publishers_weights(embedder_model, embedder_reference):
    model = load(embedder_model, embedding=True)

    assert read_header(embedder_model).kind == "embedding"
    for text in ("The boiler was serviced in March.", "Zoë's café: crème brûlée, 4.50 € (unbelievably 好)"):
        assert model.tokenize(text.encode())[1:-1] == embedder_reference.tokenize(text)
        assert model.embed(text, normalize=True) @ embedder_reference.embed(text) > 0.9999


def test_the_real_reranker_keeps_its_pooler(reranker_model, reranker_reference):
    header = read_header(reranker_model)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(reranker_model).tensors}

    assert header.kind == "reranking"
    assert (tensors["cls.weight"] == reranker_reference.weights["pooler.dense.weight"]).all()
    assert (tensors["cls.output.bias"] == reranker_reference.weights["classifier.bias"]).all()


def test_the_reference_reranker_gives_the_score_on_its_publishers_page(reranker_reference):
    document = "Berlin is well known for its museums."

    score = reranker_reference.score("How many people live in Berlin?", document)

    assert score == pytest.approx(-4.320, abs=0.001)
