"""What the dialects of text generation share: a neutral request, a formatter's interface, helpers."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from homeserve.api.routing import Json
from homeserve.chat.events import Event, Reasoning, ReplyEnd, Text, ToolCall
from homeserve.chat.requests import TextRequest
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Timings, Token

# ASCII only: Ollama's Python client splits lines at U+2028 and U+0085 too.
encode = json.JSONEncoder(separators=(",", ":")).encode
EVENT_STREAM = "text/event-stream; charset=utf-8"

MakeFormatter = Callable[[str, str], "Formatter"]
"""Makes a formatter from a request id and a model name. It must be picklable, like a class or a partial."""
_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI sends


@dataclass(frozen=True, slots=True)
class ApiRequest:
    """A text request, independent of the dialect that it came in."""

    request: TextRequest | None
    """None asks for no text, as when Ollama's clients load or unload a model."""
    model: str
    """The model name as the client sent it. It may be unknown, or end in a class such as `:voice`."""
    sampling: Mapping[str, Any]
    """The fields of `Sampling` that the client has set."""
    max_tokens: int | None
    """None sets no limit. 0 only computes the prompt, to warm the cache."""
    stream: bool
    formatter: MakeFormatter
    truncate: bool | None = None
    """Whether a chat that is too long may lose its oldest turns. None leaves that to the key."""
    ignored: tuple[str, ...] = ()
    """The parts of the body that take no effect, to be listed in a response header."""
    line_deadline_s: float = 0.0
    """After decoding for this long, end the reply at the next line break. 0 sets no deadline."""
    unload: bool = False
    """Unload the model after the reply. If `request` is None, do so instead of loading it."""
    cleared: tuple[str, ...] = ()
    """Which of a preset's `stop` and `max_tokens` the request replaces, even if with nothing."""


@dataclass(frozen=True, slots=True)
class Ending:
    """Why a reply ended, with its token counts and timings."""

    reason: ReplyEnd
    prompt_tokens: int
    output_tokens: int
    total_s: float
    timings: Timings
    reasoning_tokens: int = 0
    stop_string: str | None = None
    dropped_messages: int = 0
    truncated: bool = False
    """Part of the request was left out: messages, or an editor's text."""
    context_tokens: int = 0
    load_s: float = 0.0
    """How long the request waited for its model to load."""

    def reported_timings(self) -> Json:
        """The reply's `timings`: our own fields, and llama-server's, from which apps show a speed."""
        computed_tokens = self.prompt_tokens - self.timings.cached_tokens
        return {
            "queue_s": round(self.timings.queue_s, 6),
            "prefill_s": round(self.timings.prefill_s, 6),
            "decode_s": round(self.timings.decode_s, 6),
            "pauses": self.timings.pauses,
            "drafted_tokens": self.timings.drafted_tokens,
            "accepted_tokens": self.timings.accepted_tokens,
            "draft_n": self.timings.drafted_tokens,
            "draft_n_accepted": self.timings.accepted_tokens,
            "cache_n": self.timings.cached_tokens,
            **_pace("prompt", computed_tokens, computed_tokens, self.timings.prefill_s),
            # The first token's time counts as prefill.
            **_pace("predicted", self.output_tokens, self.output_tokens - 1, self.timings.decode_s),
        }


def _pace(phase: str, tokens: int, timed_tokens: int, duration_s: float) -> Json:
    measured = timed_tokens > 0 and duration_s > 0
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": round(1000 * duration_s, 3),
        f"{phase}_per_token_ms": round(1000 * duration_s / timed_tokens, 3) if measured else 0.0,
        f"{phase}_per_second": round(timed_tokens / duration_s, 3) if measured else 0.0,
    }


class Formatter(Protocol):
    """Formats one reply in a dialect. `whole` gives an unstreamed body; the others, parts of a stream."""

    content_type: str

    def begin(self, prompt_tokens: int) -> str: ...

    def event(self, event: Event) -> str: ...

    def keep_alive(self) -> str: ...

    def end(self, ending: Ending) -> str: ...

    def failure(self, error: RequestError) -> str: ...

    def whole(self, events: Sequence[Event], ending: Ending) -> Json: ...


class ChunkTemplate:
    """A stream chunk that is JSON-encoded once, with placeholders to fill with each token's text."""

    HOLE = "\0hole\0"

    def __init__(self, chunk: str, holes: int = 1) -> None:
        # Split from the right: the model name comes first, and a client could put a placeholder in it.
        self._pieces = chunk.rsplit(encode(self.HOLE), holes)

    def fill(self, text: str) -> str:
        return encode(text).join(self._pieces)


def data_event(data: Json) -> str:
    return f"data: {encode(data)}\n\n"


def named_event(data: Json) -> str:
    return f"event: {data['type']}\n{data_event(data)}"


def runs(events: Sequence[Event]) -> list[list[Event]]:
    """Group a reply's events in order: each stretch of text or of reasoning, and each tool call."""
    found: list[list[Event]] = []
    for event in events:
        if found and any(
            isinstance(event, kind) and isinstance(found[-1][0], kind) for kind in (Text, Reasoning)
        ):
            found[-1].append(event)
        else:
            found.append([event])
    return found


def gather(events: Sequence[Event]) -> tuple[str, str, list[ToolCall]]:
    """Collect a reply's events into its text, its reasoning and its tool calls."""
    return (
        "".join(event.text for event in events if isinstance(event, Text)),
        "".join(event.text for event in events if isinstance(event, Reasoning)),
        [event for event in events if isinstance(event, ToolCall)],
    )


@dataclass(frozen=True, slots=True)
class ScoredText(Text):
    tokens: tuple[Token, ...]


def scored_tokens(events: Iterable[Event]) -> list[Token]:
    return [token for event in events if isinstance(event, ScoredText) for token in event.tokens]


def logprob_entries(events: Iterable[Event]) -> list[Json]:
    return [
        _logprob_entry(token) | {"top_logprobs": list(map(_logprob_entry, token.likeliest))}
        for token in scored_tokens(events)
    ]


def _logprob_entry(token: Token) -> Json:
    return {
        "token": token.piece.decode(errors="replace"),
        "logprob": max(_IMPOSSIBLE, token.logprob or 0.0),
        "bytes": list(token.piece),
    }
