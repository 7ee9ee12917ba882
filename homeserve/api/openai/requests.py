"""OpenAI's request bodies, read into neutral requests."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, PlainValidator

from homeserve.api.body import Body, validate
from homeserve.api.dialect import ApiRequest, Formatter
from homeserve.api.errors import not_offered
from homeserve.api.fields import Messages, ModelName, SamplingFields, Tools
from homeserve.api.openai.replies import ChatFormatter, CompletionFormatter
from homeserve.chat.requests import (
    ANY_JSON_OBJECT,
    ChatRequest,
    NamedTool,
    RawRequest,
    Schema,
    TextRequest,
    ToolChoice,
)
from homeserve.values.errors import RequestError


def _schema(response_format: object) -> Schema | None:
    match response_format:
        case (
            {"type": "json_schema", "json_schema": {"schema": dict(schema)}}
            | {"type": "json_schema" | "json_object", "schema": dict(schema)}  # llama-server's spelling
        ):
            return schema
        case {"type": "json_object"}:
            return ANY_JSON_OBJECT
        case {"type": "json_schema"}:
            raise ValueError("should have an object at `json_schema.schema`")
        case {"type": "text"}:
            return None
        case dict() if not response_format:
            return None
    raise ValueError("should have the `type` text, json_object or json_schema")


def _tool_choice(choice: object) -> ToolChoice:
    match choice:
        case "auto":
            return "auto"
        case "none":
            return "none"
        case "required" | "any":
            return "required"
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return NamedTool(name)
    raise ValueError('should be auto, none, required or {"type": "function", "function": {"name": ...}}')


def _prompt(prompt: object) -> str | tuple[int, ...]:
    match prompt:
        case str(text) | [str(text)]:
            return text
        case [list(tokens)] | list(tokens) if all(type(token) is int for token in tokens):
            return tuple(tokens)
        case [str() | list(), _, *_]:
            raise not_offered("A batch of prompts", "Send one request for each.", param="prompt")
    raise ValueError("should be text or a list of token ids")


class StreamOptions(Body):
    include_usage: bool = False


class CommonFields(SamplingFields):
    model: ModelName = ""
    max_tokens: int = Field(-1, ge=-1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: Annotated[Schema | None, PlainValidator(_schema)] = None
    n: int = Field(1, ge=1)
    logprobs: int = 0

    def neutral(self, request: TextRequest, formatter: Callable[..., Formatter]) -> ApiRequest:
        if self.n > 1:
            raise not_offered("More than one choice", "Send one request for each.", param="n")
        if self.logprobs:
            raise not_offered("Reporting log probabilities", "Leave `logprobs` out.", param="logprobs")
        if self.max_tokens == 0:
            raise RequestError("`max_tokens` should be 1 or more, or left out.", param="max_tokens")
        max_tokens = self.max_tokens if self.max_tokens > 0 else None
        formatter = partial(formatter, include_usage=self.stream_options.include_usage)
        return ApiRequest(request, self.model, self.sampling(), max_tokens, self.stream, formatter)


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ReasoningFields(Body):
    effort: Effort | None = None
    enabled: bool | None = None


class ChatFields(CommonFields):
    messages: Annotated[Messages, Field(min_length=1)]
    tools: Tools = Field(default_factory=list)
    tool_choice: Annotated[ToolChoice, PlainValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    functions: list[Any] = Field(default_factory=list)
    think: bool | None = Field(None, validation_alias=AliasChoices("think", "enable_thinking"))
    reasoning_effort: Effort | None = None
    reasoning: ReasoningFields = Field(default_factory=ReasoningFields)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False

    def request(self) -> ChatRequest:
        if self.functions and not self.tools:
            raise not_offered("The retired `functions` field", "Send `tools`.", param="functions")
        variables = dict(self.chat_template_kwargs)
        effort = self.reasoning_effort or self.reasoning.effort
        by_effort = None if effort is None else effort not in ("none", "minimal")
        switches = (self.think, variables.pop("enable_thinking", None), self.reasoning.enabled, by_effort)
        return ChatRequest(
            messages=tuple(message.message() for message in self.messages),
            tools=tuple(tool.tool() for tool in self.tools),
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            schema=self.response_format,
            thinking=next((switch for switch in switches if isinstance(switch, bool)), None),
            reasoning_effort=effort if by_effort else None,
            continue_final_message=self.continue_final_message,
            template_variables=variables,
            stop=self.stop,
        )


class CompletionFields(CommonFields):
    prompt: Annotated[str | tuple[int, ...], PlainValidator(_prompt)]
    suffix: str = ""
    echo: bool = False

    def request(self) -> RawRequest:
        if self.echo:
            raise not_offered("Echoing the prompt", "Leave `echo` out.", param="echo")
        return RawRequest(self.prompt, self.suffix or None, self.response_format, self.stop)


def chat(fields: object) -> ApiRequest:
    body = validate(ChatFields, fields)
    return body.neutral(body.request(), ChatFormatter)


def completion(fields: object) -> ApiRequest:
    body = validate(CompletionFields, fields)
    return body.neutral(body.request(), CompletionFormatter)
