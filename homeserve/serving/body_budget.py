"""Bounds the memory that request bodies take while they are read, parsed and turned into tokens."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from homeserve.config.settings import Limits
from homeserve.process.semaphore import PrioritySemaphore, Ticket
from homeserve.values.errors import RETRY_AFTER_S, RequestError

BODIES_IN_FLIGHT = 4
"""The memory budget for all request bodies, as a multiple of `limits.body_bytes`."""
SMALL_BYTES = 256 * 1024
"""The bytes of small bodies that each sender may have in flight even when the budget is used up."""
BODY_WAIT_S = 30.0


class BodyBudget:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.semaphore = PrioritySemaphore(self._fits)

    async def acquire(self, ticket: Ticket) -> None:
        """Wait for room, or raise a 429. The body stays unread meanwhile, which costs only its sender."""
        if self.semaphore.try_acquire(ticket):
            return
        message = "Too many large requests are being read. Try again shortly."
        busy = RequestError(message, 429, "queue_full", retry_after_s=RETRY_AFTER_S)
        waiting = sum(other.sender == ticket.sender for other in self.semaphore.waiting)
        if waiting >= self.limits.slots + self.limits.queue_length:
            raise busy
        try:
            await asyncio.wait_for(self.semaphore.acquire(ticket), BODY_WAIT_S)
        except TimeoutError:
            raise busy from None

    def _fits(self, ticket: Ticket, held: Sequence[Ticket]) -> bool:
        """Whether a body fits. It may take half of what is free, which leaves room for smaller ones.

        A sender's further bodies also leave enough for another sender's first, however large that is.
        """
        own_sizes = [other.size_bytes for other in held if other.sender == ticket.sender]
        free_bytes = BODIES_IN_FLIGHT * self.limits.body_bytes - sum(other.size_bytes for other in held)
        if own_sizes:
            free_bytes -= 2 * self.limits.body_bytes + SMALL_BYTES
        small_bytes = sum(size for size in own_sizes if size <= SMALL_BYTES)
        return 2 * ticket.size_bytes <= free_bytes or small_bytes + ticket.size_bytes <= SMALL_BYTES


class BodyRoom:
    """One request's part of the budget. It is empty until `resize`, and is given back as its block ends."""

    def __init__(self, budget: BodyBudget, priority: int, sender: str) -> None:
        self.ticket = Ticket(priority, sender)
        self._budget = budget

    def __enter__(self) -> "BodyRoom":
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.semaphore.release(self.ticket)

    async def resize(self, size_bytes: int) -> None:
        """Change the bytes reserved. To grow, it releases them all before it waits, so it cannot deadlock."""
        old, self.ticket = self.ticket, replace(self.ticket, size_bytes=size_bytes)
        if size_bytes > old.size_bytes:
            self._budget.semaphore.release(old)
            await self._budget.acquire(self.ticket)
        else:
            self._budget.semaphore.exchange(old, self.ticket)
