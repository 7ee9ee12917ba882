"""Neutral events, worded as OpenAI's replies and server-sent events."""

import json
import time
from collections.abc import Sequence

from homeserve.api.dialect import Ending, Frame, encode, gather
from homeserve.api.routing import Json
from homeserve.chat.events import Event, Reasoning, Text, ToolCall
from homeserve.values.errors import RequestError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


class _EventStream:
    content_type = "text/event-stream; charset=utf-8"

    def __init__(self, reply_id: str, chunk_object: str, model_name: str, include_usage: bool) -> None:
        self._head = {
            "id": reply_id,
            "object": chunk_object,
            "created": int(time.time()),
            "model": model_name,
        }
        self._include_usage = include_usage

    def begin(self, prompt_tokens: int) -> str:
        return ""

    def keep_alive(self) -> str:
        return ":\n\n"  # A comment with text in it interrupts Continue's reader.

    def failure(self, error: RequestError) -> str:
        return _data(error_body(error))

    def _chunk(self, **choice: object) -> str:
        return _data({**self._head, "choices": [_choice(None, choice)]})

    def _last_chunks(self, ending: Ending, **choice: object) -> str:
        head = {**self._head, "timings": ending.reported_timings()}
        chunks = _data({**head, "choices": [_choice(ending.reason, choice)]})
        if self._include_usage:
            chunks += _data({**head, "choices": [], "usage": _usage(ending)})
        return chunks + "data: [DONE]\n\n"

    def _whole(self, ending: Ending, **choice: object) -> Json:
        return {
            **self._head,
            "choices": [_choice(ending.reason, choice)],
            "usage": _usage(ending),
            "timings": ending.reported_timings(),
        }


class ChatFormatter(_EventStream):
    def __init__(self, request_id: str, model_name: str, include_usage: bool) -> None:
        super().__init__(f"chatcmpl-{request_id}", "chat.completion.chunk", model_name, include_usage)
        self._text = Frame(self._chunk(delta={"content": Frame.HOLE}))
        self._reasoning = Frame(self._chunk(delta={"reasoning_content": Frame.HOLE}))
        self._calls = 0
        # Held for the first event, so that no client takes it for the first token.
        self._opening = self._chunk(delta={"role": "assistant", "content": ""})

    def event(self, event: Event) -> str:
        opening, self._opening = self._opening, ""
        if isinstance(event, Text):
            return opening + self._text.around(event.text)
        if isinstance(event, Reasoning):
            return opening + self._reasoning.around(event.text)
        self._calls += 1
        return opening + self._chunk(delta={"tool_calls": [{"index": self._calls - 1, **_tool_call(event)}]})

    def end(self, ending: Ending) -> str:
        return self._opening + self._last_chunks(ending, delta={})

    def whole(self, events: Sequence[Event], ending: Ending) -> Json:
        text, reasoning, calls = gather(events)
        message: Json = {"role": "assistant", "content": text}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message |= {"content": text or None, "tool_calls": [_tool_call(call) for call in calls]}
        return {**self._whole(ending, message=message), "object": "chat.completion"}


class CompletionFormatter(_EventStream):
    def __init__(self, request_id: str, model_name: str, include_usage: bool) -> None:
        super().__init__(f"cmpl-{request_id}", "text_completion", model_name, include_usage)
        self._text = Frame(self._chunk(text=Frame.HOLE))

    def event(self, event: Event) -> str:
        return self._text.around(event.text) if isinstance(event, Text) else ""

    def end(self, ending: Ending) -> str:
        return self._last_chunks(ending, text="")

    def whole(self, events: Sequence[Event], ending: Ending) -> Json:
        return self._whole(ending, text=gather(events)[0])


def _data(chunk: Json) -> str:
    return f"data: {encode(chunk)}\n\n"


def _choice(finish_reason: str | None, fields: Json) -> Json:
    return {"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason}


def _tool_call(call: ToolCall) -> Json:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _usage(ending: Ending) -> Json:
    return {
        "prompt_tokens": ending.prompt_tokens,
        "completion_tokens": ending.output_tokens,
        "total_tokens": ending.prompt_tokens + ending.output_tokens,
        "prompt_tokens_details": {"cached_tokens": ending.timings.cached_tokens},
    }
