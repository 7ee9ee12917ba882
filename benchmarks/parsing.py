"""How long parsing a reply and trimming a long chat take, and whether slow work holds up a short request.

python -m benchmarks.parsing [MODEL]
"""

import asyncio
import statistics
import sys
import time

from homeserve.chat.reply import ReplyFormat, ReplyParser
from homeserve.chat.requests import ChatRequest, Message, RawRequest
from homeserve.chat.syntaxes.hermes import Hermes
from homeserve.chat.thinking import THINK
from homeserve.kinds.text.tokenizer.client import Tokenizer
from homeserve.models.locate import fetch_model
from homeserve.models.model_file import ModelFile
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Token

DEVICES = "".join(f"- names: Lamp {n}\n  domain: light\n  areas: Room {n}\n" for n in range(200))
VOICE = ChatRequest((Message("system", DEVICES), Message("user", "Switch on the porch light.")))
LONG_CHAT = tuple(
    Message(role, f"Turn {n}: " + "The quick brown fox. " * 10)
    for n in range(5000)
    for role in ("user", "assistant")
)[:-1]
SLOW_WORK = {
    "nothing else": None,
    "8 MB prompts": ChatRequest((Message("user", "The quick brown fox. " * 380_000),)),
    "3,000-property schemas": RawRequest(
        "Go.", schema={"properties": {f"key{n}": {"type": "integer", "maximum": n} for n in range(3000)}}
    ),
}


def parse_s(opening: bytes, tokens: int) -> float:
    parser = ReplyParser(ReplyFormat(stop=("==fin==",), thought=THINK, syntax=Hermes(), tools={"note": {}}))
    parser.feed([Token(0, opening)])
    started = time.perf_counter()
    for _ in range(tokens):
        parser.feed([Token(0, b" word")])
    return time.perf_counter() - started


async def repeat(tokenizer: Tokenizer, request: ChatRequest | RawRequest | None) -> None:
    while request:
        try:
            await tokenizer.prepare(request)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise


async def measure_tokenizer(model: str) -> None:
    tokenizer = Tokenizer(ModelFile.read(fetch_model(model)), 8192)
    await tokenizer.start()
    print(f"Preparing a voice prompt of {len((await tokenizer.prepare(VOICE)).prompt.tokens):,} tokens")
    for label, request in SLOW_WORK.items():
        load = asyncio.create_task(repeat(tokenizer, request))
        times_ms, end = [], time.perf_counter() + 4
        while (started := time.perf_counter()) < end:
            await tokenizer.prepare(VOICE)
            times_ms.append(1000 * (time.perf_counter() - started))
            await asyncio.sleep(0.02)
        if load.done():
            load.result()
        load.cancel()
        print(f"  beside {label}: median {statistics.median(times_ms):.0f} ms, worst {max(times_ms):.0f} ms")
    request = ChatRequest(LONG_CHAT, truncate=True)
    for _ in range(2):  # The first starts the child for long prompts.
        started = time.perf_counter()
        prepared = await tokenizer.prepare(request)
    print(
        f"Dropping {prepared.dropped_messages:,} of {len(LONG_CHAT):,} messages: "
        f"{1000 * (time.perf_counter() - started):.0f} ms"
    )
    await tokenizer.close()


if __name__ == "__main__":
    for kind, opening in (("text", b""), ("call", b'<tool_call>{"name": "note", "arguments": {"text": "')):
        for tokens in (1_000, 100_000):
            print(
                f"Parsing {tokens:,} tokens of {kind}: {1e6 * parse_s(opening, tokens) / tokens:.1f} µs each"
            )
    asyncio.run(measure_tokenizer(sys.argv[1] if len(sys.argv) > 1 else "starter"))
