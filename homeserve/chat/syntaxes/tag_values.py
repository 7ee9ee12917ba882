"""Arguments written as bare text between tags. Only the tool's schema tells the number 7 from "7"."""

import ast
import json
from contextlib import suppress
from typing import Any

from homeserve.chat import schemas
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import MalformedCall, load_json


def is_bare_string(schema: Any, root: Schema) -> bool:
    """Whether the grammar writes this value as unquoted text. It writes any other as JSON."""
    target = schemas.resolved(schema, root)
    return schemas.is_free_text(target) or bool(schemas.string_choices(target))


def value_grammar(lark: Lark, schema: Any, root: Schema, closer: str, padding: str = "") -> str:
    """Build the grammar of a value and its closing tag."""
    target = schemas.resolved(schema, root)
    if schemas.is_free_text(target):
        return lark.through(closer)
    if choices := schemas.string_choices(target):
        value = lark.either(map(lark.text, choices))
    else:
        value = lark.either([lark.json(schemas.standalone(schema, root)), *python_booleans(target)])
    return f"{value} {lark.markup(padding + closer)}"


def python_booleans(schema: Schema) -> list[str]:
    """Grammar alternatives `True` and `False` for a boolean, since some templates print Python's."""
    is_boolean = schema.get("type") == "boolean" and not schema.keys() & {"const", "enum"}
    return ['"True"', '"False"'] if is_boolean else []


def typed_value(text: str, key: str, root: Schema) -> Any:
    schema = schemas.properties_of(root).get(key)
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
    """Parse JSON or a Python literal. Models learn the latter from templates that print `True`."""
    with suppress(MalformedCall):
        return load_json(text)
    try:
        return load_json(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise MalformedCall from error
