"""llama.cpp's expert cache takes what the estimate says, and changes no reply."""

from dataclasses import replace

import gguf
import pytest

from homeserve.config.settings import Settings
from homeserve.config.units import GIB
from homeserve.llama.dry_run import dry_run
from homeserve.models.locate import inspect_model
from tests.gpu.test_offload import PATIENT, assert_as_on_the_cpu, on_devices
from tests.support import shaped
from tests.support.boxes import estimate
from tests.support.engine import in_event_loop, job, running_engine, words

pytestmark = pytest.mark.gpu


@in_event_loop
async def test_experts_are_cached_on_the_device(tiny_experts, one_device, tmp_path, monkeypatch):
    model = inspect_model(str(tiny_experts))
    limits = {"limits": {"slots": 2, "context": 1024}, "speculation": "off"}

    def plan_with(size_bytes):
        gpu = one_device.settings(experts_in_ram="all", expert_cache_bytes=size_bytes)
        return estimate(Settings(**limits, **gpu), model).plan

    # Half of the experts, so that they keep pushing each other out.
    experts_bytes = sum(tensor.size_bytes for tensor in model.header.tensors if "_exps" in tensor.name)
    plan = plan_with(experts_bytes // 2)
    assert 0.4 * experts_bytes < plan.expert_cache_bytes <= experts_bytes // 2
    assert plan.cache_bytes == plan_with(0).cache_bytes

    trace = tmp_path / "lookups"
    monkeypatch.setenv("LLAMA_MOE_CACHE_TRACE", str(trace))  # llama.cpp appends each use of the cache
    async with running_engine(tiny_experts, params=plan.params, settings=PATIENT) as engine:
        allocated_bytes = sum(device.cache_bytes for device in on_devices(engine))
        assert allocated_bytes == plan.cache_bytes + plan.expert_cache_bytes
        loaded_bytes = trace.stat().st_size
        await assert_as_on_the_cpu(tiny_experts, engine, [job(words(150, 1), 64), job(words(30, 2), 64)])
        assert trace.stat().st_size > loaded_bytes


def test_the_estimate_learns_whether_llama_cpp_makes_one(one_device, tmp_path, monkeypatch):
    """With no card to pin them for, most processors have Q4_0 experts rearranged, and then there is none."""
    monkeypatch.setattr(shaped, "Q8", gguf.GGMLQuantizationType.Q4_0)
    model = inspect_model(str(shaped.write_shape("tiny-experts", tmp_path / "sparse.gguf")))
    sized = estimate(Settings(**one_device.settings(experts_in_ram="all", expert_cache_bytes="1GiB")), model)
    all_params = [replace(sized.params, expert_cache_bytes=size) for size in (0, GIB)]
    plain, real = dry_run(model.path, all_params).allocations
    assert sized.plan.cache_bytes == plain[1].cache_bytes
    assert bool(sized.plan.expert_cache_bytes) != any("cannot cache" in note for note in sized.notes)
    assert sized.plan.cache_bytes + sized.plan.expert_cache_bytes == real[1].cache_bytes
