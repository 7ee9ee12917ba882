"""The base class of tool-call syntaxes, each a parser and a grammar, and the helpers that they share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from homeserve.chat.events import Text, ToolCall
from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.scanner import MalformedCall, Scanner, Steps, load_json, squeezed
from homeserve.chat.syntaxes.literals import read_object

Tools = Mapping[str, Schema]
"""The schema of each tool's arguments, by the tool's name."""

_FENCE = "```"
_FENCE_OPENERS = (f"{_FENCE}json", f"{_FENCE}xml", _FENCE)


class ToolSyntax(ABC):
    name: str
    opener: str
    closer = ""
    """The tags around a call."""
    section = ("", "")
    """The tags around all of a turn's calls."""
    inner_opener = ""
    """A tag that follows the opener, and marks a call even if the model left the opener out."""
    markers: tuple[str, ...] = ()
    """Other tags that the parser needs to see."""
    signature = ""
    """Text that a template's rendered calls must contain, to tell apart syntaxes that parse alike."""
    separator = ""
    """What stands between two calls."""
    one_call_a_turn = False
    has_headers = False
    """Whether each tool call is a message with its own header, rather than a part of the answer."""

    @abstractmethod
    def read_calls(self, scanner: Scanner, tools: Tools) -> Steps[list[ToolCall]]:
        """Reads what stands between one opener and its closer, or raises MalformedCall."""

    @abstractmethod
    def call_grammar(self, lark: Lark, name: str, schema: Schema) -> str:
        """Build the grammar of one whole call to this tool."""

    def untagged_starts(self, name: str) -> tuple[str, ...]:
        """The line starts that count as a call to this tool even without the opener."""
        return ()

    def call_id(self, call: ToolCall, index: int) -> str:
        """The id that the template expects on this call, the turn's `index`th."""
        return call.id

    def with_preamble(self, prompt: str, text: str) -> str:
        """Insert `text`, which the model wrote before its call, in front of the last call in `prompt`."""
        head, opener, tail = prompt.rpartition(self.section[0] or self.opener)
        return head + text + self.separator * self.separator.isspace() + opener + tail

    @property
    def openers(self) -> tuple[str, ...]:
        """The tags that announce a call, wherever they stand."""
        return tuple(filter(None, (self.section[0], self.opener, self.inner_opener)))

    @property
    def tags(self) -> tuple[str, ...]:
        return (*self.openers, self.closer, self.section[1], *self.markers)

    def calls_grammar(self, lark: Lark, call: str, most: int) -> str:
        if most > 1 and not self.one_call_a_turn:
            # Models of one family put no line break between calls, or one, or two.
            gap = '"\\n"? "\\n"?' if self.separator == "\n" else lark.markup(self.separator)
            call = f"{call} ({gap} {call}){{0,{most - 1}}}"
        if not self.section[0]:
            return call
        opener, closer = self.section
        return f'{lark.markup(opener)} "\\n"? {call} "\\n"? {lark.markup(closer)}'

    def read(self, scanner: Scanner, tools: Tools) -> Steps[None]:
        """Parse the reply after its thought into text and calls, a line at a time.

        A call without its opener is ignored inside a code block, where it might be an example. The exception
        is a block that opens the reply, which is how some models write every call.
        """
        if not tools:
            yield from scanner.relay(Text)
            return
        untagged = (start for name in tools for start in self.untagged_starts(name))
        starts = tuple(map(squeezed, (*self.openers, *untagged)))
        fenced = spoke = called = False
        while not scanner.ended or scanner.unread:
            scanner.mark()
            yield from scanner.spaces()
            if (yield from scanner.accept(*_FENCE_OPENERS)):
                fenced = not fenced
            found = False if fenced and spoke else (yield from scanner.looking_at(starts))
            if found is None and called and scanner.cut_short:
                return
            if not found:
                yield Text(scanner.since_mark())
            elif called := (yield from self.calls_or_text(scanner, tools)):
                if fenced:
                    yield from scanner.spaces()
                    fenced = not (yield from scanner.accept(_FENCE))
                continue
            spoke = True
            called = yield from self._read_rest_of_line(scanner, tools, fenced)

    def _read_rest_of_line(self, scanner: Scanner, tools: Tools, fenced: bool) -> Steps[bool]:
        """Emit text up to the line's end, or up to and including a call. Return whether there was a call."""
        openers = [tag for tag in self.openers if not (fenced and tag == self.inner_opener)]
        while (marker := (yield from scanner.relay(Text, "\n", *openers))) is not None:
            scanner.put_back(marker)
            if marker == "\n":
                break
            scanner.mark()
            if (yield from self.calls_or_text(scanner, tools)):
                return True
        return False

    def calls_or_text(self, scanner: Scanner, tools: Tools) -> Steps[bool]:
        """Parse calls and return True. Emit a malformed one as text, or drop it if the limit cut it short."""
        try:
            for tag in (self.section[0], self.opener):
                yield from scanner.spaces()
                if tag in self.openers:
                    yield from scanner.accept(tag)
            yield from scanner.spaces()
            calls = yield from self.read_calls(scanner, tools)
        except MalformedCall:
            if scanner.cut_short:
                scanner.unread = ""
            else:
                yield Text(scanner.since_mark())
            return False
        yield from calls
        yield from scanner.close(self.closer)
        yield from scanner.close(self.section[1])
        return True


class WritableSyntax(ToolSyntax):
    """A syntax that homeserve can write itself, since some templates leave that to the app."""

    template_hints: tuple[str, ...] = ()
    """A template whose source holds all of these belongs to a model that calls this way."""

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> str:
        """Write a turn's calls as the model would."""


def checked_call(name: Any, arguments: Any, tools: Tools) -> ToolCall:
    if isinstance(arguments, str):
        arguments = load_json(arguments or "{}")
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise MalformedCall
    return ToolCall(offered_name(name, tools), arguments)


def offered_name(name: str, tools: Tools) -> str:
    """Match a name to an offered tool, ignoring quotes and a `functions.` prefix, or raise MalformedCall."""
    for spelling in (name, name.strip().strip("\"'").removeprefix("functions.")):
        if spelling in tools:
            return spelling
    raise MalformedCall


def read_list(scanner: Scanner, read_call: Callable[[], Steps[ToolCall]]) -> Steps[list[ToolCall]]:
    """Parse a list of calls in square brackets. If the reply ends early, keep the complete ones."""
    yield from scanner.expect("[")
    calls = []
    try:
        while True:
            calls.append((yield from read_call()))
            if (yield from scanner.expect(",", "]")) == "]":
                return calls
    except MalformedCall:
        if not (calls and scanner.ended):
            raise
    scanner.unread = ""
    return calls


def read_json_call(scanner: Scanner, tools: Tools, *other_ends: str) -> Steps[ToolCall]:
    """Parse `{"name": N, "arguments": {...}}`. `other_ends` may replace a forgotten last brace."""
    call = yield from read_object(scanner, *other_ends)
    arguments = call.get("arguments", call.get("parameters"))
    return checked_call(call.get("name"), {} if arguments is None else arguments, tools)


def json_call_starts(name: str) -> tuple[str, ...]:
    return tuple(f'{{"name": {to_json(name)}, "{key}"' for key in ("arguments", "parameters"))


def json_call_grammar(
    lark: Lark, name: str, schema: Schema, arguments_key: str = "arguments", last_member: str = ""
) -> str:
    head = f'{{"name": {lark.text(name)}, "{arguments_key}": '
    return f'{lark.text(head)} {lark.json(schema)} {last_member} "}}"'


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
