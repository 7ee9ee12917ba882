"""Collects what a strict request must have validated before its reply may end as a success."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from homeserve.chat.events import Event, Text, ToolCall
from homeserve.chat.requests import Schema


class StrictValue(NamedTuple):
    text: str
    """It should be JSON."""
    schema: Schema
    tool: str | None
    """Whose arguments these are. None for the answer."""


@dataclass(frozen=True, slots=True)
class StrictSchemas:
    """In their standard form, with the keywords that no grammar holds."""

    answer: Schema | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)


class StrictWatch:
    """Lets an answer's text through, but holds calls back: a client may act on one as soon as it has it."""

    def __init__(self, schemas: StrictSchemas) -> None:
        self._schemas = schemas
        self._answer: list[str] = []
        self.held_calls: list[ToolCall] = []

    def passed(self, events: list[Event]) -> list[Event]:
        self._answer += [event.text for event in events if isinstance(event, Text)]
        if not self._schemas.tools:
            return events
        self.held_calls += [event for event in events if isinstance(event, ToolCall)]
        return [event for event in events if not isinstance(event, ToolCall)]

    def values(self, *, answered: bool) -> list[StrictValue]:
        tools = self._schemas.tools
        found = [
            StrictValue(json.dumps(c.arguments), tools[c.name], c.name)
            for c in self.held_calls
            if c.name in tools
        ]
        if answered and self._schemas.answer is not None:
            found.append(StrictValue("".join(self._answer), self._schemas.answer, None))
        return found
