"""Llama 3: a line that is `{"name": N, "parameters": {...}}`, perhaps after `<|python_tag|>`.

That tag never gets here: it is hidden like any control token that no reader asks for.
"""

from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.syntaxes.base import Tools, ToolSyntax, json_call_grammar, read_json_call, to_json


class Llama(ToolSyntax):
    name = "llama3"
    opener = '{"name"'
    signature = '|>\n\n{"name"'  # Straight after the turn's header: other families wrap the same JSON.
    separator = "\n"
    one_call_a_turn = True

    @property
    def openers(self) -> tuple[str, ...]:
        return ()

    def untagged_starts(self, name: str) -> tuple[str, ...]:
        named = f'"name": {to_json(name)}'
        return f"{{{named}", f'{{"type": "function", {named}'

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        call = yield from read_json_call(scanner, tools)
        yield from scanner.accept(";", ",")
        return [call]

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        return json_call_grammar(lark, name, schema, "parameters")
