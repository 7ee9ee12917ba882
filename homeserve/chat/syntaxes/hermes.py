"""Hermes, Qwen2.5, Qwen3 and Granite 4: `<tool_call>{"name": N, "arguments": {...}}</tool_call>`."""

from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.syntaxes.base import Tools, ToolSyntax, call_from_json, json_call_grammar

_CLOSER = "</tool_call>"


class Hermes(ToolSyntax):
    name = "hermes"
    opener = "<tool_call>"
    markers = (_CLOSER,)
    separator = "\n"

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        call = call_from_json((yield from scanner.json_value()), tools)
        yield from scanner.close(_CLOSER)
        return [call]

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        opener, closer = lark.markup(f"{self.opener}\n"), lark.markup(f"\n{_CLOSER}")
        return f"{opener} {json_call_grammar(lark, name, schema)} {closer}"
