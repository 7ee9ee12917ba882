"""Parse the body of `/v1/responses` into an `ApiRequest`."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from homeserve.api.body import validate
from homeserve.api.dialect import ApiRequest
from homeserve.api.fields import bodies
from homeserve.api.fields.messages import MAX_MESSAGES, MessageFields, conversation, instructions
from homeserve.api.responses.replies import ResponseFormatter
from homeserve.api.routing import NO_STATE, not_offered


def _as_message(item: object) -> object:
    match item:
        case {"type": "item_reference"}:
            raise not_offered("An `item_reference`", NO_STATE, param="input")
        case {"type": "reasoning", **rest}:
            return {"role": "thinking", "content": rest.get("content") or rest.get("summary")}
        case {"role": _} | {"type": "message"}:
            return item
        case {"type": str(kind), "call_id": call_id, **rest} if kind.endswith("_output"):
            return {"role": "tool", "tool_call_id": call_id, "content": rest.get("output")}
        case {"type": str(kind), "call_id": call_id, **rest}:
            call = {"name": kind.removesuffix("_call"), "call_id": call_id, **rest}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": str()}:
            return {"role": "user", "content": [item]}
    return item


Items = Annotated[
    list[Annotated[MessageFields, BeforeValidator(_as_message)]],
    BeforeValidator(lambda items: [{"role": "user", "content": items}] if isinstance(items, str) else items),
    Field(min_length=1, max_length=MAX_MESSAGES),
]


class ResponseFields(bodies.ChatFields):
    input: Items
    instructions: str = ""
    truncation: Literal["auto", "disabled"] | None = None
    include: list[str] = Field([], fail_fast=True)

    def sampling(self) -> dict[str, Any]:
        sampling = super().sampling()
        if "message.output_text.logprobs" in self.include:
            sampling["logprobs"] = self.top_logprobs
        return sampling


def response(fields: object) -> ApiRequest:
    body = validate(ResponseFields, fields)
    for stored in ("conversation", "prompt"):
        if body.others.get(stored):
            raise not_offered(f"A stored `{stored}`", NO_STATE, param=stored)
    if body.truncation:
        body.truncate = body.truncation == "auto"
    messages = [*instructions(body.instructions), *conversation(body.input, "input", in_pieces=True)]
    request = body.chat_request(messages)
    formatter = partial(
        ResponseFormatter,
        declared=body.toolbox.declared,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        summarizes=body.reasoning.summary not in (None, "none"),
    )
    return body.neutral(request, formatter)
