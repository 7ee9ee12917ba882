"""Neutral events, worded as Ollama's lines of JSON.

Its clients fail on a blank line, on a line without the reply's field, and on a fractional duration.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime

from homeserve.api.dialect import Ending, Frame, encode, gather
from homeserve.api.routing import Json
from homeserve.chat.events import Event, Reasoning, Text, ToolCall
from homeserve.values.errors import RequestError


def error_body(error: RequestError) -> Json:
    return {"error": error.message, "code": error.code}


class _Lines(ABC):
    content_type = "application/x-ndjson"

    def __init__(self, request_id: str, served: str, *, asked_for: str, done_reason: str | None) -> None:
        self._head = {"model": asked_for or served, "created_at": timestamp(datetime.now(UTC))}
        self._done_reason = done_reason
        self._text = Frame(self._line(Frame.HOLE))
        self._thinking = Frame(self._line("", Frame.HOLE))

    @abstractmethod
    def _said(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json: ...

    def begin(self, prompt_tokens: int) -> str:
        return ""

    def event(self, event: Event) -> str:
        if isinstance(event, Text):
            return self._text.around(event.text)
        if isinstance(event, Reasoning):
            return self._thinking.around(event.text)
        return self._line("", "", [event])

    def keep_alive(self) -> str:
        return self._text.around("")

    def end(self, ending: Ending) -> str:
        return encode(self.whole((), ending)) + "\n"

    def failure(self, error: RequestError) -> str:
        return encode(error_body(error)) + "\n"

    def whole(self, events: Sequence[Event], ending: Ending) -> Json:
        return {
            **self._head,
            **self._said(*gather(events)),
            "done": True,
            "done_reason": self._done_reason or ("length" if ending.reason == "length" else "stop"),
            "total_duration": _nanoseconds(ending.total_s),
            "load_duration": 0,
            "prompt_eval_count": ending.prompt_tokens,
            "prompt_eval_cached_count": ending.timings.cached_tokens,
            "prompt_eval_duration": _nanoseconds(ending.timings.prefill_s),
            "eval_count": ending.output_tokens,
            "eval_duration": _nanoseconds(ending.timings.decode_s),
            "timings": ending.reported_timings(),
        }

    def _line(self, text: str, thinking: str = "", calls: Sequence[ToolCall] = ()) -> str:
        return encode({**self._head, **self._said(text, thinking, calls), "done": False}) + "\n"


class ChatFormatter(_Lines):
    _calls = 0

    def _said(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        message: Json = {"role": "assistant", "content": text}
        if thinking:
            message["thinking"] = thinking
        if calls:
            message["tool_calls"] = [
                {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
                for index, call in enumerate(calls, self._calls)
            ]
            self._calls += len(calls)
        return {"message": message}


class GenerateFormatter(_Lines):
    def _said(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        return {"response": text, "thinking": thinking} if thinking else {"response": text}


def timestamp(moment: datetime) -> str:
    return moment.isoformat().replace("+00:00", "Z")


def _nanoseconds(duration_s: float) -> int:
    return max(round(duration_s * 1e9), 1)  # Clients divide by it.
