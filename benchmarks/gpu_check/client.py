"""Time requests to a daemon. Prompts are random token ids: exact in length, and new to every cache."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import httpx

from homeserve.status import DaemonStatus
from homeserve.values.errors import HomeserveError
from tests.support.shaped import SPACE_TOKEN


@dataclass(slots=True)
class Reply:
    sent_s: float = field(default_factory=time.monotonic)
    chunks_at_s: list[float] = field(default_factory=list)
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    cached_tokens: int = 0
    token_s: float = 0.0
    """The mean time between its tokens, by the daemon's clock."""

    @property
    def first_token_s(self) -> float:
        return self.chunks_at_s[0] - self.sent_s

    @property
    def longest_pause_s(self) -> float:
        return max((later - earlier for earlier, later in itertools.pairwise(self.chunks_at_s)), default=0)


class Client:
    def __init__(self, http: httpx.AsyncClient, vocabulary_size: int) -> None:
        self._http = http
        self._words = range(SPACE_TOKEN + 1, vocabulary_size)
        self._random = random.Random(0)
        self.fields: dict[str, object] = {}
        """Sent with every request."""
        self.drafts = False
        """A random model soon loops, so drafts would flatter every other figure."""

    def prompt(self, tokens: int) -> list[int]:
        return self._random.choices(self._words, k=tokens)

    async def status(self) -> DaemonStatus:
        return DaemonStatus.model_validate_json((await self._http.get("/status")).raise_for_status().content)

    async def ask(self, prompt: Sequence[int], reply_tokens: int = 1, reply: Reply | None = None) -> Reply:
        """Pass a `reply` to look at it while it arrives. Raises HomeserveError unless it comes whole."""
        reply = reply or Reply()
        body = {
            "prompt": prompt,
            "max_tokens": reply_tokens,
            "ignore_eos": True,
            "seed": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.fields,
        }
        headers = {"X-Homeserve-Class": "chat", "X-Homeserve-Speculation": "on" if self.drafts else "off"}
        async with self._http.stream("POST", "/v1/completions", json=body, headers=headers) as response:
            if response.is_error:
                raise HomeserveError(f"A request was refused: {(await response.aread()).decode()}")
            async for line in response.aiter_lines():
                if not line.startswith("data: {"):
                    continue
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise HomeserveError(f"A request failed: {chunk['error']['message']}")
                if not (usage := chunk.get("usage")):
                    reply.chunks_at_s.append(time.monotonic())
                    reply.begun.set()
                elif usage["completion_tokens"] == reply_tokens:
                    reply.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
                    reply.token_s = chunk["timings"]["decode_s"] / max(reply_tokens - 1, 1)
                    return reply
        raise HomeserveError(f"A reply ended short of its {reply_tokens} tokens.")

    async def ask_together(self, prompts: Sequence[Sequence[int]], reply_tokens: int) -> list[Reply]:
        async with asyncio.TaskGroup() as group:
            asked = [group.create_task(self.ask(prompt, reply_tokens)) for prompt in prompts]
        return [each.result() for each in asked]

    async def ask_beside_reader(self, prompt: Sequence[int], most_tokens: int) -> tuple[Reply, Reply]:
        """Return the prompt's reply, and another that was being written all the while."""
        reader = Reply()
        async with asyncio.TaskGroup() as group:
            reading = group.create_task(self.ask(self.prompt(8), most_tokens, reader))
            await reader.begun.wait()
            reply = await self.ask(prompt)
            reading.cancel()
        return reply, reader
