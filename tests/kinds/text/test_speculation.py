"""Drafts change no reply, on real dense, sliding-window and hybrid models; and a sleep loses no cache."""

import asyncio
import json
import os
import random
import signal
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from llguidance import LLMatcher

from homeserve.config.settings import Settings
from homeserve.kinds.text.worker.executor import Executor
from homeserve.kinds.text.worker.runner import LlamaRunner
from homeserve.models.locate import inspect_model
from homeserve.scheduler.plan import Chunk, Draft, Plan, Trim
from homeserve.values.engine import EngineParams
from homeserve.values.errors import ConfigError
from homeserve.values.jobs import Sampling
from tests.support.boxes import box, estimate
from tests.support.drafting import PAIRS, SPOKEN_SAMPLING, write_pair
from tests.support.engine import assert_same_reply, in_event_loop, job, read_all, running_engine, until, words
from tests.support.shaped import (
    FIRST_BYTE_TOKEN,
    SHAPES,
    Vocabulary,
    eagle_for,
    gemma_head_for,
    with_head,
    write_shape,
)

DRAFTING = {"draft_rows": 24, "rollback_tokens": 3, "worker": "tests.support.fake_worker"}
CYCLE = 64


@pytest.fixture(autouse=True)
def free_drafts(tmp_path, monkeypatch):
    (tmp_path / "script.json").write_text(json.dumps({"step_s": 0.005, "free_drafts": True}))
    monkeypatch.setenv("FAKE_WORKER", str(tmp_path / "script.json"))


def few_tokens(**sampling):
    """A random model that may say only three things soon repeats itself, though not always alike."""
    return Sampling(logit_bias=tuple((token, 30) for token in (70, 71, 72)), **sampling)


async def assert_as_without_drafts(model, open_requests):
    replies = await asyncio.gather(*map(read_all, open_requests))
    async with running_engine(model) as plain:
        for request, reply in zip(open_requests, replies, strict=True):
            assert reply == await read_all(plain.run(request.job))


def drafted_and_accepted(open_requests):
    timings = [request.timings for request in open_requests]
    return sum(each.drafted_tokens for each in timings), sum(each.accepted_tokens for each in timings)


@in_event_loop
async def test_replies_are_the_same_through_pauses_penalties_grammars_and_a_crash(tiny_model):
    grammar = LLMatcher.grammar_from_regex(r"(name: [a-c]{2}, ){12}")
    jobs = [
        job(words(70, 1), 120, sampling=few_tokens(seed=1, temperature=0.4)),
        job(words(70, 2), 120, sampling=few_tokens(seed=2, frequency_penalty=0.02, repeat_penalty=1.01)),
        job(words(70, 3), 140, sampling=Sampling(seed=3), grammar=grammar),
    ]
    limits = {"slots": 3, "context_tokens": 256, "pool_tokens": 300}
    async with running_engine(tiny_model, **limits, **DRAFTING) as engine:
        open_requests = [engine.run(each) for each in jobs]
        await until(lambda: len(open_requests[0].reply) > 20)
        os.kill(engine.worker.pid, signal.SIGKILL)
        await assert_as_without_drafts(tiny_model, open_requests)
        drafted, accepted = drafted_and_accepted(open_requests[:2])
        assert 0 < accepted < drafted and open_requests[2].timings.accepted_tokens > 50
        assert engine.status().totals.pauses and engine.status().totals.restarts == 1


def test_drafts_of_any_lengths_can_be_taken_back_whoever_shares_the_step(tiny_model):
    params = EngineParams(4, 256, 2048, sequences=8, draft_rows=24, rollback_tokens=3)
    rng, runner = random.Random(0), LlamaRunner(tiny_model, params)
    junk = SimpleNamespace(name="junk", draft=lambda wanted: {key: [9] * rng.randint(0, 3) for key in wanted})
    runner.draft_sources = [junk]
    executor = Executor(runner, params, lambda: None, time.monotonic)
    jobs, lengths, trims = [job(words(1, n)) for n in range(8)], [0] * 8, []
    for each in jobs:
        executor.prepare(each)
    list(executor.take_prepared())
    for _ in range(200):
        chunks = [Chunk(jobs[n].id, n, lengths[n], [70], 1) for n in rng.sample(range(8), 4)]
        drafts = {chunk.request_id: Draft("junk", 3) for chunk in chunks}
        executor.launch(Plan(trims, chunks, drafts=drafts))
        assert not executor.finish().cache_lost
        trims = [Trim(chunk.sequence, chunk.end) for chunk in chunks]
        for chunk in chunks:
            lengths[chunk.sequence] = chunk.end


@in_event_loop
async def test_a_follow_up_starts_from_a_reply_that_ended_inside_a_draft(tiny_model):
    async with running_engine(tiny_model, **DRAFTING) as engine:
        for length in range(40, 44):
            first = engine.run(job(words(90, length), length, sampling=few_tokens(temperature=0)))
            turn = (*first.job.prompt.tokens, *await read_all(first), *words(10, 5))
            second = engine.run(job(turn, 8, drafts=False))
            await assert_same_reply(engine, second.job, await read_all(second))
            assert first.timings.accepted_tokens and second.timings.cached_tokens == len(turn) - 11
        assert engine.status().totals.pauses == 0


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    """A hybrid model that counts through a cycle of tokens, with a head that reads nothing but hidden rows.

    So the head is right only if it is handed the very row before each token, its own guesses included.
    """
    shape = with_head(SHAPES["tiny-hybrid"])
    width = shape["embedding_length"]
    following = np.zeros((width, width), np.float32)
    following[(np.arange(CYCLE) + 1) % CYCLE, np.arange(CYCLE)] = 1

    def weights(name, size):
        values = np.zeros(size, np.float32)
        if name in ("token_embd.weight", "output.weight"):
            values[FIRST_BYTE_TOKEN:][:CYCLE] = (np.eye(width) if "embd" in name else following)[:CYCLE]
        elif "eh_proj" in name:
            values[:, width:] = following
        elif not name.endswith(("attn_output.weight", "ssm_out.weight", "ffn_down.weight")):
            return None
        return values

    path = tmp_path_factory.mktemp("models") / "counter.gguf"
    return write_shape(shape, path, Vocabulary(), weights=weights)


def planned(model, **settings):
    limits = {"limits": {"slots": 2, "context": 512}, "device": "cpu", "threads": 1}
    return estimate(Settings(**limits, **settings), inspect_model(str(model)), box())


def assert_estimate_is_exact(sized, engine):
    (held,) = engine.worker.loaded.allocations
    (predicted,) = replace(sized.planner, _calibration=None).predict(sized.params)
    assert (sized.plan.cache_bytes, sized.plan.compute_bytes) == (held.cache_bytes, held.compute_bytes)
    assert (predicted.cache_bytes, predicted.weights_bytes) == (held.cache_bytes, held.weights_bytes)


@in_event_loop
async def test_a_models_own_head_drafts_and_is_in_the_estimate(counter):
    sized = planned(counter)
    assert (sized.params.mtp_head, sized.params.rollback_tokens) == (True, 7)
    assert planned(counter, speculation="off").plan.total_bytes < sized.plan.total_bytes
    async with running_engine(counter, params=sized.params, worker=DRAFTING["worker"]) as engine:
        assert_estimate_is_exact(sized, engine)
        starts = (FIRST_BYTE_TOKEN, FIRST_BYTE_TOKEN + 9)
        open_requests = [engine.run(job([start] * 300, 50, owner=str(start))) for start in starts]
        for start, request in zip(starts, open_requests, strict=True):
            assert await read_all(request) == list(range(start + 1, start + 51))
        drafted, accepted = drafted_and_accepted(open_requests)
        assert drafted == accepted > 50


@in_event_loop
async def test_a_draft_model_drafts_and_is_in_the_estimate(tiny_model):
    sized = planned(tiny_model, speculation={"draft_model": str(tiny_model)})
    async with running_engine(tiny_model, params=sized.params, worker=DRAFTING["worker"]) as engine:
        assert_estimate_is_exact(sized, engine)
        open_requests = [engine.run(job(words(30, seed), 60)) for seed in range(2)]
        for request in open_requests:
            await assert_same_reply(engine, replace(request.job, drafts=False), await read_all(request))
        drafted, accepted = drafted_and_accepted(open_requests)
        assert accepted > max(0.7 * drafted, 20)


@pytest.mark.parametrize("name", PAIRS)
@in_event_loop
async def test_each_kind_of_head_is_in_the_estimate_and_changes_no_reply_through_a_crash(name, tmp_path):
    pair = write_pair(name, tmp_path)
    sized = planned(pair.model, speculation=pair.speculation)
    assert sized.params.drafter == (name if pair.drafter else "mtp")
    async with running_engine(pair.model, params=sized.params, worker=DRAFTING["worker"]) as engine:
        assert_estimate_is_exact(sized, engine)
        request = engine.run(job(words(90, 1), 50, sampling=SPOKEN_SAMPLING))
        await until(lambda: len(request.reply) > 10)
        os.kill(engine.worker.pid, signal.SIGKILL)
        await assert_same_reply(engine, replace(request.job, drafts=False), await read_all(request))
        assert request.timings.accepted_tokens and engine.status().totals.restarts == 1


GEMMA, GPT_OSS = SHAPES["tiny-gemma4"], SHAPES["tiny-gpt-oss"]


@pytest.mark.parametrize(
    ("model", "drafter", "cause"),
    [
        (GPT_OSS, gemma_head_for(GEMMA), "cannot join its architecture, gemma4-assistant, to gpt-oss"),
        (SHAPES["tiny-window"], eagle_for(GPT_OSS), "cannot join its architecture, eagle3, to gemma3"),
        (GEMMA | {"embedding_length": 256}, gemma_head_for(GEMMA), "128 values, and the model's have 256"),
        (GEMMA | {"attention.key_length_swa": 128}, gemma_head_for(GEMMA), "heads are of another size"),
        (GPT_OSS, eagle_for(GPT_OSS | {"block_count": 24}), r"layers \[1, 12, 23\], and needs three of"),
        (GPT_OSS, eagle_for(GPT_OSS | {"vocab_size": 49_153}), "its vocabulary has 49,153 tokens"),
        (GPT_OSS, GPT_OSS | {"vocab_size": 32_000}, "its vocabulary has 32,000 tokens"),
    ],
)
def test_a_drafter_that_does_not_suit_its_model_is_refused_before_loading(model, drafter, cause, tmp_path):
    speculation = {"draft_model": str(write_shape(drafter, tmp_path / "drafter.gguf"))}
    with pytest.raises(ConfigError, match=f"drafter cannot draft for model: .*{cause}"):
        planned(write_shape(model, tmp_path / "model.gguf"), speculation=speculation)


@in_event_loop
async def test_a_draft_model_of_another_family_is_refused(tiny_dense, tmp_path):
    stranger = Vocabulary(added=tuple(f"<{number}>" for number in range(40)))
    target = write_shape("tiny-dense", tmp_path / "target.gguf", replace(stranger, control=("<extra>",)))
    draft = write_shape("tiny-dense", tmp_path / "draft.gguf", stranger)
    async with running_engine(target, draft_model=str(draft), wait=False) as engine:
        with pytest.raises(ConfigError, match="another vocabulary"):
            await engine.worker.wait_ready()


@in_event_loop
async def test_voice_prompts_and_chats_stay_warm_through_several_sleeps(tiny_model):
    system, chat = words(400, 1), words(200, 2)
    async with running_engine(tiny_model) as engine:
        await read_all(engine.run(job(system + words(12, 3), 4, "voice", "kitchen", branches=(400, 408))))
        for night in range(3):
            chat += tuple(await read_all(engine.run(job(chat, 8))))
            engine.sleep()
            await until(lambda: engine.worker.state == "sleeping")
            assert 0 < engine.status().pool.host_bytes <= engine.params.host_cache_bytes
            command = engine.run(
                job(system + words(12, night + 4), 4, "voice", "kitchen", branches=(400, 408))
            )
            chat += words(10, night)
            turn = engine.run(job(chat, 8))
            for request, cached_tokens in ((command, 400), (turn, len(chat) - 11)):
                await assert_same_reply(engine, request.job, await read_all(request))
                assert request.timings.cached_tokens >= cached_tokens
        assert engine.status().totals.restarts == 0
