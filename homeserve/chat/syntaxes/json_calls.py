"""A call as one JSON object, with a name and arguments, which several syntaxes wrap in their own tags."""

import json

from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.syntaxes.base import Tools, checked_call
from homeserve.chat.syntaxes.literals import read_object


def read_json_call(scanner: Scanner, tools: Tools, *other_ends: str) -> Steps[ToolCall]:
    """Parse `{"name": N, "arguments": {...}}`. `other_ends` may replace a forgotten last brace."""
    call = yield from read_object(scanner, *other_ends)
    arguments = call.get("arguments", call.get("parameters"))
    return checked_call(call.get("name"), {} if arguments is None else arguments, tools)


def json_call_starts(name: str) -> tuple[str, ...]:
    return tuple(f'{{"name": {to_json(name)}, "{key}"' for key in ("arguments", "parameters"))


def json_call_grammar(
    lark: Lark, name: str, schema: Schema, arguments_key: str = "arguments", last_member: str = ""
) -> str:
    head = f'{{"name": {lark.text(name)}, "{arguments_key}": '
    return f'{lark.text(head)} {lark.json(schema)} {last_member} "}}"'


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
