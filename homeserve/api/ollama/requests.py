"""Parse Ollama's chat and generate bodies. `num_ctx` and `keep_alive` never change a model's settings."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle
from typing import Any

from pydantic import Field, field_validator

from homeserve.api.body import validate
from homeserve.api.dialect import ApiRequest, Formatter
from homeserve.api.fields import bodies
from homeserve.api.fields.content import Reading
from homeserve.api.fields.messages import MessageFields, Messages, conversation, instructions, lone_message
from homeserve.api.fields.sampling import SamplingFields
from homeserve.api.fields.toolbox import Toolbox
from homeserve.api.ollama import context
from homeserve.api.ollama.keep_alive import KeepAliveFields
from homeserve.api.ollama.replies import ChatFormatter, GenerateFormatter
from homeserve.api.routing import not_offered
from homeserve.chat.requests import Message, Role, TextRequest
from homeserve.config.model_names import is_placeholder

_CLEARING = {"stop": "stop", "n_predict": "max_tokens"}  # `stop: []` and `num_predict: -1` beat a Modelfile
_TURN: tuple[Role, Role] = ("user", "assistant")


class Options(SamplingFields):
    also_read = bodies.UNDECLARED_KEYS

    presence_penalty: float = Field(0, ge=-100, le=100)
    frequency_penalty: float = Field(0, ge=-100, le=100)

    @field_validator("top_k", "seed", "n_predict", "repeat_last_n", mode="before")
    @classmethod
    def _drop_fraction(cls, number: object) -> object:
        """Truncate a float to an integer as Ollama does, since some apps' sliders send one."""
        return int(number) if isinstance(number, float) else number


class CommonFields(KeepAliveFields, bodies.ChatFields):
    """The fields of both routes. Sampling in `options` overrides any at the top level."""

    stream: bool = True
    truncate: bool | None = True
    options: Options = Field(default_factory=Options)

    @property
    def others(self) -> dict[str, Any]:
        return self.options.others | super().others

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | self.options.sampling()

    def stops(self) -> tuple[str, ...]:
        return self.options.stop + self.stop

    def reply_tokens(self) -> int | None:
        limit = self.options.reply_tokens()
        return super().reply_tokens() if limit is None else limit

    def ignored(self) -> list[str]:
        twice = self.options.model_fields_set & self.model_fields_set - {"stop"}
        both = (name for name in SamplingFields.model_fields if name in twice)
        overridden = (name for name in both if getattr(self, name) != getattr(self.options, name))
        return [*super().ignored(), *overridden]

    def api_request(self, request: TextRequest | None, formatter: Callable[..., Formatter]) -> ApiRequest:
        done_reason = None if request else "unload" if self.unloads else "load"
        asked_for = "" if is_placeholder(self.model) else self.model
        asked = self.neutral(request, partial(formatter, asked_for=asked_for, done_reason=done_reason))
        cleared = tuple(name for field, name in _CLEARING.items() if field in self.options.model_fields_set)
        return replace(
            asked, ignored=(*self.ignored_keep_alive, *asked.ignored), unload=self.unloads, cleared=cleared
        )


class ChatFields(CommonFields):
    messages: Messages = Field(default_factory=list)


class GenerateFields(CommonFields):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    template: str = ""
    images: list[str] = Field([], fail_fast=True)
    context: list[int] = Field([], fail_fast=True)

    @cached_property
    def reading(self) -> Reading:
        """No tools, since a reply of `/api/generate` has no field for a call."""
        return Reading(Toolbox((), self.tool_choice))

    def ignored(self) -> list[str]:
        return [*super().ignored(), *(["tools"] if self.tools else [])]

    def chat_only_fields(self) -> list[str]:
        unused = {"system": self.system, "template": self.raw and self.template, "context": self.context}
        return [*super().chat_only_fields(), *(name for name, value in unused.items() if value)]

    @property
    def bypasses_template(self) -> bool:
        raw = self.raw or self.template.replace(" ", "") == "{{.Prompt}}"
        if self.template and not raw:
            way_out = "Send `raw: true` with a finished prompt, or set `chat_template` in the config."
            raise not_offered("A template in the request", way_out, param="template")
        return raw or bool(self.suffix)

    def question(self) -> list[Message]:
        fields = MessageFields(role="user", content=self.prompt, images=self.images)
        return lone_message(fields, "images", self.reading)


def chat(fields: object) -> ApiRequest:
    body = validate(ChatFields, fields)
    messages = conversation(body.messages, "messages", body.reading)
    request = body.chat_request(messages, continuing=body.can_continue(messages)) if body.messages else None
    return body.api_request(request, ChatFormatter)


def generate(fields: object) -> ApiRequest:
    body = validate(GenerateFields, fields)
    raw = body.bypasses_template
    if not (body.prompt or body.suffix or body.images):
        return body.api_request(None, GenerateFormatter)
    if raw:
        if extra := "images" if body.images else "context" if body.context else "":
            raise not_offered(f"`{extra}` with `raw` or `suffix`", "Leave one of them out.", param=extra)
        return body.api_request(body.raw_request(body.prompt, body.suffix), GenerateFormatter)
    system, *turns = context.unpack(body.context)
    system = body.system or system
    opening = instructions(system, "system", body.reading)
    messages = [*opening, *map(Message, cycle(_TURN), turns), *body.question()]
    formatter = partial(GenerateFormatter, earlier=(system, *turns, body.prompt))
    return body.api_request(body.chat_request(messages), formatter)
