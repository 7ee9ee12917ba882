"""Convert older drafts, OpenAPI and sloppy schemas to JSON Schema 2020-12, regular expressions too."""

import re
from contextlib import suppress
from typing import Any

from homeserve.chat.requests import Schema
from homeserve.chat.scanner import MalformedCall, load_json
from homeserve.chat.schemas import DEFINITIONS, map_children, pointed_at, properties_of, resolved

# Keywords that are dropped: they constrain nothing, and apps give them values of any type.
_IGNORED = {"$schema", "x-guidance", "title", "description", "examples", "default", "deprecated", "$comment"}
_TYPE_ALIASES = {"str": "string", "text": "string", "int": "integer", "long": "integer", "bool": "boolean"}
_TYPE_ALIASES |= {"float": "number", "double": "number", "list": "array", "tuple": "array"}
_TYPE_ALIASES |= {"dict": "object", "none": "null", "": "any"}
_COUNTS = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_NAMED_DEFINITION = re.compile(r"#/(\$defs|definitions)/[^/]*")
_ESCAPE = r"\\[pPux]\{[^{}]*\}|\\."
_PART = re.compile(
    rf"(?P<anything>\[\^\](?![^\[]*\]))|(?P<set>\[\^?\]?(?:\\.|[^\]\\])*\])|{_ESCAPE}"
    r"|(?P<repeat>\{(?:\d+,?\d*|,\d+)\})|\(\?(?:P<|<?[=!])|.",
    re.DOTALL,
)
_SET_MEMBER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_CLASS_ESCAPE = re.compile(r"\\[dDsSwWpP]")
_BEYOND_GRAMMARS = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")
_RESPELLED = {r"\A": "^", r"\Z": "$", r"\z": "$", "(?P<": "(?<", "{": r"\{", "}": r"\}", "]": r"\]"}
_RESPELLED_IN_SET = {r"\b": r"\x08", "[": r"\[", "]": r"\]", "&": r"\x26", "~": r"\x7e"}


def standard(schema: Schema) -> Schema:
    """Convert a schema to 2020-12. Each local `$ref` then points into the definitions, for `standalone`."""
    names: dict[str, str] = {}
    pending: list[tuple[str, Any]] = []

    def rewritten(part: Any, refers_to_root: bool = True) -> Any:
        if not isinstance(part, dict):
            return part
        refers_to_root = refers_to_root and (part is schema or "$id" not in part)
        part = map_children(_modernised(part), lambda _, __, child: rewritten(child, refers_to_root))
        ref = part.get("$ref", "")
        target = pointed_at(ref, schema) if refers_to_root else None
        if target is not None and not _NAMED_DEFINITION.fullmatch(ref):
            if ref not in names:
                names[ref] = f"homeserve-{len(names)}"
                pending.append((names[ref], target))
            part["$ref"] = f"#/$defs/{names[ref]}"
        return part

    result: Schema = rewritten(schema)
    while pending:
        name, target = pending.pop()
        if isinstance(target, dict):
            target = {key: value for key, value in target.items() if key not in ("$id", *DEFINITIONS)}
        known = result.get("$defs")
        result["$defs"] = (known if isinstance(known, dict) else {}) | {name: rewritten(target)}
    return result


def standard_arguments(parameters: Schema) -> Schema:
    """A tool's parameters as the schema of one object."""
    root = standard(parameters)
    schema = resolved(root, root)
    return schema | {"type": "object", "properties": properties_of(schema)}


def _modernised(original: Schema) -> Schema:
    schema = {k: v for k, v in original.items() if k not in _IGNORED and (v is not None or k == "const")}
    _modernise_type(schema)
    _modernise_numbers(schema)
    if isinstance(required := schema.pop("required", None), list):
        schema["required"] = list(dict.fromkeys(name for name in required if isinstance(name, str)))
    if schema.get("properties") == []:
        schema["properties"] = {}
    if isinstance(schema.get("items"), list):
        if items := schema.pop("items"):
            schema["prefixItems"] = items
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    if isinstance(dependencies := schema.pop("dependencies", None), dict):
        schema["dependentSchemas"] = {
            name: {"required": rule} if isinstance(rule, list) else rule
            for name, rule in dependencies.items()
        }
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = portable(pattern)
    if isinstance(by_pattern := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {portable(pattern): child for pattern, child in by_pattern.items()}
    return schema


def _modernise_type(schema: Schema) -> None:
    kind, nullable = schema.get("type"), schema.pop("nullable", False)
    kinds = kind if isinstance(kind, list) else [kind]
    if kind is None or not all(isinstance(name, str | None) for name in kinds):
        return
    names = (str(name).lower() for name in [*kinds, *["null"] * bool(nullable)])
    kinds = list(dict.fromkeys(_TYPE_ALIASES.get(name, name) for name in names))
    schema["type"] = kinds[0] if len(kinds) == 1 else kinds
    if "any" in kinds:
        del schema["type"]
    if nullable and isinstance(choices := schema.get("enum"), list) and None not in choices:
        schema["enum"] = [*choices, None]


def _modernise_numbers(schema: Schema) -> None:
    for keyword in schema.keys() & {*_COUNTS, *_BOUNDS}:
        if isinstance(schema[keyword], str):  # Protocol Buffers writes a 64-bit number as a string.
            with suppress(MalformedCall):
                schema[keyword] = load_json(schema[keyword])
        if keyword in _COUNTS and isinstance(schema[keyword], float) and schema[keyword].is_integer():
            schema[keyword] = int(schema[keyword])
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)


def portable(pattern: str) -> str:
    """Rewrite a JavaScript or Python regular expression in the stricter syntax of Rust's libraries."""
    return _PART.sub(_portable_part, pattern)


def needs_backtracking(pattern: str) -> bool:
    """Whether a pattern has look-around, word boundaries or back-references, which no grammar can."""
    return any(_BEYOND_GRAMMARS.fullmatch(part[0]) for part in _PART.finditer(pattern))


def _portable_part(part: re.Match[str]) -> str:
    match part.lastgroup:
        case "anything":
            return r"[\s\S]"
        case "set":
            return _portable_set(part[0])
        case "repeat":
            return part[0].replace("{,", "{0,")
    return _RESPELLED.get(part[0]) or _portable_escape(part[0])


def _portable_set(text: str) -> str:
    """Escape what Rust misreads in a character class: `[`, `&&`, `~~`, `--`, and a `-` next to `\\w`."""
    opener = "[^" if text.startswith("[^") else "["
    members, spelled = _SET_MEMBER.findall(text[len(opener) : -1]), list[str]()
    for before, member, after in zip(["", *members], members, [*members[1:], ""], strict=False):
        is_range = before and after and spelled[-1] != "-" and spelled[-2:-1] != ["-"]
        if member == "-" and (not is_range or _CLASS_ESCAPE.match(before) or _CLASS_ESCAPE.match(after)):
            member = r"\-"
        spelled.append(_RESPELLED_IN_SET.get(member) or _portable_escape(member))
    return f"{opener}{''.join(spelled)}]"


def _portable_escape(text: str) -> str:
    """Rewrite a needless escape, which Rust may misread: to it, `\\<` is the start of a word."""
    if len(text) != 2 or text[0] != "\\" or text[1] in r"\.+*?()|[]{}^$":
        return text
    if text[1] == "0":
        return r"\x00"
    if not text[1].isascii():
        return text[1]
    return text if text[1].isalnum() else f"\\x{ord(text[1]):02x}"
