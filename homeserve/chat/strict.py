"""Collect the answer and tool calls of a `strict` request, to be validated before its reply ends."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from homeserve.chat.events import Event, Text, ToolCall
from homeserve.chat.requests import Schema


class StrictValue(NamedTuple):
    """Text from a reply, and the schema that it must validate against."""

    text: str
    schema: Schema
    tool: str | None
    """The tool whose arguments these are, or None for the answer."""


@dataclass(frozen=True, slots=True)
class StrictSchemas:
    """The full schemas to validate against, including the keywords that no grammar can enforce."""

    answer: Schema | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)


class StrictFilter:
    """Passes text through, but holds tool calls until validation, since a client may act on one at once."""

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
