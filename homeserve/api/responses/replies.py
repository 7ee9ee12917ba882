"""Format a reply as the Responses API's output items, or as the stream of events that builds them."""

import time
from collections.abc import Mapping, Sequence
from itertools import count

from homeserve.api.dialect import EVENT_STREAM, Ending, logprob_entries, named_event, runs
from homeserve.api.fields.tools import DeclaredTool
from homeserve.api.openai.replies import call_payload, error_body
from homeserve.api.routing import Json
from homeserve.chat.events import Event, Reasoning, Text, ToolCall
from homeserve.chat.requests import NamedTool, ToolChoice
from homeserve.values.errors import RequestError

_CALL_EVENTS = {"arguments": "function_call_arguments", "input": "custom_tool_call_input"}


class ResponseFormatter:
    """Formats one response. Each item is announced before its deltas, and ends before the next begins."""

    content_type = EVENT_STREAM

    def __init__(
        self,
        request_id: str,
        model_name: str,
        *,
        declared: Mapping[str, DeclaredTool],
        tool_choice: ToolChoice,
        parallel_tool_calls: bool,
        summarizes: bool,
        text_format: Json,
        stores: bool,
        recalled: Sequence[Json],
    ) -> None:
        """With `summarizes`, all the reasoning is sent as its summary, since such clients show only that.

        `recalled` has the stored items that the request referred to.
        """
        self._stores, self._recalled = stores, recalled
        self._request_id, self._declared, self._summarizes = request_id, declared, summarizes
        named = {"type": "function", "name": tool_choice.name} if isinstance(tool_choice, NamedTool) else None
        self._head = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "store": stores,
            "text": {"format": text_format},
            "tools": [],
            "tool_choice": named or tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "error": None,
            "incomplete_details": None,
        }
        self._numbers = count()
        self._items: list[Json] = []
        self._open: list[Text | Reasoning] = []

    def begin(self, prompt_tokens: int) -> str:
        return self._lifecycle("created") + self._lifecycle("in_progress")

    def keep_alive(self) -> str:
        return self._lifecycle("in_progress")  # Codex does not count a comment as a sign of life.

    def event(self, event: Event) -> str:
        if isinstance(event, ToolCall):
            return self._close() + self._call_events(event)
        opening = ""
        if not self._open or isinstance(event, Text) != isinstance(self._open[0], Text):
            opening = self._close() + self._announce(event)
        self._open.append(event)
        return opening + self._text_event("delta", [event], delta=event.text)

    def end(self, ending: Ending) -> str:
        closing = self._close(_status(ending))
        return closing + self._send(_status(ending), response=self._ended(ending))

    def failure(self, error: RequestError) -> str:
        """Send `error`, on which OpenAI's clients raise, and then `response.failed`, which Codex reads."""
        problem = error_body(error)["error"]
        raising = {**problem, "type": "error", "sequence_number": next(self._numbers), "error": problem}
        failed = {**self._head, "status": "failed", "output": self._items, "error": problem}
        return named_event(raising) + self._send("failed", response=failed)

    def whole(self, events: Sequence[Event], ending: Ending) -> Json:
        for run in runs(events):
            status = _status(ending) if run[-1] is events[-1] else "completed"
            self._items.append(
                self._call_item(run[0]) if isinstance(run[0], ToolCall) else self._item(run, status)
            )
        return self._ended(ending)

    def items_to_store(self) -> list[Json]:
        """The items that the chat's next request may refer to, this reply's unfinished one included."""
        own = [*self._items, *([self._item(self._open, "incomplete")] if self._open else [])]
        return [*self._recalled, *map(_without_logprobs, own if self._stores else [])]

    def _announce(self, event: Text | Reasoning) -> str:
        blank = [Text("") if isinstance(event, Text) else Reasoning("")]
        whole = self._item(blank, "in_progress")
        item: Json = {name: [] if isinstance(value, list) else value for name, value in whole.items()}
        return self._item_event("added", item) + self._part_event("added", blank)

    def _close(self, status: str = "completed") -> str:
        run, self._open = self._open, []
        if not run:
            return ""
        text = self._text_event("done", run, text=_text_of(run)) + self._part_event("done", run)
        return text + self._finish(self._item(run, status))

    def _call_events(self, call: ToolCall) -> str:
        item = self._call_item(call)
        if item["type"] == "tool_search_call":  # it has no events for its arguments
            return self._item_event("added", item | {"status": "in_progress"}) + self._finish(item)
        field = "input" if "input" in item else "arguments"
        place = {"item_id": item["id"], "output_index": len(self._items)}
        return (
            self._item_event("added", item | {field: "", "status": "in_progress"})
            + self._send(f"{_CALL_EVENTS[field]}.delta", **place, delta=item[field])
            + self._send(f"{_CALL_EVENTS[field]}.done", **place, name=item["name"], **{field: item[field]})
            + self._finish(item)
        )

    def _finish(self, item: Json) -> str:
        done = self._item_event("done", item)
        self._items.append(item)
        return done

    def _call_item(self, call: ToolCall) -> Json:
        declared = self._declared.get(call.name, DeclaredTool(call.name))
        if declared.finds_tools:
            search = {"type": "tool_search_call", "execution": "client", "arguments": call.arguments}
            return {"id": self._item_id("tsc"), "status": "completed", "call_id": call.id, **search}
        return {
            "id": self._item_id("ctc" if declared.free_text else "fc"),
            "type": "custom_tool_call" if declared.free_text else "function_call",
            "status": "completed",
            "call_id": call.id,
            **({"namespace": declared.namespace} if declared.namespace else {}),
            **call_payload(call, declared),
        }

    def _item(self, run: Sequence[Event], status: str) -> Json:
        parts = [self._part(run)]
        if isinstance(run[0], Text):
            message = {"type": "message", "role": "assistant", "status": status, "content": parts}
            return {"id": self._item_id("msg"), **message}
        said = {"summary": parts} if self._summarizes else {"summary": [], "content": parts}
        return {"id": self._item_id("rs"), "type": "reasoning", **said}

    def _part(self, run: Sequence[Event]) -> Json:
        if isinstance(run[0], Text):
            extras = {"annotations": [], "logprobs": logprob_entries(run)}
            return {"type": "output_text", "text": _text_of(run), **extras}
        return {"type": "summary_text" if self._summarizes else "reasoning_text", "text": _text_of(run)}

    def _item_event(self, stage: str, item: Json) -> str:
        return self._send(f"output_item.{stage}", output_index=len(self._items), item=item)

    def _part_event(self, stage: str, run: Sequence[Event]) -> str:
        place = self._place(run)
        name = "reasoning_summary_part" if "summary_index" in place else "content_part"
        return self._send(f"{name}.{stage}", **place, part=self._part(run))

    def _text_event(self, stage: str, run: Sequence[Event], **text: str) -> str:
        if isinstance(run[0], Text):
            return self._send(
                f"output_text.{stage}", **self._place(run), **text, logprobs=logprob_entries(run)
            )
        name = "reasoning_summary_text" if self._summarizes else "reasoning_text"
        return self._send(f"{name}.{stage}", **self._place(run), **text)

    def _place(self, run: Sequence[Event]) -> Json:
        thought = isinstance(run[0], Reasoning)
        return {
            "item_id": self._item_id("rs" if thought else "msg"),
            "output_index": len(self._items),
            "summary_index" if thought and self._summarizes else "content_index": 0,
        }

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self._request_id}_{len(self._items)}"

    def _lifecycle(self, stage: str) -> str:
        return self._send(
            stage, response={**self._head, "status": "in_progress", "output": [], "usage": None}
        )

    def _ended(self, ending: Ending) -> Json:
        return {
            **self._head,
            "status": _status(ending),
            "incomplete_details": {"reason": "max_output_tokens"} if ending.reason == "length" else None,
            "output": self._items,
            "usage": {
                "input_tokens": ending.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": ending.timings.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": ending.output_tokens,
                "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
                "total_tokens": ending.prompt_tokens + ending.output_tokens,
            },
            "timings": ending.reported_timings(),
        }

    def _send(self, kind: str, /, **fields: object) -> str:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})


def _status(ending: Ending) -> str:
    return "incomplete" if ending.reason == "length" else "completed"


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


def _text_of(run: Sequence[Event]) -> str:
    return "".join(event.text for event in run if not isinstance(event, ToolCall))
