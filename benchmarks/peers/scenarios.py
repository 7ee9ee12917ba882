"""The scenarios. Each checks that it happened as described, and returns once its figures are known."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.peers.stage import Reply, Stage, now_s, require
from homeserve.loadgen.metrics import peak_streams
from homeserve.loadgen.sample import PlannedRequest, Sample

Figures = dict[str, float]

CLIENTS = (1, 2, 4, 8)
MIX = ((30, 24), (120, 96), (60, 160), (200, 48))
"""Prompt and reply tokens."""
OVERFLOW_POOL_TOKENS = 1024
_STREAMING_CHUNKS = 4
_TEMPLATE_OPENING_TOKENS = 64
"""More than this from a cache, and a prompt was not unique."""


def _is_streaming(reply: Reply) -> bool:
    return reply.chunks >= _STREAMING_CHUNKS


def _has_begun(reply: Reply) -> bool:
    return reply.chunks > 0


def _require_cold_prompt(sample: Sample, tokens: int) -> None:
    read, cached = sample.prompt_tokens or 0, sample.cached_tokens or 0
    require(
        0.95 * tokens <= read <= 1.1 * tokens + _TEMPLATE_OPENING_TOKENS,
        f"a prompt of {tokens} tokens was read as {read}",
    )
    require(cached <= _TEMPLATE_OPENING_TOKENS, f"{cached} tokens of a new prompt came from a cache")


async def drain(stage: Stage, requests: Sequence[PlannedRequest], clients: int) -> int:
    """Each client sends the next request as its last one ends. Return how many tokens were written."""
    backlog, samples = iter(requests), list[Sample]()

    async def client() -> None:
        for request in backlog:
            samples.extend(await stage.finish(stage.send(request)))

    await asyncio.gather(*(client() for _ in range(clients)))
    stage.require_no_failure()
    written = sum(sample.output_tokens or 0 for sample in samples)
    asked = sum(request.max_tokens for request in requests)
    require(written == asked or not stage.client.knows_ignore_eos, f"it wrote {written} of {asked} tokens")
    return written


async def throughput(stage: Stage, clients: int, scale: float) -> Figures:
    """Two requests for each client, and the whole mix at least."""
    lengths = MIX * math.ceil(2 * clients / len(MIX))
    requests = [stage.request("chat", math.ceil(p * scale), math.ceil(r * scale)) for p, r in lengths]
    started_at_s = now_s()
    written = await drain(stage, requests, clients)
    window_s = now_s() - started_at_s
    return {
        "tokens_per_s": written / window_s,
        "tokens": written,
        "streams": peak_streams(stage.samples()),
        "drafted_share": stage.drafted_share(),  # high if forced replies repeat themselves
    }


async def document(stage: Stage) -> Figures:
    """Two chats are streaming, a 3,000-token document arrives, and half a second later a voice command."""
    chats = [stage.send(stage.request("chat", 30, 250)) for _ in range(2)]
    return (await interrupt(stage, chats, 3000))[1]


async def interrupt(stage: Stage, chats: list[Reply], letter_tokens: int) -> tuple[Reply, Figures]:
    """Once the chats stream, send a document, and half a second later a voice command."""
    letter_request, voice_request = stage.request("document", letter_tokens, 8), stage.request("voice", 30, 8)
    await stage.until(_is_streaming, *chats)
    letter = stage.send(letter_request)
    await asyncio.sleep(0.5)
    require(not any(chat.sample for chat in chats), "a chat ended before the document could hold it up")
    require(not letter.chunks, "the document was read before the voice command came")
    voice = stage.send(voice_request)
    letter_sample, _ = await stage.finish(letter, voice)
    ended_at_s = now_s()
    await stage.until(lambda chat: chat.wrote_after(ended_at_s), *chats)  # a pause counts once it is over
    _require_cold_prompt(letter_sample, letter_tokens)
    return letter, {
        "voice_first_token_s": voice.first_token_s,
        "longest_pause_s": max(chat.longest_pause_s(letter.sent_at_s) for chat in chats),
        "document_first_token_s": letter.first_token_s,
    }


async def deep(stage: Stage, scale: float) -> Figures:
    """Two chats 2,500 tokens deep are streaming; a 1,500-token document arrives, and then a voice command."""
    depth_tokens, letter_tokens = math.ceil(2500 * scale), math.ceil(1500 * scale)
    openings = [stage.request("chat", depth_tokens, 1) for _ in range(2)]
    for opening in openings:
        [sample] = await stage.finish(stage.send(opening))
        stage.require_no_failure()
        _require_cold_prompt(sample, depth_tokens)
    turns = [stage.request("chat", 30, 200) for _ in openings]
    answered = {"role": "assistant", "content": "I have read it."}
    chats = [
        stage.send(replace(turn, messages=(*opening.messages, answered, *turn.messages)))
        for opening, turn in zip(openings, turns, strict=True)
    ]
    letter, figures = await interrupt(stage, chats, letter_tokens)
    await stage.finish(*chats)
    stage.require_no_failure()
    return figures | {"done_s": now_s() - letter.sent_at_s}


async def busy(stage: Stage) -> Figures:
    """Four background jobs hold all slots, two more wait, and a voice command arrives."""
    holding = [stage.send(stage.request("background", 30, 250)) for _ in range(4)]
    await stage.until(_is_streaming, *holding)
    waiting = [stage.send(stage.request("background", 30, 250)) for _ in range(2)]
    await asyncio.sleep(0.3)
    require(not any(job.sample for job in holding), "a job left its slot before the voice command came")
    require(not any(job.chunks or job.sample for job in waiting), "the fifth and sixth jobs did not wait")
    voice = stage.send(stage.request("voice", 30, 8))
    await stage.until(_has_begun, voice)
    return {"voice_first_token_s": voice.first_token_s}


async def rooms(stage: Stage, scale: float) -> Figures:
    """A 1,200-token system prompt is used once, then by three voice commands at the same moment."""
    device_tokens = math.ceil(1200 * scale)
    devices = stage.text(device_tokens)
    first, *together = (stage.request("voice", 30, 8, system=devices) for _ in range(4))
    [earlier] = await stage.finish(stage.send(first))
    stage.require_no_failure()
    _require_cold_prompt(earlier, device_tokens + 30)
    voices = [stage.send(request) for request in together]
    await stage.until(_has_begun, *voices)
    return {"slowest_first_token_s": max(voice.first_token_s for voice in voices)}


async def overflow(stage: Stage) -> Figures:
    """Four requests of about 390 tokens each. Their prompts fit the pool together; their replies do not."""
    prompt_tokens, reply_tokens = 190 - stage.estimator.template_tokens, 200
    requests = [stage.request("chat", prompt_tokens, reply_tokens) for _ in range(4)]
    samples = await stage.finish(*map(stage.send, requests))
    whole = [sample for sample in samples if sample.completed and sample.output_tokens == reply_tokens]
    for sample in whole:
        _require_cold_prompt(sample, 190)
    return {"completed": len(whole)}
