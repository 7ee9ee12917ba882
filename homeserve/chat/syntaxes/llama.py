"""Llama 3: the whole reply is `{"name": N, "parameters": {...}}`, perhaps after `<|python_tag|>`."""

from homeserve.chat.events import Text, ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.syntaxes.base import Tools, ToolSyntax, call_from_json, json_call_grammar

# No tag announces a call, so only a reply that starts like one is held back.
_CALL_STARTS = ('{"name"', '{ "name"', '{"type": "function"', '{"type":"function"', "{\n")


class Llama(ToolSyntax):
    name = "llama3"
    opener = '{"name"'
    telltale = '|>\n\n{"name"'  # Straight after the turn's header: other families wrap the same JSON.
    one_call_a_turn = True

    def read(self, scanner: Scanner, tools: Tools) -> Steps[None]:
        # <|python_tag|> never gets here: it is hidden like any control token that no reader asks for.
        before = yield from scanner.spaces()
        while tools and (yield from scanner.peek(*_CALL_STARTS)):
            yield from self.calls_or_text(scanner, tools, before)
            before = (yield from scanner.accept(";", ",")) or ""
            before += yield from scanner.spaces()
        yield Text(before)
        yield from scanner.relay(Text)

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        return [call_from_json((yield from scanner.json_value()), tools)]

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        return json_call_grammar(lark, name, schema, "parameters")
