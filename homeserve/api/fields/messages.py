"""Parse a request's messages, in any client's spelling, into `Message`s."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AliasChoices, ConfigDict, Field, field_validator, model_validator

from homeserve.api.body import Body
from homeserve.api.fields.content import Content, arguments_of, read_result
from homeserve.api.fields.tools import FREE_TEXT, MAX_TOOLS, flat_name, unwrapped
from homeserve.chat.events import ToolCall
from homeserve.chat.requests import Message, Role
from homeserve.values.errors import RequestError

MAX_MESSAGES = 10_000

_THOUGHT_ROLES = ("thinking", "reasoning")  # Continue keeps a thought as a message of its own.
_SPELLINGS: dict[Role, tuple[str, ...]] = {
    "system": ("developer",),
    "user": ("human", ""),
    "assistant": ("model", "ai", "bot", "chatbot", *_THOUGHT_ROLES),
    "tool": ("function", "ipython", "observation", "tool_result", "tool_response"),
}
_ROLES = {spelling: role for role, others in _SPELLINGS.items() for spelling in (role, *others)}


class CallFields(Body):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str = Field("", validation_alias=AliasChoices("call_id", "id"))
    name: str = ""
    namespace: str = ""
    arguments: object = Field(None, validation_alias=AliasChoices("arguments", "args", "action"))
    input: object = None

    _unwrap = model_validator(mode="before")(unwrapped)

    def call(self) -> ToolCall:
        is_free_text = isinstance(self.input, str)
        arguments = {FREE_TEXT: self.input} if is_free_text else arguments_of(self.arguments or self.input)
        return ToolCall(flat_name(self.namespace, self.name), arguments, self.id)


class MessageFields(Body):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    role: str = Field(max_length=256)
    content: object = Field(None, validation_alias=AliasChoices("content", "refusal"))
    reasoning: object = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: list[CallFields] = Field([], max_length=MAX_TOOLS)
    function_call: CallFields | None = None
    tool_call_id: str = ""
    name: str = Field("", validation_alias=AliasChoices("tool_name", "name"))
    images: list[str] = Field(default_factory=list, fail_fast=True)
    begun: bool = Field(False, validation_alias=AliasChoices("prefix", "partial"))
    """This message is a partial reply to continue, as DeepSeek's, Mistral's and Kimi's APIs mark one."""

    @field_validator("tool_calls", "images", mode="before")
    @classmethod
    def _listed(cls, items: object) -> object:
        """Wrap a lone item in a list, and read `{}`, which is how Lua writes an empty list, as one."""
        return items if isinstance(items, list) else [items] if items else []

    @property
    def is_thought(self) -> bool:
        return self.role.lower() in _THOUGHT_ROLES

    def read(self) -> tuple[list[Message], RequestError | None]:
        """Return the tool results inside this message, then the message itself, and any part's error."""
        role = _ROLES.get(self.role.strip().lower())
        content = read_result(self.content) if role == "tool" else Content()
        if role != "tool":
            content.add(self.content)
        content.add_images(self.images)
        text, thoughts = content.text, content.thoughts
        if self.is_thought:
            text, thoughts = "", [text, *thoughts]
        elif isinstance(self.reasoning, str) and self.reasoning not in thoughts:
            thoughts = [self.reasoning, *thoughts]
        calls = self.tool_calls or ([self.function_call] if self.function_call else [])
        message = Message(
            role or "user",
            text if role else f"{self.role}: {text}",
            _lines(*thoughts),
            (*(call.call() for call in calls), *content.calls),
            self.tool_call_id,
            self.name,
            tuple(content.images),
        )
        only_results = content.results and not (text or message.images or message.tool_calls)
        return [*content.results, *([] if only_results else [message])], content.refusal


Messages = Annotated[list[MessageFields], Field(max_length=MAX_MESSAGES)]


def conversation(sent: Sequence[MessageFields], param: str, *, in_pieces: bool = False) -> list[Message]:
    """Convert the messages. With `in_pieces`, merge consecutive assistant ones. Raises RequestError."""
    turns: list[list[Message]] = []
    turn_is_open = False
    for index, fields in enumerate(sent):
        read, refusal = fields.read()
        if refusal and index == len(sent) - 1 and read[-1].role == "user":
            refusal.param = f"{param}[{index}]"
            refusal.message = f"`{refusal.param}`: {refusal.message}"
            raise refusal
        for message in read:
            if turn_is_open and message.role == "assistant":
                turns[-1].append(message)
            else:
                turns.append([message])
            turn_is_open = message.role == "assistant" and (in_pieces or fields.is_thought)
    if len(turns) > MAX_MESSAGES:
        raise RequestError(
            f"`{param}` should have at most {MAX_MESSAGES} items, results included.", param=param
        )
    return [_joined(pieces) if pieces[1:] else pieces[0] for pieces in turns]


def instructions(content: object) -> list[Message]:
    """Make a system message, if there is text, from a dialect's separate system field."""
    read = Content()
    read.add(content)
    return [Message("system", read.text)] if read.text else []


def _joined(pieces: Sequence[Message]) -> Message:
    return Message(
        "assistant",
        _lines(*(piece.content for piece in pieces)),
        _lines(*dict.fromkeys(piece.reasoning for piece in pieces)),  # A client may keep a thought twice.
        tuple(call for piece in pieces for call in piece.tool_calls),
        images=tuple(image for piece in pieces for image in piece.images),
    )


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))
