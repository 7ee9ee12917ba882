"""Gemma 4: `<|tool_call>call:N{K:<|"|>text<|"|>,K:1}<tool_call|>`.

This is JSON with bare keys and a token for a quotation mark. Plain JSON is what the grammar falls back on
for rules that it cannot put in Gemma's own notation.
"""

import re
from typing import Any

from homeserve.chat import schemas
from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.syntaxes.base import Tools, ToolSyntax, checked_call
from homeserve.chat.syntaxes.literals import QUOTE_TOKEN, read_members, written_key

_NAME_END = re.compile(r"[{(<\n]")


class Gemma(ToolSyntax):
    name = "gemma4"
    opener, closer = "<|tool_call>", "<tool_call|>"
    markers = (QUOTE_TOKEN,)

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        yield from scanner.accept("call:")
        name = yield from scanner.word(_NAME_END)
        yield from scanner.expect("{", "(")
        return [checked_call(name, (yield from read_members(scanner, ("}", ")"))), tools)]

    def untagged_starts(self, name: str) -> tuple[str, ...]:
        return (f"call:{name}{{",)

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        head = f"{lark.markup(self.opener)} {lark.text(f'call:{name}')}"
        return f"{head} {_value_grammar(lark, schema, schema)} {lark.markup(self.closer)}"


def _value_grammar(lark: Lark, schema: Any, root: Schema) -> str:
    if isinstance(schema, dict):
        quote, target = lark.markup(QUOTE_TOKEN), schemas.resolved(schema, root)
        if schemas.is_free_text(target):
            return f"{quote} {lark.through(QUOTE_TOKEN)}"
        if choices := schemas.string_choices(target):
            return f"{quote} {lark.either(map(lark.text, choices))} {quote}"
        if schema.get("type") == "array" and not schema.keys() & {"minItems", "maxItems", "prefixItems"}:
            item = lark.rule(_value_grammar(lark, schema.get("items"), root))
            return f'"[" ({item} ("," {item})*)? "]"'
        if schema.get("type") == "object" and schema.get("additionalProperties") is False:
            members = [  # Sorted, as the template shows them.
                (f"{lark.text(written_key(key) + ':')} {_value_grammar(lark, value, root)}", required)
                for key, value, required in sorted(schemas.members(schema, root), key=lambda found: found[0])
            ]
            return f'"{{" {lark.sequence(members, ",")} "}}"'
    return lark.json(schemas.standalone(schema, root))
