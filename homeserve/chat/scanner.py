"""Lets a parser be written top to bottom, as if the whole reply were already there.

A parser is a generator. It yields events, and yields None when it needs more text. No reading step
decides anything until the text settles it, so the result does not depend on where the reply was split.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from homeserve.chat.events import Event

T = TypeVar("T")
Steps = Generator[Event | None, None, T]

_JSON_STRUCTURE = re.compile(r'["\\{}\[\]]')


class MalformedCall(Exception):
    """What opened like a tool call is not one."""


def first_match(text: str, markers: Sequence[str]) -> tuple[int, str] | None:
    """The marker that is complete soonest, and where it starts: the one a reader would meet first."""
    found = [(text.find(marker), marker) for marker in markers if marker in text]
    return min(found, key=lambda hit: (hit[0] + len(hit[1]), hit[0])) if found else None


def settled_length(text: str, markers: Sequence[str]) -> int:
    """How much of `text` cannot turn out to be the start of a marker."""
    settled = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while 0 <= start < settled and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            settled = min(settled, start)
    return settled


def load_json(text: str) -> Any:
    """Raw newlines in strings are forgiven; what could not be sent on as JSON is not."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise MalformedCall from error
    return value


class Scanner:
    """Reply text not yet read. Every step leaves at most a marker's length behind, so time is linear."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.cut_short = False
        """It ended at the token limit."""
        self._taken: list[str] = []

    def mark(self) -> None:
        self._taken.clear()

    def since_mark(self) -> str:
        return "".join(self._taken)

    def _take(self, length: int) -> str:
        text, self.unread = self.unread[:length], self.unread[length:]
        self._taken.append(text)
        return text

    def peek(self, *literals: str) -> Steps[str | None]:
        """The first of `literals` that comes next, left unread."""
        for literal in literals:
            while len(self.unread) < len(literal) and literal.startswith(self.unread) and not self.ended:
                yield None
            if self.unread.startswith(literal):
                return literal
        return None

    def accept(self, *literals: str) -> Steps[str | None]:
        if literal := (yield from self.peek(*literals)):
            self._take(len(literal))
        return literal

    def expect(self, *literals: str) -> Steps[str]:
        """One of `literals` must come next, after any white space."""
        yield from self.spaces()
        if not (literal := (yield from self.accept(*literals))):
            raise MalformedCall
        return literal

    def close(self, closer: str) -> Steps[None]:
        """Skips the tag that ends a call. The call is whole without it, or with only its first half."""
        yield from self.spaces()
        if not (yield from self.accept(closer)) and closer.startswith(self.unread):
            self.unread = ""

    def spaces(self) -> Steps[str]:
        parts = []
        while True:
            parts.append(self._take(len(self.unread) - len(self.unread.lstrip())))
            if self.unread or self.ended:
                return "".join(parts)
            yield None

    def relay(self, kind: Callable[[str], Event | None], *markers: str) -> Steps[str | None]:
        """Passes text on as it arrives, up to a marker. Returns the marker, or None at the end."""
        while True:
            hit = first_match(self.unread, markers)
            length = (
                hit[0] if hit else len(self.unread) if self.ended else settled_length(self.unread, markers)
            )
            if length and (event := kind(self._take(length))):
                yield event
            if hit:
                self._take(len(hit[1]))
                return hit[1]
            if self.ended:
                return None
            yield None

    def until(self, *markers: str) -> Steps[tuple[str, str]]:
        """The text before a marker that must come, and the marker."""
        parts: list[str] = []
        if not (marker := (yield from self.relay(parts.append, *markers))):
            raise MalformedCall
        return "".join(parts), marker

    def json_value(self) -> Steps[Any]:
        """An object or array. It ends where its brackets balance, whatever markers its strings quote."""
        yield from self.spaces()
        if not (yield from self.peek("{", "[")):
            raise MalformedCall
        parts, depth, quoted = [], 0, False
        while True:
            found = _JSON_STRUCTURE.search(self.unread)
            if not found or (found[0] == "\\" and found.end() == len(self.unread)):
                parts.append(self._take(found.start() if found else len(self.unread)))
                if self.ended:
                    raise MalformedCall
                yield None
                continue
            parts.append(self._take(found.end() + (found[0] == "\\")))
            if found[0] == '"':
                quoted = not quoted
            elif not quoted:
                depth += (found[0] in "{[") - (found[0] in "}]")
                if depth == 0:
                    return load_json("".join(parts))
