"""Format a reply as OpenAI's chat completion or completion, whole or as server-sent events."""

import json
import time
from collections.abc import Mapping, Sequence
from itertools import accumulate

from homeserve.api.dialect import (
    EVENT_STREAM,
    ChunkTemplate,
    Ending,
    ScoredText,
    data_event,
    gather,
    logprob_entries,
)
from homeserve.api.fields.tools import FREE_TEXT, DeclaredTool
from homeserve.api.routing import Json
from homeserve.chat.events import Event, Reasoning, Text, ToolCall
from homeserve.values.errors import ContextExceededError, RequestError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    body: Json = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    if isinstance(error, ContextExceededError):  # Many libraries go by OpenAI's phrase, and not by the code.
        body["message"] += f" (This model's maximum context length is {error.context_tokens} tokens.)"
        body |= {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context_tokens}
    return {"error": body}


def call_payload(call: ToolCall, declared: DeclaredTool) -> Json:
    if declared.free_text:
        text = call.arguments.get(FREE_TEXT, next(iter(call.arguments.values()), ""))
        return {"name": declared.name, "input": text if isinstance(text, str) else json.dumps(text)}
    return {"name": declared.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}


class _EventStream:
    content_type = EVENT_STREAM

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
        return data_event(error_body(error))

    def _finish_reason(self, ending: Ending) -> str:
        return ending.reason

    def _chunk(self, **choice: object) -> str:
        return data_event({**self._head, "choices": [_choice(None, choice)]})

    def _last_chunks(self, ending: Ending, **choice: object) -> str:
        head = {**self._head, "timings": ending.reported_timings()}
        chunks = data_event({**head, "choices": [_choice(self._finish_reason(ending), choice)]})
        if self._include_usage:
            chunks += data_event({**head, "choices": [], "usage": _usage(ending)})
        return chunks + "data: [DONE]\n\n"

    def _whole(self, ending: Ending, **choice: object) -> Json:
        return {
            **self._head,
            "choices": [_choice(self._finish_reason(ending), choice)],
            "usage": _usage(ending),
            "timings": ending.reported_timings(),
        }


class ChatFormatter(_EventStream):
    def __init__(
        self, request_id: str, model_name: str, include_usage: bool, declared: Mapping[str, DeclaredTool]
    ) -> None:
        super().__init__(f"chatcmpl-{request_id}", "chat.completion.chunk", model_name, include_usage)
        self._declared = declared
        self._text = ChunkTemplate(self._chunk(delta={"content": ChunkTemplate.HOLE}))
        self._reasoning = ChunkTemplate(self._chunk(delta=_reasoning(ChunkTemplate.HOLE)), holes=2)
        self._calls = 0
        # The role chunk waits for the first event, or clients would time it as the first token.
        self._opening = self._chunk(delta={"role": "assistant", "content": ""})

    def event(self, event: Event) -> str:
        opening, self._opening = self._opening, ""
        if isinstance(event, ScoredText):
            return opening + self._chunk(delta={"content": event.text}, logprobs=_chat_logprobs([event]))
        if isinstance(event, Text):
            return opening + self._text.fill(event.text)
        if isinstance(event, Reasoning):
            return opening + self._reasoning.fill(event.text)
        self._calls += 1
        return opening + self._chunk(delta=self._calling([event], index=self._calls - 1))

    def end(self, ending: Ending) -> str:
        return self._opening + self._last_chunks(ending, delta={})

    def whole(self, events: Sequence[Event], ending: Ending) -> Json:
        text, reasoning, calls = gather(events)
        message: Json = {"role": "assistant", "content": text}
        if reasoning:
            message |= _reasoning(reasoning)
        if calls:
            message |= {"content": text or None, **self._calling(calls)}
        whole = self._whole(ending, message=message, logprobs=_chat_logprobs(events))
        return {**whole, "object": "chat.completion"}

    def _calling(self, calls: Sequence[ToolCall], **position: int) -> Json:
        worded = []
        for call in calls:
            declared = self._declared.get(call.name, DeclaredTool(call.name))
            kind = "custom" if declared.free_text else "function"
            worded.append({**position, "id": call.id, "type": kind, kind: call_payload(call, declared)})
        return {"tool_calls": worded}


class FunctionCallFormatter(ChatFormatter):
    """Formats for a client of the deprecated `functions` field, which allows one call per reply."""

    def _calling(self, calls: Sequence[ToolCall], **position: int) -> Json:
        return {"function_call": call_payload(calls[0], DeclaredTool(calls[0].name))}

    def _finish_reason(self, ending: Ending) -> str:
        return "function_call" if ending.reason == "tool_calls" else ending.reason


class CompletionFormatter(_EventStream):
    def __init__(self, request_id: str, model_name: str, include_usage: bool) -> None:
        super().__init__(f"cmpl-{request_id}", "text_completion", model_name, include_usage)
        self._text = ChunkTemplate(self._chunk(text=ChunkTemplate.HOLE))
        self._offset = 0

    def event(self, event: Event) -> str:
        if isinstance(event, ScoredText):
            return self._chunk(text=event.text, logprobs=self._logprobs([event]))
        return self._text.fill(event.text) if isinstance(event, Text) else ""

    def end(self, ending: Ending) -> str:
        return self._last_chunks(ending, text="")

    def whole(self, events: Sequence[Event], ending: Ending) -> Json:
        return self._whole(ending, text=gather(events)[0], logprobs=self._logprobs(events))

    def _logprobs(self, events: Sequence[Event]) -> Json | None:
        if not (entries := logprob_entries(events)):
            return None
        texts = [entry["token"] for entry in entries]
        *offsets, self._offset = accumulate(map(len, texts), initial=self._offset)
        return {
            "tokens": texts,
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in e["top_logprobs"]} for e in entries],
            "text_offset": offsets,
        }


def _choice(finish_reason: str | None, fields: Json) -> Json:
    return {"index": 0, **fields, "logprobs": fields.get("logprobs"), "finish_reason": finish_reason}


def _reasoning(text: str) -> Json:
    return {"reasoning_content": text, "reasoning": text}  # Clients of Ollama's /v1 read the second.


def _chat_logprobs(events: Sequence[Event]) -> Json | None:
    return {"content": entries} if (entries := logprob_entries(events)) else None


def _usage(ending: Ending) -> Json:
    return {
        "prompt_tokens": ending.prompt_tokens,
        "completion_tokens": ending.output_tokens,
        "total_tokens": ending.prompt_tokens + ending.output_tokens,
        "prompt_tokens_details": {"cached_tokens": ending.timings.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
    }
