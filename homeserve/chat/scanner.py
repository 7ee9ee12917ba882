"""Building blocks for streaming parsers, which are written as if the whole reply were already there.

A parser is a generator. It yields events, and yields None when it needs more text. No step decides anything
until the text is unambiguous, so the result does not depend on how the reply was split.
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
    """Text that began like a tool call is not a valid one."""


def first_match(text: str, markers: Sequence[str]) -> tuple[int, str] | None:
    """The start and text of the marker that ends first in `text`, which a stream would complete first."""
    found = [(text.find(marker), marker) for marker in markers if marker in text]
    return min(found, key=lambda hit: (hit[0] + len(hit[1]), hit[0])) if found else None


def settled_length(text: str, markers: Sequence[str]) -> int:
    """The length of `text` without any ending that could be the start of a marker."""
    settled = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while 0 <= start < settled and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            settled = min(settled, start)
    return settled


def squeezed(text: str) -> str:
    """Remove white space and unify quotation marks, since models vary in both."""
    return "".join(text.split()).replace("'", '"')


def load_json(text: str) -> Any:
    """Parse JSON, allowing raw newlines in strings. Raises MalformedCall, also for NaN or bad Unicode."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise MalformedCall from error
    return value


class Scanner:
    """A reply's unread text. Each step leaves at most a marker's length unread, so parsing is linear."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.cut_short = False
        """The reply ended at the token limit."""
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
        """Return the first of `literals` that comes next, if any, without consuming it."""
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
        """Skip white space and consume one of `literals`, or raise MalformedCall."""
        yield from self.spaces()
        if not (literal := (yield from self.accept(*literals))):
            raise MalformedCall
        return literal

    def close(self, closer: str) -> Steps[None]:
        """Skip a closing tag. It may be missing, or cut off by the end of the reply."""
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
        """Emit text as `kind` events until a marker. Consume and return the marker, or None at the end."""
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
        """Return the text before the next marker, and the marker. Raises MalformedCall if none comes."""
        parts: list[str] = []
        if not (marker := (yield from self.relay(parts.append, *markers))):
            raise MalformedCall
        return "".join(parts), marker

    def word(self, ends: re.Pattern[str]) -> Steps[str]:
        """Read a name or number up to a character that matches `ends`, which is left unread."""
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
        """Whether the `squeezed` text begins with one of `starts`. None if the reply ends partway in one."""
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
    """Run a parser over a complete text, and return its events."""
    scanner, events = Scanner(), list[Event]()
    steps = reader(scanner)
    for start in range(0, len(text) + SLICE_CHARS, SLICE_CHARS):
        scanner.unread += text[start : start + SLICE_CHARS]
        scanner.ended = start >= len(text)
        while event := next(steps, None):
            events.append(event)
    return events
