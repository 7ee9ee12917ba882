"""Parse and validate a request's body. A large one is parsed in a child, so that streams do not stall."""

from collections.abc import Callable
from typing import Any, TypeVar

from homeserve.api.body import parse_json
from homeserve.process.channel import answer_questions
from homeserve.process.executor import ExecutorSpec, SubprocessExecutor
from homeserve.process.semaphore import Ticket

LARGE_BYTES = 512 * 1024
"""A book's worth of text. Parsing it takes a few milliseconds, and starting the child half a second."""
MANY_COMMAS = 8192
"""Parsing time depends on the number of values, so a small body with this many also counts as large."""

Parsed = TypeVar("Parsed")


class BodyParser:
    def __init__(self) -> None:
        self._executor = SubprocessExecutor(
            ExecutorSpec("homeserve.api.parser", "parser", "Reading this body", 15, idle_s=300)
        )

    async def parse(self, data: bytes, read: Callable[[Any], Parsed], ticket: Ticket) -> Parsed:
        """Parse JSON and pass it to `read`, which must be picklable. Raises RequestError."""
        if len(data) <= LARGE_BYTES and data.count(b",") <= MANY_COMMAS:
            return read(parse_json(data))
        parsed: Parsed = await self._executor.ask((read, data), ticket)
        return parsed

    async def close(self) -> None:
        await self._executor.close()


class _BodyAnswerer:
    greeting: object = True

    def answer(self, question: tuple[Callable[[Any], object], bytes]) -> object:
        read, data = question
        return read(parse_json(data))


if __name__ == "__main__":
    answer_questions(lambda _: _BodyAnswerer())
