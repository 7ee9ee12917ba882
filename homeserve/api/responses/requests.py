"""Parse the body of `/v1/responses` into an `ApiRequest`."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from homeserve.api.body import validate
from homeserve.api.dialect import ApiRequest
from homeserve.api.fields import bodies
from homeserve.api.fields.messages import MAX_MESSAGES, MessageFields, conversation, instructions
from homeserve.api.responses.items import as_message
from homeserve.api.responses.replies import ResponseFormatter
from homeserve.api.routing import NO_STATE, Json, not_offered

_LOGPROBS = "message.output_text.logprobs"
_FORGOTTEN = "[An earlier reply, which is no longer kept]"

Items = Annotated[
    list[Annotated[MessageFields, BeforeValidator(as_message)]],
    BeforeValidator(lambda items: [{"role": "user", "content": items}] if isinstance(items, str) else items),
    Field(min_length=1, max_length=MAX_MESSAGES),
]


class ResponseFields(bodies.ChatFields):
    input: Items
    instructions: str = ""
    truncation: Literal["auto", "disabled"] | None = None
    include: list[str] = Field([], fail_fast=True)
    store: bool = True

    def sampling(self) -> dict[str, Any]:
        sampling = super().sampling()
        if _LOGPROBS in self.include:
            sampling["logprobs"] = self.top_logprobs
        return sampling

    def ignored(self) -> list[str]:
        return [*super().ignored(), *(f"include.{name}" for name in self.include if name != _LOGPROBS)]

    def text_format(self) -> Json:
        match self.others.get("text"):
            case {"format": dict(form)} if form:
                return form
        return {"type": "text"}


def response(fields: object, stored: Mapping[str, str] | None = None) -> ApiRequest:
    """`stored` has the items that the sender may refer to, as JSON by id."""
    recalled: list[Json] = []
    if isinstance(fields, dict) and isinstance(items := fields.get("input"), list):
        items, recalled = _without_references(items, dict(stored or {}))
        fields = _updated(fields | {"input": items})
    body = validate(ResponseFields, fields)
    for name in ("conversation", "prompt"):
        if body.others.get(name):
            raise not_offered(f"A stored `{name}`", NO_STATE, param=name)
    if body.truncation:
        body.truncate = body.truncation == "auto"
    system = instructions(body.instructions, "instructions", body.reading)
    request = body.chat_request([*system, *conversation(body.input, "input", body.reading, in_pieces=True)])
    formatter = partial(
        ResponseFormatter,
        declared=body.reading.toolbox.declared(),
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        summarizes=body.reasoning.summary not in (None, "none"),
        text_format=body.text_format(),
        stores=body.store,
        recalled=recalled,
    )
    return body.neutral(request, formatter)


def _without_references(items: list[Any], stored: dict[str, str]) -> tuple[list[object], list[Json]]:
    """Replace each reference with its stored item, and also return those items.

    One that is gone, as after a restart, becomes a note: a refusal would end the chat for good.
    """
    replaced: list[object] = []
    recalled: list[Json] = []
    for item in items:
        if not _is_reference(item):
            replaced.append(item)
        elif text := stored.pop(item_id := str(item.get("id")), None):  # once, so that a body cannot swell
            recalled.append(json.loads(text))
            own = {name: value for name, value in recalled[-1].items() if name not in ("id", "status")}
            replaced.append({name: value for name, value in item.items() if name != "id"} | own)
        elif item is items[-1]:
            raise not_offered("An `item_reference` to a reply that is not kept", NO_STATE, param="input")
        else:
            note = "" if item_id.startswith(("rs_", "fc_", "ctc_", "tsc_")) else _FORGOTTEN
            replaced.append({"role": "assistant", "content": note, "item_reference": True})
    return replaced, recalled


def _is_reference(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    return item.get("type") == "item_reference" or [name for name in item if item[name] is not None] == ["id"]


def _updated(fields: Json) -> Json:
    """Move the settings in `configuration_update` items to the top level, where the newest wins."""
    items = []
    for item in fields["input"]:
        if isinstance(item, dict) and item.get("type") == "configuration_update":
            item = dict(item)
            for name in ("reasoning", "text"):
                if isinstance(item.get(name), dict):
                    earlier = fields[name] if isinstance(fields.get(name), dict) else {}
                    fields = fields | {name: earlier | item.pop(name)}
        items.append(item)
    return fields | {"input": items}
