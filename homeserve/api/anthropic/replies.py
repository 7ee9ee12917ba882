"""Format a reply as Anthropic's content blocks, or as the stream of events that builds them."""

import json
from collections.abc import Sequence

from homeserve.api.dialect import EVENT_STREAM, Ending, gather, named_event, runs
from homeserve.api.routing import Json
from homeserve.chat.events import Event, Reasoning, ToolCall
from homeserve.values.errors import ContextExceededError, RequestError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def error_body(error: RequestError) -> Json:
    message = error.message
    if isinstance(error, ContextExceededError):  # Claude Code compacts when it sees this wording.
        counts = f"{error.prompt_tokens} tokens > {error.context_tokens} maximum"
        message = f"prompt is too long: {counts}. {error.WAY_OUT}"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": error.code}}


class MessageFormatter:
    content_type = EVENT_STREAM

    def __init__(self, request_id: str, model_name: str) -> None:
        self._head = {"id": f"msg_{request_id}", "type": "message", "role": "assistant", "model": model_name}
        self._index = -1
        self._open_type = ""

    def begin(self, prompt_tokens: int) -> str:
        """Send `message_start`. The cached tokens are not known yet, so the last event corrects the usage."""
        unknown = {"stop_reason": None, "stop_sequence": None, "usage": _usage(prompt_tokens, 0, 0)}
        return named_event({"type": "message_start", "message": {**self._head, "content": [], **unknown}})

    def keep_alive(self) -> str:
        return named_event({"type": "ping"})

    def event(self, event: Event) -> str:
        if isinstance(event, ToolCall):
            opening = self._start(_block([event]) | {"input": {}})
            arguments = json.dumps(event.arguments, ensure_ascii=False)
            return opening + self._delta("input_json_delta", partial_json=arguments) + self._stop()
        kind = "thinking" if isinstance(event, Reasoning) else "text"
        opening = "" if kind == self._open_type else self._start(_block([event]) | {kind: ""})
        return opening + self._delta(f"{kind}_delta", **{kind: event.text})

    def end(self, ending: Ending) -> str:
        last = {"type": "message_delta", "delta": _stopping(ending), **_figures(ending)}
        return self._stop() + named_event(last) + named_event({"type": "message_stop"})

    def failure(self, error: RequestError) -> str:
        return named_event(error_body(error))

    def whole(self, events: Sequence[Event], ending: Ending) -> Json:
        return {
            **self._head,
            "content": list(map(_block, runs(events))),
            **_stopping(ending),
            **_figures(ending),
        }

    def _start(self, block: Json) -> str:
        closing = self._stop()
        self._index, self._open_type = self._index + 1, block["type"]
        return closing + named_event(
            {"type": "content_block_start", "index": self._index, "content_block": block}
        )

    def _delta(self, kind: str, **fields: str) -> str:
        return named_event(
            {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}
        )

    def _stop(self) -> str:
        was_open, self._open_type = self._open_type, ""
        return named_event({"type": "content_block_stop", "index": self._index}) if was_open else ""


def _block(run: Sequence[Event]) -> Json:
    text, thought, calls = gather(run)
    if calls:
        return {"type": "tool_use", "id": calls[0].id, "name": calls[0].name, "input": calls[0].arguments}
    return (
        {"type": "thinking", "thinking": thought, "signature": ""}
        if thought
        else {"type": "text", "text": text}
    )


def _stopping(ending: Ending) -> Json:
    by_string = ending.stop_string if ending.reason == "stop" else None
    return {
        "stop_reason": "stop_sequence" if by_string else _STOP_REASONS[ending.reason],
        "stop_sequence": by_string,
    }


def _figures(ending: Ending) -> Json:
    usage = _usage(ending.prompt_tokens, ending.timings.cached_tokens, ending.output_tokens)
    return {"usage": usage, "timings": ending.reported_timings()}


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> Json:
    """Build `usage`. `input_tokens` leaves out cached tokens, since clients add the input counts up."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }
