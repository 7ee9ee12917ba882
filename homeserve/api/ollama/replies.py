"""Format a reply as Ollama's lines of JSON.

Its clients fail on a blank line, on a line without the reply's field, and on a fractional duration.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime

from homeserve.api.dialect import ChunkTemplate, Ending, ScoredText, encode, gather, logprob_entries
from homeserve.api.ollama import context
from homeserve.api.routing import Json
from homeserve.chat.events import Event, Reasoning, Text, ToolCall
from homeserve.values.errors import ContextExceededError, RequestError


def error_body(error: RequestError) -> Json:
    # Ollama's own words, which agents look for.
    phrase = " (the input length exceeds the context length)" * isinstance(error, ContextExceededError)
    return {"error": error.message + phrase, "code": error.code}


class _Lines(ABC):
    content_type = "application/x-ndjson"

    def __init__(self, request_id: str, served: str, *, asked_for: str, done_reason: str | None) -> None:
        self._head = {"model": asked_for or served, "created_at": timestamp(datetime.now(UTC))}
        self._done_reason = done_reason
        self._text = ChunkTemplate(self._line(ChunkTemplate.HOLE))
        self._thinking = ChunkTemplate(self._line("", ChunkTemplate.HOLE))

    @abstractmethod
    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json: ...

    def begin(self, prompt_tokens: int) -> str:
        return ""

    def event(self, event: Event) -> str:
        if isinstance(event, ScoredText):
            return self._line(event.text, **_logprobs([event]))
        if isinstance(event, Text):
            return self._text.fill(event.text)
        if isinstance(event, Reasoning):
            return self._thinking.fill(event.text)
        return self._line("", "", [event])

    def keep_alive(self) -> str:
        return self._text.fill("")

    def end(self, ending: Ending) -> str:
        return encode(self.whole((), ending)) + "\n"

    def failure(self, error: RequestError) -> str:
        return encode(error_body(error)) + "\n"

    def whole(self, events: Sequence[Event], ending: Ending) -> Json:
        return {
            **self._head,
            **self._content(*gather(events)),
            **_logprobs(events),
            "done": True,
            "done_reason": self._done_reason or ("length" if ending.reason == "length" else "stop"),
            "total_duration": _nanoseconds(ending.total_s),
            "load_duration": round(ending.load_s * 1e9),
            "prompt_eval_count": ending.prompt_tokens,
            "prompt_eval_cached_count": ending.timings.cached_tokens,
            "prompt_eval_duration": _nanoseconds(ending.timings.prefill_s),
            "eval_count": ending.output_tokens,
            "eval_duration": _nanoseconds(ending.timings.decode_s),
            "timings": ending.reported_timings(),
        }

    def _line(self, text: str, thinking: str = "", calls: Sequence[ToolCall] = (), **more: object) -> str:
        return encode({**self._head, **self._content(text, thinking, calls), **more, "done": False}) + "\n"


class ChatFormatter(_Lines):
    _calls = 0

    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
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
    def __init__(
        self,
        request_id: str,
        served: str,
        *,
        asked_for: str,
        done_reason: str | None,
        earlier: Sequence[str] = (),
    ) -> None:
        """`earlier` is the conversation as `context` holds it, ending with the question being answered."""
        super().__init__(request_id, served, asked_for=asked_for, done_reason=done_reason)
        self._earlier = earlier
        self._streamed: list[Event] = []

    def event(self, event: Event) -> str:
        self._streamed.append(event)
        return super().event(event)

    def whole(self, events: Sequence[Event], ending: Ending) -> Json:
        numbers = []
        if self._earlier:
            system, *turns = *self._earlier, gather(events or self._streamed)[0]
            numbers = context.pack([system, *turns[ending.dropped_messages // 2 * 2 :]])
        return super().whole(events, ending) | {"context": numbers}

    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        return {"response": text, "thinking": thinking} if thinking else {"response": text}


def _logprobs(events: Sequence[Event]) -> Json:
    return {"logprobs": entries} if (entries := logprob_entries(events)) else {}


def timestamp(moment: datetime) -> str:
    return moment.isoformat().replace("+00:00", "Z")


def _nanoseconds(duration_s: float) -> int:
    return max(round(duration_s * 1e9), 1)  # Clients divide by it.
