"""The three generations of Mistral's `[TOOL_CALLS]` syntax."""

import re

from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.syntaxes.base import (
    Tools,
    ToolSyntax,
    checked_call,
    json_call_grammar,
    json_call_starts,
    read_json_call,
    read_list,
)
from homeserve.chat.syntaxes.literals import read_object

_NAME_END = re.compile(r"[\[{\n]")


class Mistral(ToolSyntax):
    """Ministral 3 and Devstral: `[TOOL_CALLS]N[ARGS]{...}`."""

    name = "mistral"
    opener = "[TOOL_CALLS]"
    markers = ("[ARGS]", "[CALL_ID]")

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        name = yield from scanner.word(_NAME_END)
        if (yield from scanner.accept("[CALL_ID]")):
            yield from scanner.word(_NAME_END)
        yield from scanner.accept("[ARGS]")
        return [checked_call(name, (yield from read_object(scanner)), tools)]

    def untagged_starts(self, name: str) -> tuple[str, ...]:
        return f"{name}[ARGS]", f"{name}[CALL_ID]", f'{name}{{"'

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        head = f"{lark.markup(self.opener)} {lark.text(name)} {self._id_grammar(lark)}"
        return f"{head} {lark.markup('[ARGS]')} {lark.json(schema)}"

    def _id_grammar(self, lark: Lark) -> str:
        return ""


class MistralWithIds(Mistral):
    """Mistral Small 3.2: `[TOOL_CALLS]N[CALL_ID]id[ARGS]{...}`."""

    name = "mistral-ids"
    signature = "[CALL_ID]"

    def _id_grammar(self, lark: Lark) -> str:
        return f"({lark.markup('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"


class MistralList(ToolSyntax):
    """Mistral Nemo and 7B: `[TOOL_CALLS][{"name": N, "arguments": {...}}, ...]`."""

    name = "mistral-list"
    opener = "[TOOL_CALLS]"
    separator = ", "

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        return read_list(scanner, lambda: read_json_call(scanner, tools))

    def untagged_starts(self, name: str) -> tuple[str, ...]:
        return tuple(f"[{start}" for start in json_call_starts(name))

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        return json_call_grammar(lark, name, schema, last_member='/, "id": "[a-zA-Z0-9]{9}"/?')

    def calls_grammar(self, lark: Lark, call: str, most: int) -> str:
        return f'{lark.markup(self.opener)} " "? "[" {super().calls_grammar(lark, call, most)} "]"'
