"""LFM2 and LFM2.5: `<|tool_call_start|>[N(K=V, ...), ...]<|tool_call_end|>`, which is nearly Python."""

import re
from collections.abc import Sequence
from typing import Any

from homeserve.chat import schemas
from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.syntaxes.base import (
    Tools,
    WritableSyntax,
    checked_call,
    read_json_call,
    read_list,
    to_json,
)
from homeserve.chat.syntaxes.literals import read_members, written_key
from homeserve.chat.syntaxes.tag_values import python_booleans

_NAME_END = re.compile(r"[(<\]\n]")


class Lfm(WritableSyntax):
    name = "lfm2"
    opener, closer = "<|tool_call_start|>", "<|tool_call_end|>"
    separator = ", "
    template_hints = ("List of tools: ", "<|im_start|>")

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        if not (yield from scanner.peek("[")):
            return [(yield from _read_call(scanner, tools))]
        return (yield from read_list(scanner, lambda: _read_call(scanner, tools)))

    def untagged_starts(self, name: str) -> tuple[str, ...]:
        return (f"[{name}(",)

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        members = [
            (f"{lark.text(written_key(key) + '=')} {_value_grammar(lark, value, schema)}", required)
            for key, value, required in schemas.members(schema, schema)
        ]
        return f'{lark.text(name + "(")} {lark.sequence(members, ", ")} ")"'

    def calls_grammar(self, lark: Lark, call: str, most: int) -> str:
        calls = super().calls_grammar(lark, call, most)
        return f'{lark.markup(self.opener)} "[" {calls} "]" {lark.markup(self.closer)}'

    def write(self, calls: Sequence[ToolCall]) -> str:
        def written(call: ToolCall) -> str:
            pairs = (
                f"{written_key(key)}={value if isinstance(value, bool | None) else to_json(value)}"
                for key, value in call.arguments.items()
            )
            return f"{call.name}({', '.join(pairs)})"

        return f"{self.opener}[{self.separator.join(map(written, calls))}]{self.closer}"


def _read_call(scanner: Scanner, tools: Tools) -> Steps[ToolCall]:
    yield from scanner.spaces()
    if (yield from scanner.peek("{")):  # These models write JSON when the system text asks for it.
        return (yield from read_json_call(scanner, tools))
    name = yield from scanner.word(_NAME_END)
    yield from scanner.expect("(")
    return checked_call(name, (yield from read_members(scanner, (")",))), tools)


def _value_grammar(lark: Lark, schema: Any, root: Schema) -> str:
    """Allow a value as JSON, or in the Python spelling that the model is more likely to start."""
    target, ways = schemas.resolved(schema, root), [lark.json(schemas.standalone(schema, root))]
    if schemas.is_free_text(target):
        ways.append(r"/'[^'\\]*'/")
    elif choices := schemas.string_choices(target):
        ways += [lark.text(f"'{choice}'") for choice in choices if not set(choice) & set("'\\")]
    return lark.either(ways + python_booleans(target))
