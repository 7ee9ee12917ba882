"""A conversation's history, as any client keeps it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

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
    images: Annotated[list[str], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)] = Field(
        default_factory=list
    )
    begun: bool = Field(False, validation_alias=AliasChoices("prefix", "partial"))
    """DeepSeek's, Mistral's and Kimi's sign that the reply is to go on from this."""

    @property
    def is_thought(self) -> bool:
        return self.role.lower() in _THOUGHT_ROLES

    def read(self) -> tuple[list[Message], RequestError | None]:
        """The tool results that it holds, then the message itself; and why a part was left out."""
        role = _ROLES.get(self.role.strip().lower())
        content = read_result(self.content) if role == "tool" else Content()
        if role != "tool":
            content.add(self.content)
        content.add_images(list(filter(None, self.images)))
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
    """`in_pieces` says that an assistant's turn may arrive as several messages. Raises RequestError."""
    messages: list[Message] = []
    turn_is_open = False
    for index, fields in enumerate(sent):
        read, refusal = fields.read()
        if refusal and index == len(sent) - 1 and read[-1].role == "user":
            refusal.param = f"{param}[{index}]"
            refusal.message = f"`{refusal.param}`: {refusal.message}"
            raise refusal
        for message in read:
            if turn_is_open and message.role == "assistant":
                message = _joined(messages.pop(), message)
            messages.append(message)
            turn_is_open = message.role == "assistant" and (in_pieces or fields.is_thought)
    if len(messages) > MAX_MESSAGES:
        raise RequestError(
            f"`{param}` should have at most {MAX_MESSAGES} items, results included.", param=param
        )
    return messages


def instructions(content: Any) -> list[Message]:
    """The system text of a dialect that keeps it apart from the messages."""
    read = Content()
    read.add(content)
    return [Message("system", read.text)] if read.text else []


def _joined(first: Message, second: Message) -> Message:
    return replace(
        first,
        content=_lines(first.content, second.content),
        reasoning=_lines(*dict.fromkeys((first.reasoning, second.reasoning))),
        tool_calls=first.tool_calls + second.tool_calls,
        images=first.images + second.images,
    )


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))
