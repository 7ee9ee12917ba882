"""Turns a reply's tokens into text, reasoning and whole tool calls, as they arrive."""

import codecs
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby

from homeserve.chat.events import Event, Reasoning, ReplyEnd, Text, ToolCall
from homeserve.chat.scanner import Scanner, Steps
from homeserve.chat.stops import StopFilter
from homeserve.chat.syntaxes.base import Tools, ToolSyntax
from homeserve.chat.thinking import ThoughtTags
from homeserve.values.jobs import FinishReason, Prompt, Token

# The parser is given at most this much at a time, which keeps its unread text short.
_SLICE_CHARS = 256


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What to expect of a reply. The default is plain text."""

    stop: tuple[str, ...] = ()
    turn_ends: tuple[str, ...] = ()
    """Stop strings of our own, for a model that spells the end of its turn as text."""
    least_indent: int = 0
    thought: ThoughtTags | None = None
    syntax: ToolSyntax | None = None
    tools: Tools = field(default_factory=dict)
    """The tools that may be called."""
    single_call: bool = False
    forced: bool = False
    """The model had to call, so it may not know how to stop: repeating a call ends its reply."""
    opening: str = ""
    """Markers that the prompt has already written on the reply's behalf."""
    hidden: frozenset[bytes] = frozenset()
    """Control tokens that mean nothing in a reply."""

    def read(self, scanner: Scanner) -> Steps[None]:
        if self.thought and (spaces := (yield from self.thought.read(scanner))):
            yield Text(spaces)
        if self.syntax:
            yield from self.syntax.read(scanner, self.tools)
        else:
            yield from scanner.relay(Text)


class ReplyParser:
    """One reply's parser. Bytes that are not UTF-8, such as a character cut by the limit, become U+FFFD."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scanner = Scanner()
        self._scanner.unread = reply_format.opening
        self._steps = reply_format.read(self._scanner)
        self._stops = StopFilter(reply_format.stop + reply_format.turn_ends, reply_format.least_indent)
        self._thought = _Trimmed(leading=True)
        self._answer = _Trimmed(leading=False)
        self._calls: list[ToolCall] = []
        self._called_enough = False
        self.token_count = 0
        """Tokens read, up to and including the one that completed a stop string."""
        self.finish_reason: ReplyEnd = "stop"
        """Known after `finish`."""

    @property
    def stopped(self) -> bool:
        """A stop string or a call too many has ended the reply: the engine need not go on."""
        return self._stops.hit or self._called_enough

    @property
    def stop_string(self) -> str | None:
        """The client's stop string that ended the reply, if one did."""
        found = self._stops.stop_string
        return found if found in self._format.stop else None

    def feed(self, tokens: Iterable[Token]) -> list[Event]:
        events: list[Event] = []
        for piece in (token.piece for token in tokens):
            if self.stopped:
                break
            self.token_count += 1
            if (
                piece in self._format.hidden
                and piece.decode() not in self._format.stop + self._format.turn_ends
            ):
                continue
            text = self._decoder.decode(piece)
            for start in range(0, len(text), _SLICE_CHARS):
                self._scanner.unread += text[start : start + _SLICE_CHARS]
                events += self._advance()
        return _joined(events)

    def finish(self, reason: FinishReason) -> list[Event]:
        """Releases whatever was held back, and settles `finish_reason`."""
        self._scanner.unread += self._decoder.decode(b"", final=True)
        self._scanner.ended, self._scanner.cut_short = True, reason == "length"
        events = self._advance()
        if not self._stops.hit:
            spaces = "" if self._calls else self._answer.flush()
            events.append(Text(self._stops.feed(spaces) + self._stops.flush()))
        if reason == "length" and not self.stopped:
            self.finish_reason = "length"
        elif self._calls:
            self.finish_reason = "tool_calls"
        return _joined(events)

    def _advance(self) -> list[Event]:
        events: list[Event] = []
        while not self.stopped and (event := next(self._steps, None)):
            match event:
                case Reasoning(text):
                    events.append(Reasoning(self._thought.feed(text)))
                case Text(text):
                    # White space next to a call is the syntax's, not the answer's.
                    events.append(
                        Text(self._stops.feed(self._answer.feed(text) if self._format.tools else text))
                    )
                case ToolCall() if self._is_surplus(event):
                    self._called_enough = True
                case ToolCall():
                    self._calls.append(event)
                    self._answer = _Trimmed(leading=True)
                    events += [Text(self._stops.flush()), replace(event, id=f"call_{secrets.token_hex(8)}")]
        return events

    def _is_surplus(self, call: ToolCall) -> bool:
        return bool(self._calls) if self._format.single_call else self._format.forced and call in self._calls


class _Trimmed:
    """Holds white space back until something follows it."""

    def __init__(self, *, leading: bool) -> None:
        self._skipping = leading
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        if self._skipping:
            text = text.lstrip()
            self._skipping = not text
        body = text.rstrip()
        released = self.flush() + body if body else ""
        self._held.append(text[len(body) :])
        return released

    def flush(self) -> str:
        held, self._held = self._held, []
        return "".join(held)


def _joined(events: list[Event]) -> list[Event]:
    """Merges neighbouring pieces of text, and drops empty ones."""
    events = [event for event in events if isinstance(event, ToolCall) or event.text]
    if len(events) < 2:
        return events
    joined: list[Event] = []
    for _, group in groupby(events, key=type):
        run = list(group)
        if isinstance(run[0], ToolCall):
            joined += run
        else:
            joined.append(replace(run[0], text="".join(e.text for e in run if not isinstance(e, ToolCall))))
    return joined


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request, ready for the engine."""

    prompt: Prompt
    grammar: str | None = None
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    dropped_messages: int = 0
    """How many of a chat's oldest messages were left out to make it fit."""
    truncated: bool = False
    """Part of the request was left out: messages, or an editor's text."""

    def parser(self) -> ReplyParser:
        return ReplyParser(self.reply_format)
