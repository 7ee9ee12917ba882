"""Parse the body of Anthropic's `/v1/messages` into an `ApiRequest`."""

import re
from typing import Annotated, Any

from pydantic import Field

from homeserve.api.anthropic.replies import MessageFormatter
from homeserve.api.body import Body, validate
from homeserve.api.dialect import ApiRequest
from homeserve.api.fields import bodies
from homeserve.api.fields.content import Content
from homeserve.api.fields.messages import Messages, conversation, instructions
from homeserve.api.fields.thinking import Switch
from homeserve.api.routing import not_offered

# Claude Code opens its system text with this. It changes between requests, and would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class OutputConfig(Body):
    effort: Switch = None
    format: object = None


class MessageFields(bodies.ChatFields):
    messages: Annotated[Messages, Field(min_length=1)]
    system: object = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)

    @property
    def others(self) -> dict[str, Any]:
        return super().others | {"output_config": {"format": self.output_config.format}}

    def reply_tokens(self) -> int | None:
        return 0 if self.max_tokens == 0 else super().reply_tokens()

    def thinking_and_effort(self) -> tuple[bool | None, str | None]:
        """As in the base class, but off by default: clients expect a reply's first block to be text."""
        thinks, effort = super().thinking_and_effort()
        if thinks and isinstance(self.output_config.effort, str):
            effort = self.output_config.effort
        return bool(thinks), effort

    def system_text(self) -> str:
        content = Content()
        content.add(self.system)
        if content.refusal:
            raise content.refusal
        return _BILLING_LINE.sub("", content.text)


def message(fields: object) -> ApiRequest:
    body = validate(MessageFields, fields)
    if body.sampling()["logprobs"] is not None:
        raise not_offered("`logprobs` on this route", "Use /v1/chat/completions.", param="logprobs")
    messages = [*instructions(body.system_text()), *conversation(body.messages, "messages")]
    return body.neutral(body.chat_request(messages, continuing=body.can_continue(messages)), MessageFormatter)
