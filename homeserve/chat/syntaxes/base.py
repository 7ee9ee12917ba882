"""What every tool-call syntax provides: a reader for its calls, and a grammar that forces one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from homeserve.chat.events import Text, ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import MalformedCall, Scanner, Steps, load_json

Tools = Mapping[str, Schema]
"""The schema of each tool's arguments, by the tool's name."""


class ToolSyntax(ABC):
    name: str
    opener: str
    """What a call starts with."""
    markers: tuple[str, ...] = ()
    """Other tags that the reader needs to see."""
    telltale = ""
    """What a template's own calls must contain, where reading them back does not tell two syntaxes apart."""
    separator = ""
    """What stands between two calls."""
    one_call_a_turn = False
    answer_opener = ""
    """What an answer that is not a call starts with."""

    @abstractmethod
    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        """Reads what follows one opener, or raises MalformedCall."""

    @abstractmethod
    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        """One whole call to this tool."""

    def calls_grammar(self, lark: Lark, call: str, most: int) -> str:
        if most == 1 or self.one_call_a_turn:
            return call
        return f"{call} ({lark.markup(self.separator)} {call}){{0,{most - 1}}}"

    def read(self, scanner: Scanner, tools: Tools) -> Steps[None]:
        """Reads a reply, from the end of its thought."""
        if not tools:
            yield from scanner.relay(Text)
        while (yield from scanner.relay(Text, self.opener)):
            yield from self.calls_or_text(scanner, tools, self.opener)

    def calls_or_text(self, scanner: Scanner, tools: Tools, opened_with: str) -> Steps[None]:
        """A bad call is passed on as the text it is. One that the token limit cut short is dropped."""
        scanner.mark()
        try:
            calls = yield from self.read_calls(scanner, tools)
        except MalformedCall:
            if scanner.cut_short:
                scanner.unread = ""
            else:
                yield Text(opened_with + scanner.since_mark())
        else:
            yield from calls


def checked_call(name: Any, arguments: Any, tools: Tools) -> ToolCall:
    if isinstance(arguments, str):
        arguments = load_json(arguments or "{}")
    if not isinstance(name, str) or name not in tools or not isinstance(arguments, dict):
        raise MalformedCall
    return ToolCall(name, arguments)


def call_from_json(value: Any, tools: Tools) -> ToolCall:
    """From an object with a name and arguments, which some models call parameters."""
    if not isinstance(value, dict):
        raise MalformedCall
    arguments = value.get("arguments", value.get("parameters"))
    return checked_call(value.get("name"), {} if arguments is None else arguments, tools)


def json_call_grammar(lark: Lark, name: str, schema: Schema, arguments_key: str = "arguments") -> str:
    head = f'{{"name": {lark.text(name)}, "{arguments_key}": '
    return f'{lark.text(head)} {lark.json(schema)} "}}"'
