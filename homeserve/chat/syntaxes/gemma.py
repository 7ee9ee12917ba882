"""Gemma 4: `<|tool_call>call:N{K:<|"|>text<|"|>,K:1}<tool_call|>`.

This is JSON with bare keys and a token for a quotation mark. Plain JSON is read too, and is what the
grammar falls back on for rules that it cannot put in Gemma's own notation.
"""

import json
from typing import Any

from homeserve.chat import schemas
from homeserve.chat.events import ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import MalformedCall, Scanner, Steps, load_json
from homeserve.chat.syntaxes.base import Tools, ToolSyntax, checked_call

_QUOTE = '<|"|>'
_QUOTE_START = '<|"'  # The plain quotation mark inside the token would be met before the token's end.
_CLOSER = "<tool_call|>"
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}


class Gemma(ToolSyntax):
    name = "gemma4"
    opener = "<|tool_call>"
    markers = (_QUOTE, _CLOSER)

    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        yield from scanner.expect("call:")
        name, _ = yield from scanner.until("{")
        arguments = load_json((yield from _object_as_json(scanner)))
        yield from scanner.close(_CLOSER)
        return [checked_call(name.strip(), arguments, tools)]

    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        head = f"{lark.markup(self.opener)} {lark.text(f'call:{name}')}"
        return f"{head} {_value_grammar(lark, schema, schema)} {lark.markup(_CLOSER)}"


def _object_as_json(scanner: Scanner) -> Steps[str]:
    """Transcribes an object whose opening brace has been read."""
    parts, depth = ["{"], 1
    while depth:
        word, mark = yield from scanner.until(_QUOTE_START, '"', *"{}[],:", _CLOSER)
        word = word.strip()
        if mark == _CLOSER:
            raise MalformedCall
        if mark == _QUOTE_START:
            yield from scanner.expect(_QUOTE.removeprefix(_QUOTE_START))
            text, _ = yield from scanner.until(_QUOTE)
            parts += [word, json.dumps(text)]
        elif mark == '"':
            parts += [word, (yield from _json_string(scanner))]
        else:
            parts += [json.dumps(word) if word and mark == ":" else _PYTHON_WORDS.get(word, word), mark]
            depth += (mark in "{[") - (mark in "}]")
    return "".join(parts)


def _json_string(scanner: Scanner) -> Steps[str]:
    parts = ['"']
    while True:
        text, mark = yield from scanner.until('"', '\\"', "\\\\")
        parts += [text, mark]
        if mark == '"':
            return "".join(parts)


def _value_grammar(lark: Lark, schema: Any, root: Schema) -> str:
    if isinstance(schema, dict):
        quote = lark.markup(_QUOTE)
        if schemas.is_free_text(schema):
            return f"{quote} {lark.through(_QUOTE)}"
        if choices := schemas.string_choices(schema):
            return f"{quote} {lark.either(map(lark.text, choices))} {quote}"
        if schema.get("type") == "array" and not schema.keys() & {"minItems", "maxItems", "prefixItems"}:
            item = lark.rule(_value_grammar(lark, schema.get("items"), root))
            return f'"[" ({item} ("," {item})*)? "]"'
        if schema.get("type") == "object" and schema.get("additionalProperties") is False:
            return _object_grammar(lark, schema, root)
    return lark.json(schemas.standalone(schema, root))


def _object_grammar(lark: Lark, schema: Schema, root: Schema) -> str:
    """Members come in sorted order, as the template shows them. Built from the last one backwards."""
    members: list[str] = []  # the ways to write the members from here on
    may_be_empty = True
    following = ""  # those same members, when one has come before them
    for key, value in sorted(schemas.properties_of(schema).items(), reverse=True):
        required = key in schema.get("required", ())
        if not required and schemas.resolved(value, root).get("enum") == []:
            continue
        bare = not set(key) & set('{}[],:"')
        head = lark.text(f"{key if bare else json.dumps(key)}:")
        member = lark.rule(f"{head} {_value_grammar(lark, value, root)}")
        members = [f"{member} {following}"] + ([] if required else members)
        may_be_empty = may_be_empty and not required
        following = lark.rule(f'("," {member}){"" if required else "?"} {following}')
    body = lark.either(members) + "?" * may_be_empty if members else ""
    return f'"{{" {body} "}}"'
