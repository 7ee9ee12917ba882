"""Format a reply as llama-server's `/completion` and `/infill` do."""

from collections.abc import Sequence

from homeserve.api.dialect import EVENT_STREAM, ChunkTemplate, Ending, data_event, gather
from homeserve.api.openai import replies as openai
from homeserve.api.routing import Json
from homeserve.chat.events import Event, Text
from homeserve.values.errors import ContextExceededError, RequestError


def error_body(error: RequestError) -> Json:
    body = openai.error_body(error)
    if isinstance(error, ContextExceededError):
        message = (
            f"request ({error.prompt_tokens} tokens) exceeds the available context size "
            f"({error.context_tokens} tokens). {error.WAY_OUT}"
        )
        body["error"] |= {"type": "exceed_context_size_error", "message": message}
    return body


class ContentFormatter:
    content_type = EVENT_STREAM

    def __init__(self, request_id: str, model_name: str, wanted: Sequence[str] = ()) -> None:
        """`wanted` narrows the reply to these paths, such as `timings/prompt_n`, which become its keys."""
        self._model_name, self._wanted = model_name, wanted
        self._text = ChunkTemplate(data_event({"content": ChunkTemplate.HOLE, "index": 0, "stop": False}))

    def begin(self, prompt_tokens: int) -> str:
        return ""

    def event(self, event: Event) -> str:
        return self._text.fill(event.text) if isinstance(event, Text) else ""

    def keep_alive(self) -> str:
        return ":\n\n"

    def end(self, ending: Ending) -> str:
        return data_event(self.whole((), ending))

    def failure(self, error: RequestError) -> str:
        return data_event(error_body(error))

    def whole(self, events: Sequence[Event], ending: Ending) -> Json:
        reply = {
            "content": gather(events)[0],
            "index": 0,
            "model": self._model_name,
            "stop": True,
            "stop_type": "word" if ending.stop_string else "limit" if ending.reason == "length" else "eos",
            "stopping_word": ending.stop_string or "",
            "truncated": ending.truncated,
            "tokens_evaluated": ending.prompt_tokens,
            "tokens_predicted": ending.output_tokens,
            "tokens_cached": ending.prompt_tokens + ending.output_tokens,  # what the cache holds now
            "generation_settings": {"n_ctx": ending.context_tokens},
            "timings": ending.reported_timings(),
        }
        nested = {
            f"{name}/{key}": value
            for name, fields in reply.items()
            if isinstance(fields, dict)
            for key, value in fields.items()
        }
        offered = reply | nested
        return {path: offered[path] for path in self._wanted if path in offered} if self._wanted else reply
