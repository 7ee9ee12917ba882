"""Kimi K2: `<|tool_call_begin|>functions.N:0<|tool_call_argument_begin|>{...}<|tool_call_end|>`."""

import re

from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.syntaxes.base import Tools, ToolSyntax, checked_call
from homeserve.chat.syntaxes.literals import read_object

_ARGUMENTS = "<|tool_call_argument_begin|>"
_ID_END = re.compile(r"[<{\n]")
_INDEX = re.compile(r":\d+$")


class Kimi(ToolSyntax):
    name = "kimi"
    section = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
    opener, closer = "<|tool_call_begin|>", "<|tool_call_end|>"
    markers = (_ARGUMENTS,)

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        name = _INDEX.sub("", (yield from scanner.word(_ID_END)))
        yield from scanner.spaces()
        yield from scanner.accept(_ARGUMENTS)
        return [checked_call(name, (yield from read_object(scanner)), tools)]

    def untagged_starts(self, name: str) -> tuple[str, ...]:
        return (f"functions.{name}:",)

    def call_id(self, call: ToolCall, index: int) -> str:
        """Put the tool's name in the id, since Kimi's template writes only the id."""
        return f"functions.{call.name}:{index}"

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        head = f"{lark.markup(self.opener)} {lark.text(f'functions.{name}:')} /[0-9]{{1,4}}/"
        return f"{head} {lark.markup(_ARGUMENTS)} {lark.json(schema)} {lark.markup(self.closer)}"
