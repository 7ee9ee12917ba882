"""Hermes, Qwen2.5, Qwen3 and Granite 4: `<tool_call>{"name": N, "arguments": {...}}</tool_call>`."""

from collections.abc import Sequence

from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.syntaxes.base import (
    Tools,
    WritableSyntax,
    json_call_grammar,
    json_call_starts,
    read_json_call,
    to_json,
)


class Hermes(WritableSyntax):
    name = "hermes"
    opener, closer = "<tool_call>", "</tool_call>"
    separator = "\n"

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        call = yield from read_json_call(scanner, tools, self.closer)
        yield from scanner.accept("}")  # One brace too many is as common as one too few.
        return [call]

    def untagged_starts(self, name: str) -> tuple[str, ...]:
        return json_call_starts(name)

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        opener, closer = lark.markup(f"{self.opener}\n"), lark.markup(f"\n{self.closer}")
        return f"{opener} {json_call_grammar(lark, name, schema)} {closer}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        bodies = (to_json({"name": call.name, "arguments": call.arguments}) for call in calls)
        return self.separator.join(f"{self.opener}\n{body}\n{self.closer}" for body in bodies)


class Generic(Hermes):
    """The fallback for a template with no known syntax: the system prompt asks for Hermes's form."""

    name = "generic"
