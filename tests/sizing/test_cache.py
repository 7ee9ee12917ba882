"""The arithmetic alone, with no dry run to correct it, against what llama.cpp allocates."""

import csv
import random
from pathlib import Path

import pytest

from homeserve.config.units import MIB
from homeserve.llama.dry_run import dry_run
from homeserve.models.locate import inspect_model
from homeserve.sizing.architectures import COVERED
from homeserve.sizing.cache import BLOCK_BYTES
from homeserve.sizing.planner import Planner
from homeserve.sizing.shape import read_shape
from homeserve.values.engine import Device, EngineParams
from homeserve.values.errors import HomeserveError
from tests.support.shaped import SHAPES, write_shape

with Path(__file__).with_name("allocations.csv").open() as table:
    RECORDED = list(csv.DictReader(table))  # llama.cpp's own memory breakdown, on the CPU


def params(sequences, pool_tokens, kv_type="f16", step_tokens=512):
    return EngineParams(1, pool_tokens, pool_tokens, sequences, step_tokens, kv_type)


def planner_for(model):
    return Planner(read_shape(model.name, model.header), Device("CPU", "RAM"))


@pytest.mark.parametrize("name", sorted({row["shape"] for row in RECORDED}))
def test_recorded_allocations(header_only, name):
    planner = planner_for(header_only(name))
    for row in (row for row in RECORDED if row["shape"] == name):
        (ram,) = planner.predict(params(int(row["sequences"]), int(row["pool_tokens"]), row["kv_type"]))
        assert ram.cache_bytes == int(row["cache_bytes"]), row
        assert ram.weights_bytes == int(row["weights_bytes"]), row
        assert ram.compute_bytes == pytest.approx(int(row["compute_bytes"]), abs=40 * MIB), row


def small(architecture, head_size=64, layers=6, **keys):
    """Keys are written with __ for a dot. One set to None is left out."""
    plain = {
        key: value
        for key, value in SHAPES["tiny-dense"].items()
        if key not in ("attention.key_length", "attention.value_length")
    }
    shape = plain | {
        "architecture": architecture,
        "block_count": layers,
        "embedding_length": 4 * head_size,
        "vocab_size": 512,
    }
    shape |= {key.replace("__", "."): value for key, value in keys.items()}
    return {key: value for key, value in shape.items() if value is not None}


def heads(size):
    return {"attention__key_length": size, "attention__value_length": size}


def gemma4(pattern, full_size, window_size, shared=0):
    return small(
        "gemma4",
        layers=len(pattern),
        **heads(full_size),
        attention__key_length_swa=window_size,
        attention__value_length_swa=window_size,
        attention__head_count_kv=[2 if windowed else 1 for windowed in pattern],
        attention__sliding_window=96,
        attention__sliding_window_pattern=list(map(bool, pattern)),
        attention__shared_kv_layers=shared,
        embedding_length_per_layer_input=0,
    )


EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64}
HYBRID = SHAPES["tiny-hybrid"] | {"vocab_size": 512}
LATENT = SHAPES["deepseek-v2-lite"] | EXPERTS | {"vocab_size": 512}
LFM2 = small("lfm2", attention__head_count_kv=[0, 4, 0, 0, 2, 0], shortconv__l_cache=3)
FURTHER_SHAPES = {
    "llama, heads of 80": small("llama", 80),
    "llama, heads of 96": small("llama", 96),
    "llama, window ignored": small("llama", 192, attention__sliding_window=64),
    "qwen2": small("qwen2", 128),
    "qwen3, explicit heads": small("qwen3", **heads(256)),
    "qwen3moe": small("qwen3moe", **heads(128), **EXPERTS),
    "phi3, window ignored": small("phi3", 96, attention__sliding_window=128),
    "mistral3": small("mistral3", **heads(128)),
    "gemma2, default window": small("gemma2", layers=5, **heads(256)),
    "gemma2, own window": small("gemma2", **heads(128), attention__sliding_window=300),
    "gemma3, no window": small("gemma3"),
    "gemma3, own period": small("gemma3", attention__sliding_window=100, attention__sliding_window_pattern=4),
    "gemma3, only windows": small("gemma3", layers=5, attention__sliding_window=512),
    "gemma3, listed windows": small(
        "gemma3", attention__sliding_window=64, attention__sliding_window_pattern=[False, True, True] * 2
    ),
    "gemma4, shared layers": gemma4([1, 1, 0] * 3, 256, 128, shared=3),
    "gemma4, odd first head": gemma4([1, 0] * 2, 128, 96),
    "gemma4, heads of 192": gemma4([1, 0] * 2, 192, 64),
    "gpt-oss": small("gpt-oss", layers=5, attention__sliding_window=128, **heads(64), **EXPERTS),
    "deepseek2": LATENT,
    "lfm2": LFM2,
    "lfm2, windows": LFM2 | {"attention.sliding_window": 200, "shortconv.l_cache": 4},
    "qwen35": HYBRID,
    "qwen35moe": SHAPES["tiny-hybrid-experts"] | {"vocab_size": 512},
    "qwen35, own interval": HYBRID | {"block_count": 7, "full_attention_interval": 3, "ssm.conv_kernel": 3},
    "qwen35, prediction layer": HYBRID | {"block_count": 8, "nextn_predict_layers": 1},
}


def generate_geometries(seed, kv_types):
    draw = random.Random(seed)
    for kv_type in kv_types:
        for most_tokens in (600, 70_000):
            sequences = draw.randint(1, 16)
            step_tokens = draw.choice([32, 100, 512, 2048])
            yield params(sequences, draw.randint(32, most_tokens), kv_type, step_tokens)


def test_every_covered_architecture_is_compared():
    assert {shape["architecture"] for shape in FURTHER_SHAPES.values()} == set(COVERED)


@pytest.mark.parametrize("name", FURTHER_SHAPES)
def test_cache_equals_the_real_engines(name, tmp_path):
    model = inspect_model(str(write_shape(FURTHER_SHAPES[name], tmp_path / "model.gguf")))
    planner = planner_for(model)
    all_params = list(generate_geometries(name, filter(planner.shape.cache.supports, BLOCK_BYTES)))
    for limits, (real,) in zip(all_params, dry_run(model.path, all_params).allocations, strict=True):
        assert planner.predict(limits)[0].cache_bytes == real.cache_bytes, limits


def test_the_engine_refuses_the_cache_types_that_we_refuse(tmp_path):
    model = inspect_model(str(write_shape(small("llama", 80), tmp_path / "model.gguf")))
    assert not planner_for(model).shape.cache.supports("q8_0")
    with pytest.raises(HomeserveError, match="does not divide"):
        dry_run(model.path, [params(1, 512, "q8_0")])


@pytest.mark.parametrize(
    ("shape", "tokens", "expected_bytes"),
    [
        (LFM2, 8192, 12 * MIB + 4 * 2 * 256 * 4),  # the first layer's 0 heads are not every layer's
        (
            small("qwen3", layers=12, attention__head_count=12, attention__head_count_kv=4, **heads(128))
            | {"embedding_length": 768},
            4096,
            96 * MIB,
        ),
        (LATENT | {"block_count": 20}, 8192, 180 * MIB),
    ],
    ids=["heads by layer", "explicit head size", "latent attention"],
)
def test_shapes_that_other_estimators_got_wrong(shape, tokens, expected_bytes, tmp_path):
    model = inspect_model(str(write_shape(shape, tmp_path / "model.gguf")))
    assert planner_for(model).predict(params(1, tokens))[0].cache_bytes == expected_bytes
