"""A semaphore that serves its waiters by priority, for the tokenizers, pictures and request bodies."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(eq=False, frozen=True, slots=True)
class Ticket:
    """One request for the resource, which is either held or waiting."""

    priority: int = 0
    """The ticket's priority. Lower is more urgent."""
    sender: str = ""
    size_bytes: int = 0


class PrioritySemaphore:
    """Grants tickets by priority. Among equals, senders take turns, each in order of arrival."""

    def __init__(self, fits: Callable[[Ticket, Sequence[Ticket]], bool] = lambda _, held: not held) -> None:
        """`fits` says whether a ticket may join those that are held. By default, one is held at a time."""
        self.waiting: dict[Ticket, asyncio.Event] = {}
        self._fits = fits
        self._held: list[Ticket] = []
        self._last_turn: dict[str, int] = {}
        self._turns = itertools.count()

    def __len__(self) -> int:
        return len(self._held) + len(self.waiting)

    @property
    def priority(self) -> int | None:
        """The priority of the most urgent ticket, held or waiting."""
        return min((ticket.priority for ticket in (*self._held, *self.waiting)), default=None)

    def try_acquire(self, ticket: Ticket) -> bool:
        """Take the resource if the ticket fits now. It may pass the waiters, since none of them fits."""
        if fits := self._fits(ticket, self._held):
            self._held.append(ticket)
            self._last_turn[ticket.sender] = next(self._turns)
        return fits

    async def acquire(self, ticket: Ticket) -> None:
        if self.try_acquire(ticket):
            return
        granted = self.waiting[ticket] = asyncio.Event()
        try:
            await granted.wait()
        except asyncio.CancelledError:
            self.release(ticket)
            raise

    def exchange(self, held: Ticket, smaller: Ticket) -> None:
        """Replace a held ticket with one that takes no more, without waiting."""
        self._held.append(smaller)
        self.release(held)

    def release(self, ticket: Ticket) -> None:
        """Give up a ticket, held or waiting, and let in the waiters that now fit."""
        self.waiting.pop(ticket, None)
        if ticket not in self._held:
            return
        self._held.remove(ticket)
        for waiter in sorted(self.waiting, key=lambda w: (w.priority, self._last_turn.get(w.sender, -1))):
            if self.try_acquire(waiter):
                self.waiting.pop(waiter).set()
        if not self:
            self._last_turn.clear()
