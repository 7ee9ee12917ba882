"""Read one streamed chat completion, noting when its text arrived."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from homeserve.values.text import inert

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


class BrokenStreamError(Exception):
    """The stream carried an error, or something that is no chat completion."""


class _Choice(BaseModel):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _PromptDetails(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(BaseModel):
    """homeserve's addition. llama-server sends an object of the same name with other fields."""

    queue_s: float | None = None
    pauses: int | None = None


class _Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None


def describe_error(error: object) -> str:
    """The message in an OpenAI or Ollama error body, safe to print on a terminal."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return inert(str(error)[:300]).strip()


@dataclass(slots=True)
class TimedReply:
    text_at_s: list[float] = field(default_factory=list)
    finished_at_s: float | None = None
    finish_reason: str | None = None
    usage: _Usage = field(default_factory=_Usage)
    timings: _Timings = field(default_factory=_Timings)
    _unfinished_line: bytes = b""

    def feed(self, data: bytes, now_s: float) -> None:
        # Split as bytes: text splitters also break at U+2028, which a model may write inside a JSON string.
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            name, _, value = line.partition(b":")
            if name == b"data" and value.strip() not in (b"", b"[DONE]"):
                self._take(value.decode(errors="replace"), now_s)

    def _take(self, event: str, now_s: float) -> None:
        try:
            chunk = _Chunk.model_validate_json(event)
        except ValidationError:
            raise BrokenStreamError(f"The server sent no chat chunk: {describe_error(event)}") from None
        if chunk.error:
            raise BrokenStreamError(describe_error(chunk.error))
        self.usage = chunk.usage or self.usage
        self.timings = chunk.timings or self.timings
        for choice in chunk.choices or ():
            if choice.delta and any(choice.delta.get(name) for name in _TEXT_FIELDS):
                self.text_at_s.append(now_s)
            if choice.finish_reason:
                self.finish_reason, self.finished_at_s = choice.finish_reason, now_s
