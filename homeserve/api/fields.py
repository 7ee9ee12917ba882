"""The parts of a request body that every dialect spells alike."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from homeserve.api.body import Body, parse_json
from homeserve.api.errors import not_offered
from homeserve.chat.events import ToolCall
from homeserve.chat.requests import Message, Role, Schema, Tool
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Sampling

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_BIASED_TOKENS = 1024

_DEFAULT = Sampling()
_ROLES: dict[str, Role] = {"developer": "system", "function": "tool"}

ModelName = Annotated[str, Field(max_length=512)]


class SamplingFields(Body):
    """Each bound keeps llama.cpp's 32-bit arithmetic finite."""

    temperature: float = Field(_DEFAULT.temperature, ge=0, le=100)
    top_k: int = Field(_DEFAULT.top_k, ge=-1, lt=2**31)
    top_p: float = Field(_DEFAULT.top_p, ge=0, le=1)
    min_p: float = Field(_DEFAULT.min_p, ge=0, le=1)
    seed: int = -1
    repeat_penalty: float = Field(
        _DEFAULT.repeat_penalty,
        ge=0.01,
        le=100,
        validation_alias=AliasChoices("repeat_penalty", "repetition_penalty"),
    )
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_BIASED_TOKENS)
    ignore_eos: bool = False
    stop: tuple[str, ...] = Field((), fail_fast=True)

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stop_strings(cls, stop: object) -> object:
        strings = [stop] if isinstance(stop, str) else stop
        return (
            [string for string in strings if string not in ("", None)] if isinstance(strings, list) else stop
        )

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            seed=None if self.seed == -1 else self.seed % 2**64,
            repeat_penalty=self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=tuple(self.logit_bias.items()),
            ignore_eos=self.ignore_eos,
        )


class FunctionFields(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: Schema = Field(default_factory=dict)


class ToolFields(Body):
    type: Literal["function"] = "function"
    function: FunctionFields

    def tool(self) -> Tool:
        return Tool(self.function.name, self.function.description, self.function.parameters)


def _arguments(arguments: object) -> object:
    """Broken arguments in the history must not fail every later turn, so they count as none."""
    if isinstance(arguments, str):
        try:
            arguments = parse_json(arguments.encode())
        except RequestError:
            return {}
    return arguments if isinstance(arguments, dict) else {}


class CalledFunctionFields(Body):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_arguments)] = Field(default_factory=dict)


class ToolCallFields(Body):
    id: str = ""
    function: CalledFunctionFields


def _flatten(content: object) -> object:
    return "\n".join(map(_part_text, content)) if isinstance(content, list) else content


def _part_text(part: object) -> str:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in ("text", "input_text", "output_text"):
            raise not_offered(f"Content of type {kind[:30]!r}", "Send text only.", param="messages")
    raise ValueError('should be text, or a list of {"type": "text", "text": ...}')


def _refuse_images(images: object) -> None:
    if images:
        raise not_offered("Reading images", "Send text only.", param="images")


NoImages = Annotated[None, BeforeValidator(_refuse_images)]


class MessageFields(Body):
    role: Role
    content: Annotated[str, BeforeValidator(_flatten)] = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking"))
    tool_calls: list[ToolCallFields] = Field([], max_length=MAX_TOOLS)
    tool_call_id: str = ""
    name: str = Field("", validation_alias=AliasChoices("tool_name", "name"))
    images: NoImages = None

    @field_validator("role", mode="before")
    @classmethod
    def _rename_role(cls, role: object) -> object:
        return _ROLES.get(role.lower(), role.lower()) if isinstance(role, str) else role

    def message(self) -> Message:
        calls = tuple(
            ToolCall(call.function.name, call.function.arguments, call.id) for call in self.tool_calls
        )
        return Message(self.role, self.content, self.reasoning, calls, self.tool_call_id, self.name)


Messages = Annotated[list[MessageFields], Field(max_length=MAX_MESSAGES)]
Tools = Annotated[list[ToolFields], Field(max_length=MAX_TOOLS)]
