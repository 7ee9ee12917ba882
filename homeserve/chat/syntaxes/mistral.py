"""Mistral's three generations of `[TOOL_CALLS]`."""

from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import MalformedCall, Scanner, Steps
from homeserve.chat.syntaxes.base import Tools, ToolSyntax, call_from_json, checked_call, json_call_grammar


class Mistral(ToolSyntax):
    """Ministral 3 and Devstral: `[TOOL_CALLS]N[ARGS]{...}`."""

    name = "mistral"
    opener = "[TOOL_CALLS]"
    markers = ("[ARGS]", "[CALL_ID]")

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        head, _ = yield from scanner.until("[ARGS]")
        name = head.partition("[CALL_ID]")[0].strip()
        return [checked_call(name, (yield from scanner.json_value()), tools)]

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        head = f"{lark.markup(self.opener)} {lark.text(name)} {self._id_grammar(lark)}"
        return f"{head} {lark.markup('[ARGS]')} {lark.json(schema)}"

    def _id_grammar(self, lark: Lark) -> str:
        return ""


class MistralWithIds(Mistral):
    """Mistral Small 3.2: `[TOOL_CALLS]N[CALL_ID]id[ARGS]{...}`."""

    name = "mistral-ids"
    telltale = "[CALL_ID]"

    def _id_grammar(self, lark: Lark) -> str:
        return f"({lark.markup('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"


class MistralList(ToolSyntax):
    """Mistral Nemo and 7B: `[TOOL_CALLS][{"name": N, "arguments": {...}}, ...]`."""

    name = "mistral-list"
    opener = "[TOOL_CALLS]"
    separator = ", "

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        yield from scanner.expect("[")
        calls = []
        try:
            while True:
                calls.append(call_from_json((yield from scanner.json_value()), tools))
                if (yield from scanner.expect(",", "]")) == "]":
                    return calls
        except MalformedCall:
            if not (calls and scanner.ended):
                raise
        scanner.unread = ""
        return calls

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        return json_call_grammar(lark, name, schema)

    def calls_grammar(self, lark: Lark, call: str, most: int) -> str:
        return f'{lark.markup(self.opener)} " "? "[" {super().calls_grammar(lark, call, most)} "]"'
