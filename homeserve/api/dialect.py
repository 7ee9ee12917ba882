"""What a dialect hands to the one path through the API for text, and what it gets back."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from homeserve.api.routing import Json
from homeserve.chat.events import Event, Reasoning, ReplyEnd, Text, ToolCall
from homeserve.chat.requests import TextRequest
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Sampling, Timings

# ASCII only: Ollama's Python client splits lines at U+2028 and U+0085 too.
encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True, slots=True)
class ApiRequest:
    """One request, in nobody's dialect."""

    request: TextRequest | None
    """None asks for no text, as when Ollama's clients load or unload a model."""
    model: str
    """The name that the client used. Any will do; it may end in a class."""
    sampling: Sampling
    max_tokens: int | None
    stream: bool
    formatter: "Callable[[str, str], Formatter]"
    """Given the request's id and the served model's name. It must pickle, as a class or a partial does."""


@dataclass(frozen=True, slots=True)
class Ending:
    reason: ReplyEnd
    prompt_tokens: int
    output_tokens: int
    total_s: float
    timings: Timings

    def reported_timings(self) -> Json:
        return {
            "queue_s": round(self.timings.queue_s, 6),
            "prefill_s": round(self.timings.prefill_s, 6),
            "decode_s": round(self.timings.decode_s, 6),
            "pauses": self.timings.pauses,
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

    def __init__(self, chunk_with_hole: str) -> None:
        # The last match: a model name, which comes first, is the client's own text.
        self._before, _, self._after = chunk_with_hole.rpartition(encode(self.HOLE))

    def around(self, text: str) -> str:
        return self._before + encode(text) + self._after


def gather(events: Sequence[Event]) -> tuple[str, str, list[ToolCall]]:
    """A whole reply's text, reasoning and tool calls."""
    return (
        "".join(event.text for event in events if isinstance(event, Text)),
        "".join(event.text for event in events if isinstance(event, Reasoning)),
        [event for event in events if isinstance(event, ToolCall)],
    )
