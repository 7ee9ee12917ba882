"""Read a streamed chat completion, from any server that speaks OpenAI's API."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from homeserve.client.endpoint import describe_error
from homeserve.values.errors import HomeserveError


class BrokenStreamError(HomeserveError):
    """The stream carried an error, or something that is no chat completion. The message is safe to print."""


class ChunkChoice(BaseModel):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _PromptDetails(BaseModel):
    cached_tokens: int | None = None


class ChunkUsage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class ChunkTimings(BaseModel):
    """The queue time and pauses that homeserve reports. llama-server's `timings` has other fields."""

    queue_s: float | None = None
    pauses: int | None = None


class ChatChunk(BaseModel):
    choices: list[ChunkChoice] | None = None
    usage: ChunkUsage | None = None
    timings: ChunkTimings | None = None
    error: Any = None


class ChunkReader:
    """Parses server-sent events into chat chunks, however the bytes are split."""

    def __init__(self) -> None:
        self.done = False
        """The stream has sent `[DONE]`."""
        self._unfinished_line = b""

    def feed(self, data: bytes) -> Iterator[ChatChunk]:
        """Yield the chunks that these bytes complete. Raises BrokenStreamError on an error or a bad chunk."""
        # Split as bytes: text splitters also break at U+2028, which a model may write inside a JSON string.
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            name, _, value = line.partition(b":")
            if name != b"data" or not (event := value.strip()):
                continue
            if event == b"[DONE]":
                self.done = True
            else:
                yield _parse(event.decode(errors="replace"))


def _parse(event: str) -> ChatChunk:
    try:
        chunk = ChatChunk.model_validate_json(event)
    except ValidationError:
        raise BrokenStreamError(f"The server sent no chat chunk: {describe_error(event)}") from None
    if chunk.error:
        raise BrokenStreamError(describe_error(chunk.error) or "The stream carried an error.")
    return chunk
