"""A lenient JSON parser: it allows other quotes, bare keys, `=`, Python's constants and trailing commas."""

import json
import re
from typing import Any

from homeserve.chat.scanner import MalformedCall, Scanner, Steps, load_json

QUOTE_TOKEN = '<|"|>'
"""Gemma's quotation mark. Nothing between two of them is an escape."""

_CLOSING_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’", QUOTE_TOKEN: QUOTE_TOKEN}
_CLOSING_BRACKETS = {"[": "]", "(": ")"}
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}
_KEY_END = re.compile(r"""[:=,{}\[\]()"'\n]""")
_WORD_END = re.compile(r"[\s,}\])<]")
_NOT_JSON = re.compile(r"""\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})|(\\'|\\|")""")
_AS_JSON = {"\\'": "'", "\\": "\\\\", '"': '\\"'}
# The nesting limit. Each level slows every token, and too many would overflow Python's stack.
_DEEPEST = 100


def written_key(key: str) -> str:
    """Write a key bare if this parser would read it back unchanged, and otherwise quoted."""
    bare = key and key == key.strip() and not _KEY_END.search(key) and key[0] not in "<“‘"
    return key if bare else json.dumps(key, ensure_ascii=False)


def read_object(scanner: Scanner, *other_ends: str) -> Steps[dict[str, Any]]:
    yield from scanner.expect("{")
    return (yield from read_members(scanner, ("}", *other_ends)))


def read_members(scanner: Scanner, ends: tuple[str, ...], depth: int = 0) -> Steps[dict[str, Any]]:
    """Parse keys and their values, up to and including one of `ends`."""
    members = {}
    while not (yield from _at_end(scanner, ends)):
        quote = yield from scanner.accept(*_CLOSING_QUOTES)
        key = yield from (_read_string(scanner, quote) if quote else scanner.word(_KEY_END))
        yield from scanner.expect(":", "=")
        members[key] = yield from _read_value(scanner, depth + 1)
        if (yield from scanner.expect(",", *ends)) != ",":
            break
    return members


def _read_value(scanner: Scanner, depth: int) -> Steps[Any]:
    if depth > _DEEPEST:
        raise MalformedCall
    yield from scanner.spaces()
    opener = yield from scanner.accept("{", *_CLOSING_BRACKETS, *_CLOSING_QUOTES)
    if opener is None:
        word = yield from scanner.word(_WORD_END)
        return load_json(_PYTHON_WORDS.get(word, word))
    if opener == "{":
        return (yield from read_members(scanner, ("}",), depth))
    if opener in _CLOSING_QUOTES:
        return (yield from _read_string(scanner, opener))
    items, end = [], _CLOSING_BRACKETS[opener]
    while not (yield from _at_end(scanner, (end,))):
        items.append((yield from _read_value(scanner, depth + 1)))
        if (yield from scanner.expect(",", end)) == end:
            break
    return items


def _at_end(scanner: Scanner, ends: tuple[str, ...]) -> Steps[bool]:
    yield from scanner.spaces()
    return bool((yield from scanner.accept(*ends)))


def _read_string(scanner: Scanner, opener: str) -> Steps[str]:
    closer = _CLOSING_QUOTES[opener]
    if closer == QUOTE_TOKEN:
        return (yield from scanner.until(closer))[0]
    parts = []
    while True:
        text, mark = yield from scanner.until(closer, f"\\{closer}", "\\\\")
        parts.append(text)
        if mark == closer:
            # Models leave inner quotes unescaped, as in 'don't'. A quote closes only if punctuation follows.
            mark += yield from scanner.spaces()
            if (yield from scanner.peek(*",:=}])<")):
                break
        parts.append(mark)
    body = _NOT_JSON.sub(lambda found: _AS_JSON.get(found[1], found[0]), "".join(parts))
    return str(load_json(f'"{body}"'))
