"""Parse a request's messages, in any client's spelling, into `Message`s."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Annotated, Literal

from pydantic import AliasChoices, ConfigDict, Field, field_validator, model_validator

from homeserve.api.body import Body
from homeserve.api.fields.content import Content, Reading, labelled
from homeserve.api.fields.tools import FREE_TEXT, MAX_TOOLS, flat_name, unwrapped
from homeserve.api.ignored import keys
from homeserve.chat.events import ToolCall
from homeserve.chat.pictures import pieces_of, with_pieces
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
_PICTURE_PLACE = "[img]"  # where Ollama puts the next of a message's `images`


class CallFields(Body):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    also_read = keys("type", "index")

    id: str = Field("", validation_alias=AliasChoices("call_id", "id"))
    name: str = ""
    namespace: str = ""
    arguments: object = Field(None, validation_alias=AliasChoices("arguments", "args"))
    input: object = None

    _unwrap = model_validator(mode="before")(unwrapped)

    def call(self, reading: Reading, path: str) -> ToolCall:
        if self.arguments and self.input:
            reading.ignored.append(f"{path}.input")
        given = self.arguments or ({FREE_TEXT: self.input} if isinstance(self.input, str) else self.input)
        arguments = reading.arguments(given, f"{path}.arguments")
        return ToolCall(flat_name(self.namespace, self.name), arguments, self.id)


class MessageFields(Body):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    role: str = Field(max_length=256)
    content: object = None
    refusal: object = None
    reasoning: object = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: list[CallFields] = Field([], max_length=MAX_TOOLS)
    function_call: CallFields | None = None
    tool_call_id: str = ""
    is_error: bool = False
    name: str = Field("", validation_alias=AliasChoices("tool_name", "name"))
    images: list[str] = Field(default_factory=list, fail_fast=True)
    begun: bool = Field(False, validation_alias=AliasChoices("prefix", "partial"))
    """This message is a partial reply to continue, as DeepSeek's, Mistral's and Kimi's APIs mark one."""
    clear_at: Literal["next_user_message", "never"] = "never"
    """When Anthropic's system message is no longer shown."""

    @field_validator("tool_calls", "images", mode="before")
    @classmethod
    def _listed(cls, items: object) -> object:
        """Wrap a lone item in a list, and read `{}`, which is how Lua writes an empty list, as one."""
        return items if isinstance(items, list) else [items] if items else []

    @property
    def is_thought(self) -> bool:
        return self.role.lower() in _THOUGHT_ROLES

    @property
    def known_role(self) -> Role:
        return _ROLES.get(self.role.strip().lower(), "user")

    def read(self, reading: Reading, path: str) -> tuple[list[Message], RequestError | None]:
        """Return this message and the tool results inside it, in order, and any part's error."""
        role = self.known_role
        blank = (
            Message(role, tool_call_id=self.tool_call_id, name=self.name) if role == "tool" else Message(role)
        )
        content = Content(reading, f"{path}.content", blank)
        has_thought = isinstance(self.reasoning, str | list)
        if has_thought:
            content.add_thought(self.reasoning)
        before, said = self._with_pictures()
        content.add(before)
        if role == "tool":
            content.add_result(said, failed=self.is_error)
        elif self.is_thought:
            content.add_thought(said)
        else:
            content.add(said)
        content.add(self.refusal)
        calls = self.tool_calls or ([self.function_call] if self.function_call else [])
        for call in calls if role != "tool" else ():
            content.add_call(call.call(reading, f"{path}.tool_calls"))
        unused = {
            "name": role == "assistant" and self.name,  # as a label, the model would copy it into its replies
            "tool_call_id": role != "tool" and self.tool_call_id,
            "reasoning": not has_thought and self.reasoning,
            "is_error": role != "tool" and self.is_error,
            "tool_calls": role == "tool" and calls,
            "function_call": self.tool_calls and self.function_call,
        }
        reading.ignored += [f"{path}.{name}" for name, value in unused.items() if value]
        return [self._with_speaker(message) for message in content.messages()], content.refusal

    def _with_pictures(self) -> tuple[list[object], object]:
        """Split `images` into those that go before the content, and the content with the others in place."""
        pictures: list[object] = [{"type": "image", "data": image} for image in self.images if image]
        if not (pictures and isinstance(self.content, str)):
            return pictures, self.content
        first, *texts = self.content.split(_PICTURE_PLACE, len(pictures))
        return pictures[len(texts) :], [first, *chain(*zip(pictures, texts, strict=False))]

    def _with_speaker(self, message: Message) -> Message:
        """Write an unknown role and the speaker's name into the text, since templates show neither."""
        odd_role = "" if self.role.strip().lower() in _ROLES else self.role
        speaker = " ".join(filter(None, (odd_role, self.name)))
        if not speaker or message.role not in ("user", "system"):
            return message
        return with_pieces(message, labelled(speaker, pieces_of(message)))


Messages = Annotated[list[MessageFields], Field(max_length=MAX_MESSAGES)]


def conversation(
    sent: Sequence[MessageFields], param: str, reading: Reading, *, in_pieces: bool = False
) -> list[Message]:
    """Convert the messages. With `in_pieces`, merge consecutive assistant ones. Raises RequestError."""
    roles = [fields.known_role for fields in sent]
    answered = max((index for index, role in enumerate(roles) if role != "system"), default=-1)
    last_asked = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    turns: list[list[Message]] = []
    turn_is_open = False
    for index, fields in enumerate(sent):
        read, refusal = fields.read(reading, param)
        if refusal and index == answered == last_asked:
            refusal.param = f"{param}[{index}]"
            refusal.message = f"`{refusal.param}`: {refusal.message}"
            raise refusal
        if fields.clear_at == "next_user_message" and index < last_asked:
            continue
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
    if any(first.tool_calls and not then.tool_calls for turn in turns for first, then in pairwise(turn)):
        reading.ignored.append(f"{param}.order")  # a template writes a turn's calls after all of its text
    return [_joined(turn) if turn[1:] else turn[0] for turn in turns]


def lone_message(fields: MessageFields, param: str, reading: Reading) -> list[Message]:
    """Convert a message that has a field of its own, such as the system text. Raises RequestError."""
    read, refusal = fields.read(reading, param)
    if refusal:
        refusal.param = param
        raise refusal
    return [message for message in read if message != Message("system")]


def instructions(content: object, param: str, reading: Reading) -> list[Message]:
    """Make a system message, unless it is empty, from a dialect's separate field. Raises RequestError."""
    return lone_message(MessageFields(role="system", content=content), param, reading)


def _joined(turn: Sequence[Message]) -> Message:
    thoughts = dict.fromkeys(filter(None, (m.reasoning for m in turn)))  # A client may keep a thought twice.
    calls = tuple(call for message in turn for call in message.tool_calls)
    whole = replace(turn[0], reasoning="\n".join(thoughts), tool_calls=calls)
    return with_pieces(whole, [piece for message in turn for piece in pieces_of(message)])
