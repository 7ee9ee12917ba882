"""What a scenario is written with: prompts of a given length, and replies to watch while they stream."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.peers.servers import Client
from homeserve.chat.requests import ChatRequest, Message, RawRequest
from homeserve.kinds.text.tokenizer.client import Tokenizer
from homeserve.loadgen.sample import PlannedRequest, Sample
from homeserve.loadgen.server import TimedReply
from homeserve.loadgen.text import TokenEstimator, prose
from homeserve.models.model_file import ModelFile
from homeserve.values.jobs import RequestClass
from tests.support.wire import chunks_of, deltas_of

_POLL_S = 0.1
"""Polling only decides when a scenario moves on. Times are taken as bytes arrive."""
_KEEP_WRITING = ". Write a very long story about this, in ten chapters."


class UnfitRunError(Exception):
    """The scenario did not happen as described, so its figures would be about something else."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise UnfitRunError(problem)


def now_s() -> float:
    return asyncio.get_running_loop().time()


async def measure_estimator(model: Path) -> TokenEstimator:
    """One estimator for all contenders, so that they get the very same text."""
    text = prose("ruler", 12_000)
    tokenizer = Tokenizer(ModelFile.read(model), context_tokens=4 * len(text))
    await tokenizer.start()
    try:
        bare = await tokenizer.prepare(RawRequest(text))
        framed = await tokenizer.prepare(ChatRequest((Message("user", text),)))
    finally:
        await tokenizer.close()
    tokens = len(bare.prompt.tokens)
    return TokenEstimator(len(text) / tokens, len(framed.prompt.tokens) - tokens)


@dataclass(slots=True)
class _KeptReply(TimedReply):
    received: bytearray = field(default_factory=bytearray)

    def feed(self, data: bytes, now_s: float) -> None:
        self.received += data
        TimedReply.feed(self, data, now_s)


class Reply:
    def __init__(self, client: Client, request: PlannedRequest, origin_s: float) -> None:
        self.request = request
        self.sent_at_s = now_s()
        self._stream = _KeptReply()
        self.task = asyncio.create_task(client.send(request, origin_s, self._stream))

    @property
    def sample(self) -> Sample | None:
        """None until it has ended."""
        return self.task.result() if self.task.done() else None

    @property
    def chunks(self) -> int:
        return len(self._stream.text_at_s)

    @property
    def text(self) -> str:
        """Once it has ended."""
        return "".join(deltas_of(self._events(), "content"))

    @property
    def accepted_tokens(self) -> int:
        """Once it has ended: how many of its tokens were drafts, by homeserve's name or llama-server's."""
        timings: dict[str, float] = next(
            (e["timings"] for e in reversed(self._events()) if "timings" in e), {}
        )
        return int(timings.get("accepted_tokens") or timings.get("draft_n_accepted") or 0)

    def _events(self) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = chunks_of(self._stream.received.decode(errors="replace"))[0]
        return events

    @property
    def first_token_s(self) -> float:
        require(self.chunks, f"a {self.request.name} reply held no text")
        return self._stream.text_at_s[0]

    def wrote_after(self, moment_s: float) -> bool:
        return self.chunks > 0 and self.sent_at_s + self._stream.text_at_s[-1] > moment_s

    def longest_pause_s(self, since_s: float) -> float:
        moments_s = (self.sent_at_s + at_s for at_s in self._stream.text_at_s)
        return max((end - start for start, end in itertools.pairwise(moments_s) if end > since_s), default=0)


class Stage:
    """One run against one server. The same `salt` gives every server the same requests."""

    def __init__(self, client: Client, estimator: TokenEstimator, salt: str) -> None:
        self.client = client
        self.estimator = estimator
        self.salt = salt
        self.replies: list[Reply] = []
        self._origin_s = now_s()
        self._numbers = itertools.count()

    def text(self, tokens: int) -> str:
        return self.estimator.text(f"{self.salt} {next(self._numbers)}", tokens)

    def request(
        self, request_class: RequestClass, prompt_tokens: int, reply_tokens: int, system: str = ""
    ) -> PlannedRequest:
        # The plea is for Ollama, which cannot be forced to go on. It comes last to keep prompts unique.
        plea = _KEEP_WRITING if reply_tokens > 32 and prompt_tokens > 20 else ""
        prompt = self.text(prompt_tokens - self.estimator.tokens(plea)) + plea
        messages = ({"role": "system", "content": system}, {"role": "user", "content": prompt})
        return PlannedRequest(
            messages if system else messages[1:],
            reply_tokens,
            request_class,
            name=request_class,
            seed=next(self._numbers),
        )

    def send(self, request: PlannedRequest) -> Reply:
        labelled = request if self.client.labels else replace(request, request_class=None)
        self.replies.append(Reply(self.client, labelled, self._origin_s))
        return self.replies[-1]

    async def until(self, condition: Callable[[Reply], object], *replies: Reply) -> None:
        """Until each of them meets the condition or has ended. Any request that fails spoils the run."""
        while not all(reply.sample or condition(reply) for reply in replies):
            await asyncio.sleep(_POLL_S)
        self.require_no_failure()

    async def finish(self, *replies: Reply) -> list[Sample]:
        return await asyncio.gather(*(reply.task for reply in replies))

    def require_no_failure(self) -> None:
        for sample in self.samples():
            require(sample.completed, f"a {sample.name} request failed: {sample.error}")

    def samples(self) -> list[Sample]:
        return [sample for reply in self.replies if (sample := reply.sample)]

    def drafted_share(self) -> float:
        """Of the tokens of the ended replies, the share that were accepted drafts."""
        accepted = sum(reply.accepted_tokens for reply in self.replies if reply.sample)
        return accepted / max(1, sum(sample.output_tokens or 0 for sample in self.samples()))

    async def hang_up(self) -> None:
        for reply in self.replies:
            reply.task.cancel()
        await asyncio.gather(*(reply.task for reply in self.replies), return_exceptions=True)
