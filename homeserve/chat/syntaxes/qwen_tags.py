"""Qwen3.5, Qwen3-Coder and Nemotron 3: `<tool_call><function=N><parameter=K>V</parameter>...`.

A value is bare text, so only the tool's schema can tell the number 7 from the string "7".
"""

import ast
import json
from contextlib import suppress
from typing import Any

from homeserve.chat import schemas
from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import MalformedCall, Scanner, Steps, load_json
from homeserve.chat.syntaxes.base import Tools, ToolSyntax, checked_call


class QwenTags(ToolSyntax):
    name = "qwen-tags"
    opener = "<tool_call>"
    markers = ("</tool_call>", "</function>", "</parameter>")
    separator = "\n"

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        yield from scanner.expect("<function=")
        name, _ = yield from scanner.until(">")
        schema, arguments = tools.get(name, {}), {}
        while (yield from scanner.expect("<parameter=", "</function>")) == "<parameter=":
            key, _ = yield from scanner.until(">")
            text, _ = yield from scanner.until("</parameter>")
            text = text.removeprefix("\n").removesuffix("\n")
            arguments[key] = _typed(text, schemas.properties_of(schema).get(key), schema)
        yield from scanner.close("</tool_call>")
        return [checked_call(name, arguments, tools)]

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        parts = [lark.markup(f"{self.opener}\n"), lark.text(f"<function={name}>\n")]
        for key, value in schemas.properties_of(schema).items():
            required = key in schema.get("required", ())
            if required or schemas.resolved(value, schema).get("enum") != []:
                head = lark.text(f"<parameter={key}>\n")
                parts.append(f'({head} {_value_grammar(lark, value, schema)} "\\n"){"" if required else "?"}')
        return " ".join([*parts, lark.markup("</function>\n</tool_call>")])


def _value_grammar(lark: Lark, schema: Any, root: Schema) -> str:
    target = schemas.resolved(schema, root)
    if schemas.is_free_text(target):
        return lark.through("</parameter>")
    if choices := schemas.string_choices(target):
        value = lark.either(map(lark.text, choices))
    else:
        value = lark.json(schemas.standalone(schema, root))
    return value + " " + lark.markup("\n</parameter>")


def _typed(text: str, schema: Any, root: Schema) -> Any:
    target = schemas.resolved(schema, root)
    if schemas.is_free_text(target) or text in schemas.string_choices(target):
        return text
    try:
        value = _literal(text.strip())
    except MalformedCall:
        return text
    types = schemas.allowed_types(schema, root)
    return text if "string" in types and schemas.json_type(value) not in types else value


def _literal(text: str) -> Any:
    """JSON, or Python's spelling of it, which these templates teach by printing `True` and `None`."""
    with suppress(MalformedCall):
        return load_json(text)
    try:
        return load_json(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise MalformedCall from error
