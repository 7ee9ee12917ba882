"""Ollama's request bodies, read into neutral requests. `num_ctx` and `keep_alive` never change the engine."""

import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from pydantic import Field, PlainValidator

from homeserve.api.body import Body, validate
from homeserve.api.dialect import ApiRequest, Formatter
from homeserve.api.errors import not_offered
from homeserve.api.fields import Messages, ModelName, NoImages, SamplingFields, Tools
from homeserve.api.ollama.replies import ChatFormatter, GenerateFormatter
from homeserve.chat.requests import (
    ANY_JSON_OBJECT,
    ChatRequest,
    Message,
    RawRequest,
    Schema,
    TextRequest,
    Tool,
)

_ZERO_DURATION = re.compile(r"[0.]+[a-z]*")


def _schema(response_format: object) -> Schema | None:
    match response_format:
        case "":
            return None
        case "json":
            return ANY_JSON_OBJECT
        case dict(schema):
            return schema or ANY_JSON_OBJECT
    raise ValueError('should be "json" or a JSON schema')


def _think(think: object) -> bool | str:
    if isinstance(think, bool) or think in ("low", "medium", "high", "max"):
        return think
    raise ValueError("should be true, false, low, medium or high")


class Options(SamplingFields):
    num_predict: int = -1


class CommonFields(Body):
    model: ModelName = ""
    stream: bool = True
    options: Options = Field(default_factory=Options)
    format: Annotated[Schema | None, PlainValidator(_schema)] = None
    think: Annotated[bool | str | None, PlainValidator(_think)] = None
    keep_alive: object = ""
    logprobs: bool = False

    def neutral(self, request: TextRequest | None, formatter: Callable[..., Formatter]) -> ApiRequest:
        if self.logprobs:
            raise not_offered("Reporting log probabilities", "Leave `logprobs` out.", param="logprobs")
        max_tokens = self.options.num_predict if self.options.num_predict > 0 else None
        done_reason = None if request else self.done_reason_without_text()
        formatter = partial(formatter, asked_for=self.model, done_reason=done_reason)
        return ApiRequest(request, self.model, self.options.sampling(), max_tokens, self.stream, formatter)

    def chat_request(self, messages: tuple[Message, ...], tools: tuple[Tool, ...] = ()) -> ChatRequest:
        return ChatRequest(
            messages=messages,
            tools=tools,
            schema=self.format,
            thinking=None if self.think is None else bool(self.think),
            reasoning_effort=self.think if isinstance(self.think, str) else None,
            # Ollama continues a last assistant message.
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].tool_calls,
            stop=self.options.stop,
        )

    def done_reason_without_text(self) -> Literal["load", "unload"]:
        return "unload" if _ZERO_DURATION.fullmatch(str(self.keep_alive)) else "load"


class ChatFields(CommonFields):
    messages: Messages = Field(default_factory=list)
    tools: Tools = Field(default_factory=list)

    def request(self) -> TextRequest | None:
        messages = tuple(message.message() for message in self.messages)
        return self.chat_request(messages, tuple(tool.tool() for tool in self.tools)) if messages else None


class GenerateFields(CommonFields):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    template: str = ""
    images: NoImages = None

    def request(self) -> TextRequest | None:
        raw = self.raw or self.template.replace(" ", "") == "{{.Prompt}}"
        if self.template and not raw:
            way_out = "Send `raw: true` with a finished prompt, or set `chat_template` in the config."
            raise not_offered("A template in the request", way_out, param="template")
        if not self.prompt and not self.suffix:
            return None
        if raw or self.suffix:
            return RawRequest(self.prompt, self.suffix or None, self.format, self.options.stop)
        system = (Message("system", self.system),) if self.system else ()
        return self.chat_request((*system, Message("user", self.prompt)))


def chat(fields: object) -> ApiRequest:
    body = validate(ChatFields, fields)
    return body.neutral(body.request(), ChatFormatter)


def generate(fields: object) -> ApiRequest:
    body = validate(GenerateFields, fields)
    return body.neutral(body.request(), GenerateFormatter)
