"""What a dialect hands to the one path through the API for text, and what it gets back."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from homeserve.api.routing import Json
from homeserve.chat.events import Event, Reasoning, ReplyEnd, Text, ToolCall
from homeserve.chat.requests import TextRequest
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Timings

# ASCII only: Ollama's Python client splits lines at U+2028 and U+0085 too.
encode = json.JSONEncoder(separators=(",", ":")).encode
EVENT_STREAM = "text/event-stream; charset=utf-8"

MakeFormatter = Callable[[str, str], "Formatter"]
"""Given the request's id and the served model's name. It must pickle, as a class or a partial does."""


@dataclass(frozen=True, slots=True)
class ApiRequest:
    """One request, in nobody's dialect."""

    request: TextRequest | None
    """None asks for no text, as when Ollama's clients load or unload a model."""
    model: str
    """The name that the client used. Any will do; it may end in a class."""
    sampling: Mapping[str, Any]
    """The fields of `Sampling` that the client has set."""
    max_tokens: int | None
    """0 only fills the cache."""
    stream: bool
    formatter: MakeFormatter
    truncate: bool | None = None
    """Whether a chat that is too long may lose its oldest turns. None leaves that to the key."""
    ignored: tuple[str, ...] = ()
    """What the client asked for and does not get, where the reply is sound without it."""
    line_deadline_s: float = 0.0
    """Once it has been writing for this long, the reply ends with its line. 0 sets no deadline."""
    unload: bool = False
    """With no request: unload the model, where otherwise it is loaded."""


@dataclass(frozen=True, slots=True)
class Ending:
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
    """How long it waited for a model that was not loaded."""

    def reported_timings(self) -> Json:
        """Ours, then llama-server's, from which apps show a speed."""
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
            # The first token comes with the prompt.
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
    """Words one reply. All but `whole` give the next part of a stream."""

    content_type: str

    def begin(self, prompt_tokens: int) -> str: ...

    def event(self, event: Event) -> str: ...

    def keep_alive(self) -> str: ...

    def end(self, ending: Ending) -> str: ...

    def failure(self, error: RequestError) -> str: ...

    def whole(self, events: Sequence[Event], ending: Ending) -> Json: ...


class Frame:
    """A chunk that is encoded once for a reply, leaving a hole for each token's text."""

    HOLE = "\0hole\0"

    def __init__(self, chunk: str, holes: int = 1) -> None:
        # The last matches: a model name, which comes first, is the client's own text.
        self._pieces = chunk.rsplit(encode(self.HOLE), holes)

    def around(self, text: str) -> str:
        return encode(text).join(self._pieces)


def data_event(data: Json) -> str:
    return f"data: {encode(data)}\n\n"


def named_event(data: Json) -> str:
    return f"event: {data['type']}\n{data_event(data)}"


def runs(events: Sequence[Event]) -> list[list[Event]]:
    """A whole reply's parts in order: each stretch of text or of reasoning, and each call."""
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
    """A whole reply's text, reasoning and tool calls."""
    return (
        "".join(event.text for event in events if isinstance(event, Text)),
        "".join(event.text for event in events if isinstance(event, Reasoning)),
        [event for event in events if isinstance(event, ToolCall)],
    )
