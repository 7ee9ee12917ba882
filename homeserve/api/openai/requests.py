"""Parse OpenAI's chat completion and completion bodies into `ApiRequest`s."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import AliasChoices, Field, PlainValidator, field_validator

from homeserve.api.body import Body, validate
from homeserve.api.dialect import ApiRequest
from homeserve.api.fields import bodies
from homeserve.api.fields.messages import Messages, conversation
from homeserve.api.fields.tools import Choice, Tools, read_choice
from homeserve.api.openai.replies import ChatFormatter, CompletionFormatter, FunctionCallFormatter


class StreamOptions(Body):
    include_usage: bool = False


class CommonFields(bodies.TextFields):
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @field_validator("max_tokens")
    @classmethod
    def _asks_for_text(cls, max_tokens: int) -> int:
        if max_tokens == 0:
            raise ValueError("should be 1 or more, or left out")
        return max_tokens


class ChatFields(CommonFields, bodies.ChatFields):
    messages: Annotated[Messages, Field(min_length=1)]
    functions: Tools = Field(default_factory=list)
    tool_choice: Annotated[Choice, PlainValidator(read_choice)] = Field(
        Choice(), validation_alias=AliasChoices("tool_choice", "function_call")
    )
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True


class CompletionFields(CommonFields):
    prompt: bodies.RawPrompt
    suffix: str = ""


def chat(fields: object) -> ApiRequest:
    body = validate(ChatFields, fields)
    if retired := bool(body.functions and not body.tools):
        body.tool_choice = replace(body.tool_choice, single=True)
    body.reading.toolbox.add(body.functions)
    messages = conversation(body.messages, "messages", body.reading)
    continuing = body.continue_final_message
    if continuing is None:
        continuing = body.messages[-1].begun or (
            not body.add_generation_prompt and body.can_continue(messages)
        )
    if not (continuing or body.add_generation_prompt):
        body.reading.ignored.append("add_generation_prompt")
    request = body.chat_request(messages, continuing=continuing)
    formatter = partial(
        FunctionCallFormatter if retired else ChatFormatter,
        include_usage=body.stream_options.include_usage,
        declared=body.reading.toolbox.declared(),
    )
    return body.neutral(request, formatter)


def completion(fields: object) -> ApiRequest:
    body = validate(CompletionFields, fields)
    formatter = partial(CompletionFormatter, include_usage=body.stream_options.include_usage)
    return body.neutral(body.raw_request(body.prompt, body.suffix), formatter)
