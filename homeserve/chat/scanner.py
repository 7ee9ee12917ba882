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

SLICE_CHARS = 256
"""A scanner is given at most this much at a time, which keeps its unread text short."""
_LONGEST_WORD_CHARS = 400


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


def squeezed(text: str) -> str:
    """Without the white space and the choice of quotation marks that models vary."""
    return "".join(text.split()).replace("'", '"')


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

    def put_back(self, text: str) -> None:
        self.unread = text + self.unread

    def _take(self, length: int) -> str:
        text, self.unread = self.unread[:length], self.unread[length:]
        self._taken.append(text)
        return text

    def peek(self, *literals: str) -> Steps[str | None]:
        """The first of `literals` that comes next, left unread."""
        for literal in filter(None, literals):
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
        if not closer:
            return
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

    def word(self, ends: re.Pattern[str]) -> Steps[str]:
        """A name or a number, stripped: the text before a character that matches, which is left unread."""
        text = ""
        while True:
            found = ends.search(self.unread, 0, _LONGEST_WORD_CHARS + 1 - len(text))
            text += self._take(found.start() if found else _LONGEST_WORD_CHARS + 1 - len(text))
            if len(text) > _LONGEST_WORD_CHARS:
                raise MalformedCall
            if found or self.ended:
                return text.strip()
            yield None

    def looking_at(self, starts: tuple[str, ...]) -> Steps[bool | None]:
        """Whether one of `starts`, each `squeezed`, comes next. None if the reply ends inside one."""
        while True:
            window = self.unread[:_LONGEST_WORD_CHARS]
            seen = squeezed(window)
            if seen.startswith(starts):
                return True
            if len(window) == _LONGEST_WORD_CHARS or not any(start.startswith(seen) for start in starts):
                return False
            if self.ended:
                return None
            yield None


def read_whole(reader: Callable[[Scanner], Steps[None]], text: str) -> list[Event]:
    """Runs a parser over text that is all there."""
    scanner, events = Scanner(), list[Event]()
    steps = reader(scanner)
    for start in range(0, len(text) + SLICE_CHARS, SLICE_CHARS):
        scanner.unread += text[start : start + SLICE_CHARS]
        scanner.ended = start >= len(text)
        while event := next(steps, None):
            events.append(event)
    return events
