"""Parse the body of Anthropic's `/v1/messages` into an `ApiRequest`."""

import re
from typing import Annotated, Any

from pydantic import Field

from homeserve.api.anthropic.replies import MessageFormatter
from homeserve.api.body import Body, validate
from homeserve.api.dialect import ApiRequest
from homeserve.api.fields import bodies
from homeserve.api.fields.messages import Messages, conversation, instructions
from homeserve.api.fields.thinking import Switch
from homeserve.api.routing import not_offered
from homeserve.chat.requests import Message

# Claude Code opens its system text with this. It changes between requests, and would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class OutputConfig(Body):
    also_read = bodies.UNDECLARED_KEYS["output_config"]

    effort: Switch = None


class MessageFields(bodies.ChatFields):
    messages: Annotated[Messages, Field(min_length=1)]
    system: object = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)

    @property
    def others(self) -> dict[str, Any]:
        return super().others | {"output_config": self.output_config.model_extra}

    def reply_tokens(self) -> int | None:
        return 0 if self.max_tokens == 0 else super().reply_tokens()

    def thinking_and_effort(self) -> tuple[bool | None, str | None]:
        """As in the base class, but off by default: clients expect a reply's first block to be text."""
        thinks, effort = super().thinking_and_effort()
        if thinks and isinstance(self.output_config.effort, str):
            effort = self.output_config.effort
        return bool(thinks), effort

    def ignored(self) -> list[str]:
        unused_effort = self.output_config.effort and not self.thinking_and_effort()[0]
        return [*super().ignored(), *(["output_config.effort"] if unused_effort else [])]

    def system_messages(self) -> list[Message]:
        match self.system:
            case [{"text": str(text), **block}, *rest] if _BILLING_LINE.match(text):
                system: object = [block | {"text": _BILLING_LINE.sub("", text)}, *rest]
            case str(text) if _BILLING_LINE.match(text):
                system = _BILLING_LINE.sub("", text)
            case _:
                return instructions(self.system, "system", self.reading)
        self.reading.ignored.append("system.x-anthropic-billing-header")
        return instructions(system, "system", self.reading)


def message(fields: object) -> ApiRequest:
    body = validate(MessageFields, fields)
    if body.sampling()["logprobs"] is not None:
        raise not_offered("`logprobs` on this route", "Use /v1/chat/completions.", param="logprobs")
    messages = [*body.system_messages(), *conversation(body.messages, "messages", body.reading)]
    return body.neutral(body.chat_request(messages, continuing=body.can_continue(messages)), MessageFormatter)
