"""Build grammars in llguidance's dialect of Lark. Each method returns an expression to use in others."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# Allow at most one space after a separator and none elsewhere, or a small model emits white space for ever.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": True,
    "coerce_one_of": True,
}
_OVERLAPPING_TAG = re.compile(r"(?=(<[^<>]+>|\[[^\[\]]+\]|｜[^｜]+｜))")
_ANY_TEXT = "/(?s:.*)/"


class Lark:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """`special_tokens` maps tags to ids. llguidance matches a special token only by id, never as text."""
        self._special_tokens = special_tokens
        self._rules: list[str] = []
        self._splits: dict[str, list[str]] = {}

    def rule(self, body: str, options: str = "") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def either(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def text(self, text: str) -> str:
        """Match exactly this, as plain text."""
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def markup(self, text: str) -> str:
        """Match exactly this, with each tag that the model has a special token for as that token."""
        tokens = self._special_tokens
        pieces = filter(None, self._split(text))
        return " ".join(f"<[{tokens[piece]}]>" if piece in tokens else self.text(piece) for piece in pieces)

    def through(self, closer: str) -> str:
        """Match any text, up to and including `closer`."""
        plain, *rest = self._split(closer)
        if not rest:
            return self.rule(f"{_ANY_TEXT} {self.text(closer)}", "[lazy]")
        # One lexeme, or the free text would swallow the closer's first characters.
        ending = "".join(f"\\x{{{ord(character):x}}}" for character in plain)
        return f"/(?s:.*){ending}/ {self.markup(''.join(rest))}"

    def sequence(self, members: Sequence[tuple[str, bool]], separator: str = "") -> str:
        """Match (expression, required) members in order, with `separator` between those that are present."""
        if not separator:
            return " ".join(f"({member}){'' if required else '?'}" for member, required in members)
        firsts: list[str] = []  # the ways to write the members from here on
        following = ""  # those same members, when one has come before them
        for expression, required in reversed(members):
            member = self.rule(expression)
            firsts = [f"{member} {following}"] + ([] if required else firsts)
            following = self.rule(f"({self.text(separator)} {member}){'' if required else '?'} {following}")
        may_be_empty = not any(required for _, required in members)
        return self.either(firsts) + "?" * may_be_empty if members else ""

    def _split(self, text: str) -> list[str]:
        """Split into plain text and special tokens, which alternate. The first and last are text."""
        if text not in self._splits:
            found = sorted((token for token in self._special_tokens if token in text), key=len, reverse=True)
            pattern = "|".join(re.escape(token) for token in found if token.strip()) or "(?!)"
            self._splits[text] = re.split(f"({pattern})", text)
        return self._splits[text]

    def json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}")

    def grammar(self, start: str) -> str:
        rules = "\n".join([f"start: {start}", *self._rules])
        # llguidance tokenizes forced text, and fails if that gives a special token. So then turn forcing off.
        quotes_tags = any(tag in self._special_tokens for tag in _OVERLAPPING_TAG.findall(rules))
        return f"%llguidance {json.dumps({'no_forcing': quotes_tags})}\n{rules}"
