"""Helpers to walk and query a JSON schema. The submodules run only in the tokenizer processes.

`standard` rewrites what an app sent as JSON Schema 2020-12. From that, `enforceable` derives what a grammar
can enforce, and `validation` checks a strict reply against all of it.
"""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from homeserve.chat.requests import Schema

DEFINITIONS = ("$defs", "definitions")
COMBINED = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties")

_ONE_SCHEMA = {"items", "additionalProperties", "additionalItems", "contains", "propertyNames", "not"}
_ONE_SCHEMA |= {"if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_LONGEST_REF_CHAIN = 16


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


def map_children(schema: Schema, change: Callable[[str, str, Any], Any]) -> Schema:
    """Copy a schema, replacing each direct subschema with `change(keyword, name, subschema)`."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            changed[keyword] = {name: change(keyword, name, child) for name, child in value.items()}
        elif keyword in _SCHEMA_LISTS and isinstance(value, list):
            changed[keyword] = [change(keyword, "", child) for child in value]
        elif keyword in _ONE_SCHEMA:
            changed[keyword] = change(keyword, "", value)
    return changed


def children(schema: Any) -> list[tuple[str, str, Any]]:
    found: list[tuple[str, str, Any]] = []
    if isinstance(schema, dict):
        map_children(schema, lambda *child: found.append(child))
    return found


def descendants(schema: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Schema]]:
    """This schema and all inside it, each with the names that lead to it."""
    if isinstance(schema, dict):
        yield path, schema
        for _, name, child in children(schema):
            yield from descendants(child, (*path, name) if name else path)


def pointed_at(reference: object, root: Schema) -> Any:
    """The part of `root` that a local `$ref` names, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for key in unquote(reference).split("/")[1:]:
        steps = {str(i): item for i, item in enumerate(target)} if isinstance(target, list) else target
        target = steps.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(steps, dict) else None
    return target


def resolved(schema: Any, root: Schema) -> Schema:
    """Follows local `$ref`s, and the `allOf` of one that older generators wrap around them."""
    for _ in range(_LONGEST_REF_CHAIN):
        match schema:
            case {"$ref": ref, **rest} if isinstance(target := pointed_at(ref, root), dict):
                schema = target | rest
            case {"allOf": [dict(target)], **rest} if "properties" not in rest:
                schema = target | rest
            case _:
                break
    return schema if isinstance(schema, dict) else {}


def standalone(schema: Any, root: Schema) -> Any:
    """Copy `root`'s definitions into one of its subschemas, so that it can be used alone."""
    if not any("$ref" in part for _, part in descendants(schema)):
        return schema
    return schema | {key: root[key] for key in DEFINITIONS if key in root}


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def members(schema: Schema, root: Schema) -> Iterator[tuple[str, Any, bool]]:
    """Yield (name, schema, required) for each property, except optional ones that no value can satisfy."""
    for name, value in properties_of(schema).items():
        required = name in schema.get("required", ())
        if required or (value is not False and resolved(value, root).get("enum") != []):
            yield name, value, required


def allowed_types(schema: Any, root: Schema, depth: int = 4) -> set[str]:
    """The JSON types that a value may have. Empty when the schema does not say."""
    schema = resolved(schema, root)
    kind, options = schema.get("type"), schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if kind:
        types = {str(name) for name in (kind if isinstance(kind, list) else [kind])}
        return types | {"integer"} if "number" in types else types
    if isinstance(options, list) and depth:
        # Options that refer to each other would take exponential time, so long lists are not followed.
        depth = depth - 1 if len(options) <= 4 else 0
        return set().union(*(allowed_types(option, root, depth) for option in options))
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return set(map(json_type, values)) if isinstance(values, list) else set()


def string_choices(schema: Schema) -> list[str]:
    """The strings that an `enum` or `const` offers, if it offers nothing else."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and all(isinstance(value, str) for value in values) else []


def is_free_text(schema: Schema) -> bool:
    rules = ("enum", "const", "pattern", "format", "minLength", "maxLength", *COMBINED)
    return schema.get("type") == "string" and not any(rule in schema for rule in rules)
