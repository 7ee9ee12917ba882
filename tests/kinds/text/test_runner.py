"""Batching, sharing and pausing change no reply, on real dense, sliding-window and hybrid models.

The reference is the same job from an owner of its own, alone in the engine: it can reuse nothing.
llama.cpp rounds differently in batches of different shapes, so two tokens that are all but tied may swap.
"""

import asyncio
import math

import pytest
from llguidance import LLMatcher

from homeserve.values.engine import Placement
from homeserve.values.errors import HomeserveError, NoGpuError, RequestError
from homeserve.values.jobs import Sampling
from tests.support.engine import (
    assert_same_reply,
    in_event_loop,
    job,
    read_all,
    running_engine,
    solo,
    until,
    words,
)
from tests.support.shaped import Vocabulary, write_shape


async def assert_solo_replies(engine, open_requests):
    replies = await asyncio.gather(*map(read_all, open_requests))
    for request, reply in zip(open_requests, replies, strict=True):
        assert len(reply) == request.job.max_tokens
        await assert_same_reply(engine, request.job, reply)
    assert engine.status().totals.restarts == 0
    return replies


@in_event_loop
async def test_overlapping_requests_share_steps(tiny_model):
    async with running_engine(tiny_model, slots=4) as engine:
        open_requests = [engine.run(job(words(40 + 50 * n, n), reply=60)) for n in range(4)]
        await until(lambda: all(request.finish_reason for request in open_requests))
        assert max(len(step.work) for step in engine.status().steps) == 4
        replies = await assert_solo_replies(engine, open_requests)
        assert len({tuple(reply) for reply in replies}) == 4


@pytest.mark.parametrize("sequences", [1, 3], ids=["from host RAM", "in place"])
@in_event_loop
async def test_follow_ups_and_edits_reuse_the_cache(tiny_model, sequences):
    async with running_engine(tiny_model, slots=1, sequences=sequences) as engine:
        first = words(300, 1)
        reply = await read_all(engine.run(job(first, branches=(200, 295))))
        await read_all(engine.run(job(words(100, 2))))
        turns = [
            (*first, *reply, *words(30, 3)),  # the next turn
            (*first[:297], *words(60, 4)),  # the reply was rewritten, as when thinking is dropped
            (*first[:230], *words(60, 5)),  # an earlier message was edited, far outside any window
        ]
        open_requests = [engine.run(job(turn, branches=(200, len(turn) - 5))) for turn in turns]
        await assert_solo_replies(engine, open_requests)
        cached = [request.timings.cached_tokens for request in open_requests]
        assert cached[0] == 300 + len(reply) - 1 and cached[1] >= 295 and cached[2] >= 200


@in_event_loop
async def test_requests_arriving_together_share_their_prefix(tiny_model):
    async with running_engine(tiny_model, slots=3, sequences=3, pool_tokens=1024) as engine:
        system = words(500, 1)
        open_requests = [engine.run(job(system + words(20, n + 2), 100, branches=(500,))) for n in range(3)]
        await assert_solo_replies(engine, open_requests)
        assert sorted(request.timings.cached_tokens for request in open_requests) == [0, 500, 500]
        assert engine.status().totals.pauses == 0  # three private copies would not have fitted


@pytest.mark.parametrize("host_cache_bytes", [2**26, 0], ids=["saved", "recomputed"])
@in_event_loop
async def test_a_full_pool_pauses_and_resumes(tiny_model, host_cache_bytes):
    limits = {"slots": 4, "context_tokens": 512, "pool_tokens": 512, "host_cache_bytes": host_cache_bytes}
    async with running_engine(tiny_model, **limits) as engine:
        open_requests = [engine.run(job(words(90, n), reply=80)) for n in range(4)]
        await assert_solo_replies(engine, open_requests)
        assert any(request.timings.pauses for request in open_requests)


@in_event_loop
async def test_an_edit_is_right_after_the_window_has_been_overwritten(tiny_window):
    async with running_engine(tiny_window, slots=1, sequences=1, step_tokens=64) as engine:
        first = words(700, 1)
        await read_all(engine.run(job(first, branches=(200,))))
        edited = engine.run(job(first[:200] + words(3, 2), branches=(200,)))
        await assert_solo_replies(engine, [edited])
        assert edited.timings.cached_tokens == 200


@in_event_loop
async def test_windows_of_a_shared_prompt_do_not_overrun_a_small_pool(tiny_window):
    async with running_engine(tiny_window, context_tokens=256, pool_tokens=256, sequences=8) as engine:
        for n in range(10):
            command = engine.run(job(words(100, 0) + words(12, n + 1), 4, "voice", branches=(100, 108)))
            await read_all(command)
            assert command.timings.cached_tokens >= (100 if n else 0)
        assert engine.status().totals.pauses == 0


@in_event_loop
async def test_a_paused_request_keeps_its_sampler_and_its_place_in_the_grammar(tiny_dense):
    async with running_engine(tiny_dense, slots=1, sequences=1) as engine:
        grammar = LLMatcher.grammar_from_regex("([a-z][0-9]){450}")
        tags = engine.run(job(words(20, 1), 1000, "background", sampling=Sampling(seed=5), grammar=grammar))
        await until(lambda: tags.phase == "decode")
        await read_all(engine.run(job(words(20, 2), 4, "voice")))
        reply = await read_all(tags)
        assert reply == await solo(engine, tags.job)
        assert (tags.timings.pauses, tags.finish_reason, len(reply)) == (1, "stop", 901)


@in_event_loop
async def test_a_bad_grammar_fails_only_its_own_request(tiny_dense):
    async with running_engine(tiny_dense) as engine:
        good, bad = (
            engine.run(job(words(20, 1))),
            engine.run(job(words(20, 2), grammar="start: missing")),
        )
        with pytest.raises(RequestError, match="cannot go on"):
            await read_all(bad)
        await assert_solo_replies(engine, [good])


@in_event_loop
async def test_an_expected_gpu_is_never_replaced_by_the_cpu(tiny_dense):
    placement = Placement(gpu=True, cards=("no-such-card",))
    async with running_engine(tiny_dense, placement=placement, wait=False) as engine:
        with pytest.raises(NoGpuError, match="device: cpu"):
            await engine.worker.wait_ready()
        assert not engine.worker.serving


@in_event_loop
async def test_more_sequences_than_llama_cpp_grants_is_a_refusal(tiny_dense):
    async with running_engine(tiny_dense, sequences=300, wait=False) as engine:
        with pytest.raises(HomeserveError, match="n_seq_max"):
            await engine.worker.wait_ready()


@in_event_loop
async def test_log_probabilities_are_the_models_own(tiny_dense):
    async with running_engine(tiny_dense) as engine:
        sampling = Sampling(temperature=0, logit_bias=((77, 100),), logprobs=200)
        request = engine.run(job(words(20, 1), 2, sampling=sampling))
        assert await read_all(request) == [77, 77]
        for token in request.reply:
            logprobs = [other.logprob for other in token.likeliest]
            assert logprobs == sorted(logprobs, reverse=True) and token.logprob < logprobs[0] < -1
            assert 0.9 < sum(map(math.exp, logprobs)) <= 1


@in_event_loop
async def test_tokens_that_the_file_suppresses_are_never_written(tiny_dense, tmp_path):
    favoured = job(
        words(20, 1), 12, sampling=Sampling(seed=1, logit_bias=((70, 50.0), (71, 50.0), (72, 20.0)))
    )
    suppressing = write_shape(
        "tiny-dense", tmp_path / "m.gguf", Vocabulary(), metadata={"tokenizer.ggml.suppress_tokens": [70, 71]}
    )
    for model, written in ((tiny_dense, {70, 71}), (suppressing, {72})):
        async with running_engine(model) as engine:
            assert set(await read_all(engine.run(favoured))) == written
