"""Reduce a standard JSON schema to what llguidance can compile into a grammar."""

from contextlib import suppress
from typing import Any

from homeserve.chat.requests import Schema
from homeserve.chat.schemas import (
    COMBINED,
    DEFINITIONS,
    allowed_types,
    descendants,
    map_children,
    properties_of,
    resolved,
    standalone,
    string_choices,
)
from homeserve.chat.schemas.standard import needs_backtracking, standard_arguments
from homeserve.chat.schemas.validation import validator
from homeserve.values.errors import RequestError

# Schema generators emit a number type's own limits as bounds, which the grammar compiler cannot handle.
_LARGEST_BOUND, _SMALLEST_BOUND = 2**53, 1e-15
_LARGEST_COUNT = 2**20


def enforceable(root: Schema) -> Schema:
    """Drop what cannot be compiled, and forbid unlisted properties unless the schema asks for them.

    A model left free to invent keys may never stop. The parts of an `allOf` stay open, and so do the
    definitions that they name, since each must admit the others' keys.
    """
    extended = {
        part["$ref"].rpartition("/")[2]
        for _, schema in descendants(root)
        for part in _combined_parts(schema)
        if isinstance(part, dict) and isinstance(part.get("$ref"), str)
    }

    def rewritten(schema: Any, close: bool) -> Any:
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") in ({}, True):  # How Zod spells "undefined".
            return False
        close = close and not _combined_parts(schema)

        def child_of(keyword: str, name: str, child: Any) -> Any:
            extends = keyword in ("anyOf", "oneOf") and "properties" in schema
            return rewritten(
                child, close and not extends and not (keyword in DEFINITIONS and name in extended)
            )

        held = map_children(_with_names_as_properties(_with_choices_filtered(schema, root)), child_of)
        _drop_what_cannot_compile(held)
        if isinstance(properties := held.get("properties"), dict):
            held.setdefault("type", "object")
            unlisted = held.get("additionalProperties") or {}
            held["properties"] = properties | {
                k: unlisted for k in held.get("required", ()) if k not in properties
            }
            if close and properties and not any(key in held for key in COMBINED):
                held.setdefault("additionalProperties", False)
        return held

    return rewritten(root, True) or ({"enum": []} if root.get("not") in ({}, True) else {})


def enforceable_arguments(parameters: Schema) -> Schema:
    """`enforceable` for a tool's parameters. A tool that declares none takes an empty object."""
    schema = enforceable(standard_arguments(parameters))
    return schema if any(key in schema for key in COMBINED) else {"additionalProperties": False} | schema


def outline(parameters: Schema) -> Schema:
    """Reduce a tool's parameters to a type and a description each, which any template can render."""

    def entry(schema: Any) -> Schema:
        kind = min(allowed_types(schema, parameters) - {"null"}, default="string")
        schema = resolved(schema, parameters)
        shown: Schema = {"type": kind, "description": str(schema.get("description") or "")}
        if choices := string_choices(schema):
            shown["enum"] = choices
        if kind == "array":
            shown["items"] = {"type": min(allowed_types(schema.get("items"), parameters), default="string")}
        return shown

    properties = properties_of(resolved(parameters, parameters))
    required = standard_arguments(parameters).get("required", [])
    return {
        "type": "object",
        "properties": {k: entry(v) for k, v in properties.items()},
        "required": required,
    }


def _combined_parts(schema: Schema) -> list[Any]:
    """The `allOf` and `$ref` parts, if several of them or the schema itself describe one object's keys."""
    parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
    parts = [*parts, {"$ref": schema["$ref"]}] if "$ref" in schema else parts
    return parts if len(parts) > 1 or properties_of(schema) else []


def _with_choices_filtered(schema: Schema, root: Schema) -> Schema:
    """Remove the `enum` values that break `not`, `if` or `pattern`, which a grammar may not enforce."""
    if isinstance(choices := schema.get("enum"), list) and schema.keys() & {"not", "if", "pattern"}:
        with suppress(RequestError):
            return schema | {"enum": list(filter(validator(standalone(schema, root)).is_valid, choices))}
    return schema


def _with_names_as_properties(schema: Schema) -> Schema:
    """Rewrite `propertyNames` as `properties` or `patternProperties`, which the compiler supports."""
    names, values = schema.get("propertyNames"), schema.get("additionalProperties", {})
    if not isinstance(names, dict) or properties_of(schema) or "patternProperties" in schema:
        return schema
    if choices := string_choices(names):
        return schema | {"properties": dict.fromkeys(choices, values), "additionalProperties": False}
    if isinstance(pattern := names.get("pattern"), str) and not needs_backtracking(pattern):
        return schema | {"patternProperties": {pattern: values}, "additionalProperties": False}
    return schema


def _drop_what_cannot_compile(schema: Schema) -> None:
    if needs_backtracking(str(schema.get("pattern", ""))):
        del schema["pattern"]
    for keyword in ("maxLength", "maxItems", "maxProperties"):
        if isinstance(schema.get(keyword), int) and schema[keyword] > _LARGEST_COUNT:
            del schema[keyword]
    for inclusive, exclusive, sign in (
        ("minimum", "exclusiveMinimum", -1),
        ("maximum", "exclusiveMaximum", 1),
    ):
        for keyword in (inclusive, exclusive):
            if not isinstance(bound := schema.get(keyword), int | float):
                continue
            if sign * bound > _LARGEST_BOUND:
                del schema[keyword]
            elif 0 < abs(bound) < _SMALLEST_BOUND:
                del schema[keyword]
                schema[inclusive if sign * bound > 0 else exclusive] = 0
