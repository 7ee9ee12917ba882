"""Replies computed on a device are those of the CPU, wherever the weights lie."""

import asyncio

import pytest

from homeserve.values.engine import HOST
from homeserve.values.jobs import Sampling
from tests.support.engine import assert_same_reply, in_event_loop, job, read_all, running_engine, words

pytestmark = pytest.mark.gpu

PATIENT = {"supervision": {"hang_s": 300}}  # a software device is slow
TIE_LOGITS = 0.25  # a card also rounds its sums to 16 bits


async def assert_as_on_the_cpu(model, engine, jobs):
    open_requests = [engine.run(each) for each in jobs]
    replies = await asyncio.gather(*map(read_all, open_requests))
    assert engine.status().totals.restarts == 0
    async with running_engine(model) as cpu:
        for each, reply in zip(jobs, replies, strict=True):
            assert len(reply) == each.max_tokens
            await assert_same_reply(cpu, each, reply, TIE_LOGITS)
    return open_requests


def on_devices(engine):
    return [found for found in engine.worker.loaded.allocations if found.device != HOST]


@pytest.mark.parametrize("gpu_layers", [None, 2], ids=["all layers", "two layers"])
@in_event_loop
async def test_weights_and_cache_land_on_the_device(tiny_model, one_device, gpu_layers):
    placement = one_device.placement(gpu_layers=gpu_layers)
    async with running_engine(tiny_model, placement=placement, settings=PATIENT) as engine:
        assert sum(device.weights_bytes for device in on_devices(engine))
        assert sum(device.cache_bytes for device in on_devices(engine))
        assert bool(engine.worker.loaded.allocations[0].cache_bytes) == bool(gpu_layers)
        await assert_as_on_the_cpu(tiny_model, engine, [job(words(150, 1)), job(words(30, 2))])


@in_event_loop
async def test_experts_stay_in_ram(tiny_experts, one_device):
    placement = one_device.placement(ram_expert_layers=4)
    async with running_engine(tiny_experts, placement=placement, settings=PATIENT) as engine:
        ram = engine.worker.loaded.allocations[0]
        assert ram.weights_bytes > sum(device.weights_bytes for device in on_devices(engine))
        assert ram.cache_bytes == 0
        await assert_as_on_the_cpu(tiny_experts, engine, [job(words(150, 1)), job(words(30, 2))])


@in_event_loop
async def test_a_model_is_split_over_two_devices(tiny_window, two_devices):
    placement = two_devices.placement(split=(2, 5))
    async with running_engine(tiny_window, placement=placement, settings=PATIENT) as engine:
        held = {found.device: found for found in engine.worker.loaded.allocations}
        first, second = (held[device.name] for device in engine.worker.loaded.devices[:2])
        assert 0 < first.weights_bytes < second.weights_bytes and first.cache_bytes
        await assert_as_on_the_cpu(tiny_window, engine, [job(words(150, 1)), job(words(30, 2))])


@in_event_loop
async def test_a_paused_request_comes_back_from_host_ram(tiny_model, one_device):
    limits = {"slots": 3, "sequences": 3, "context_tokens": 256, "pool_tokens": 256}
    async with running_engine(
        tiny_model, placement=one_device.placement(), settings=PATIENT, **limits
    ) as engine:
        open_requests = await assert_as_on_the_cpu(
            tiny_model, engine, [job(words(50, n), 48) for n in range(3)]
        )
        assert any(request.timings.pauses for request in open_requests)
        assert engine.status().totals.prompt_tokens == 3 * 50  # none was read twice


@in_event_loop
async def test_wrong_drafts_are_undone_on_the_device(tiny_model, one_device, tmp_path, monkeypatch):
    (script := tmp_path / "script.json").write_text('{"free_drafts": true}')
    monkeypatch.setenv("FAKE_WORKER", str(script))
    drafting = {"draft_rows": 24, "rollback_tokens": 3, "worker": "tests.support.fake_worker"}
    few_words = Sampling(seed=1, temperature=0.5, logit_bias=tuple((token, 30) for token in (70, 71, 72)))
    async with running_engine(
        tiny_model, placement=one_device.placement(), settings=PATIENT, **drafting
    ) as engine:
        await assert_as_on_the_cpu(
            tiny_model, engine, [job(words(50, n), 60, sampling=few_words) for n in range(2)]
        )
        assert 0 < engine.status().totals.accepted_tokens < engine.status().totals.drafted_tokens
