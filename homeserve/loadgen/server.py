"""A client for any OpenAI-compatible server that times each request."""

import asyncio
import itertools
from dataclasses import dataclass, field
from typing import Any, Self

import httpx
from pydantic import ValidationError

from homeserve.client import Endpoint
from homeserve.client.chat_stream import BrokenStreamError, ChunkReader, ChunkTimings, ChunkUsage
from homeserve.client.endpoint import describe_error
from homeserve.loadgen.sample import PlannedRequest, Sample, SampleOutcome
from homeserve.status import DaemonStatus
from homeserve.values.errors import UsageError
from homeserve.values.jobs import REQUEST_CLASSES

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")
REQUEST_TIMEOUT_S = 300.0
_QUERY_TIMEOUT_S = 10.0
_CLASS_SUFFIXES = tuple(f":{name}" for name in REQUEST_CLASSES)
_REFUSALS = frozenset({400, 413, 422, 429, 503})


@dataclass(slots=True)
class TimedReply:
    """Parses one streamed reply, and records when each piece of its text arrived."""

    text_at_s: list[float] = field(default_factory=list)
    finished_at_s: float | None = None
    finish_reason: str | None = None
    usage: ChunkUsage = field(default_factory=ChunkUsage)
    timings: ChunkTimings = field(default_factory=ChunkTimings)
    _reader: ChunkReader = field(default_factory=ChunkReader)

    def feed(self, data: bytes, now_s: float) -> None:
        """Parse more of the stream, which arrived at `now_s`. Raise BrokenStreamError if it is bad."""
        for chunk in self._reader.feed(data):
            self.usage = chunk.usage or self.usage
            self.timings = chunk.timings or self.timings
            for choice in chunk.choices or ():
                if choice.delta and any(choice.delta.get(name) for name in _TEXT_FIELDS):
                    self.text_at_s.append(now_s)
                if choice.finish_reason:
                    self.finish_reason, self.finished_at_s = choice.finish_reason, now_s


class Server:
    """An HTTP client for the server under test. Use it with `async with`."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        model: str = "",
        timeout_s: float = REQUEST_TIMEOUT_S,
        *,
        drafts: bool = False,
    ) -> None:
        self._endpoint = Endpoint.remote(url.strip().rstrip("/").removesuffix("/chat/completions"), api_key)
        self.address = str(self._endpoint)
        """The server's address without any key, so it is safe to print."""
        self.model = model
        self.timeout_s = timeout_s
        self.knows_ignore_eos = True
        self._http = self._endpoint.async_client(timeout_s=None)
        # A fresh connection each time, so that none is closed as idle just as a request takes it.
        self._http.headers["Connection"] = "close"
        if not drafts:  # Replies forced past their end repeat themselves, which would flatter drafts.
            self._http.headers["X-Homeserve-Speculation"] = "off"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._http.aclose()

    async def connect(self) -> None:
        """Check that the server answers, and look up its model's name unless one was given."""
        with self._endpoint.translating_errors():
            response = await self._http.get("/v1/models", timeout=_QUERY_TIMEOUT_S)
        if response.status_code in (401, 403):
            self._endpoint.check(response)
        if self.model:
            return
        names = [name for name in _model_names(response) if not name.endswith(_CLASS_SUFFIXES)]
        if len(names) > 1 and await self.status() is None:  # homeserve has a default model
            raise UsageError(
                f"{self.address} offers {len(names)} models. Choose one with --model: "
                f"{', '.join(names[:12])}."
            )
        self.model = names[0] if names else "default"

    async def status(self) -> DaemonStatus | None:
        """Fetch `/status`. Return None if the server is not homeserve, or the key may not read it."""
        try:
            response = await self._http.get("/status", timeout=_QUERY_TIMEOUT_S)
            return DaemonStatus.model_validate_json(response.content)
        except (httpx.HTTPError, ValidationError):
            return None

    async def send(
        self, request: PlannedRequest, origin_s: float | None = None, stream: TimedReply | None = None
    ) -> Sample:
        """Send one request and time its reply. A failure is recorded in the sample, not raised.

        `sent_s` counts from `origin_s`, on the loop's clock. Pass a `stream` to watch the reply arrive.
        """
        stream, status = stream or TimedReply(), None
        outcome: SampleOutcome = "failed"
        headers = {"X-Homeserve-Class": request.request_class} if request.request_class else {}
        clock = asyncio.get_running_loop().time
        sent_s = clock()
        try:
            async with (
                asyncio.timeout(self.timeout_s),
                self._http.stream(
                    "POST", "/v1/chat/completions", json=self._body(request), headers=headers
                ) as response,
            ):
                status = response.status_code
                if status == 200:
                    async for data in response.aiter_bytes():
                        stream.feed(data, clock() - sent_s)
                    error = "" if stream.finish_reason else "The stream ended before the reply was finished."
                else:
                    await response.aread()
                    outcome, error = "rejected" if status in _REFUSALS else "failed", _error_message(response)
        except TimeoutError:
            outcome, error = "timed_out", f"No complete reply within {self.timeout_s:g} s."
        except httpx.HTTPError as problem:
            error = f"The connection broke: {str(problem).rstrip('.') or type(problem).__name__}."
        except BrokenStreamError as problem:
            error = str(problem)
        ended_s = clock() - sent_s if error or stream.finished_at_s is None else stream.finished_at_s
        details = stream.usage.prompt_tokens_details
        return Sample(
            name=request.name,
            request_class=request.request_class or "chat",
            outcome=outcome if error else "completed",
            status=status,
            error=error,
            sent_s=0 if origin_s is None else sent_s - origin_s,
            # A reply may hold no text at all, such as a lone end token. It then arrives all at once.
            ttft_s=stream.text_at_s[0] if stream.text_at_s else stream.finished_at_s,
            itl_s=[later - earlier for earlier, later in itertools.pairwise(stream.text_at_s)],
            completion_s=ended_s,
            finish_reason=stream.finish_reason,
            prompt_tokens=stream.usage.prompt_tokens,
            cached_tokens=details.cached_tokens if details else None,
            output_tokens=stream.usage.completion_tokens,
            queue_s=stream.timings.queue_s,
            pauses=stream.timings.pauses,
        )

    def _body(self, request: PlannedRequest) -> dict[str, Any]:
        return {
            "model": self.model or "default",
            "messages": request.messages,
            "max_tokens": request.max_tokens,
            "temperature": 0.8,
            "seed": request.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            **({"ignore_eos": True} if request.ignore_eos and self.knows_ignore_eos else {}),
        }


def _error_message(response: httpx.Response) -> str:
    try:
        return describe_error(response.json()) or f"HTTP {response.status_code}."
    except ValueError:
        return f"HTTP {response.status_code} {response.reason_phrase}."


def _model_names(response: httpx.Response) -> list[str]:
    try:
        return [model["id"] for model in response.json()["data"] if model["id"].isprintable()]
    except (ValueError, LookupError, TypeError, AttributeError):
        return []
