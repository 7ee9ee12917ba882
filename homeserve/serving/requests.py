"""Every open request, counted from its first byte, and each limit that can turn one away.

All of them go by the sender, which is the key or else the address, so one sender's flood is its own trouble.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager

from homeserve.access import Caller, Gate
from homeserve.access.gate import revoked_key
from homeserve.config.settings import Settings
from homeserve.kinds.request import OpenRequest
from homeserve.process.semaphore import PrioritySemaphore, Ticket
from homeserve.values.errors import RETRY_AFTER_S, RequestError, unavailable

BODIES_IN_FLIGHT = 4
"""The budget for bodies that are being read, parsed or tokenized, in bodies of the largest size."""
OWN_BYTES = 256 * 1024
"""What each sender may have in flight whatever the others hold."""
BODY_WAIT_S = 30.0
_TICK_S = 0.25
_TEXT_SHARE = 8
_CROWD, _DOORWAY_S = 32, 0.002
# A client that hangs up and resends can arrive just before its last request is seen to end.
_CAP_GRACE_POLLS, _CAP_POLL_S = 10, 0.025


class OpenRequests:
    def __init__(self, settings: Settings, gate: Gate, most_per_sender: int) -> None:
        self.settings = settings
        self.draining = False
        self._gate = gate
        self._most_per_sender = most_per_sender
        self._open: dict[OpenRequest, Caller] = {}
        self._by_sender: Counter[tuple[str, bool]] = Counter()
        """By sender, and by whether it asks for text."""
        self._bodies = PrioritySemaphore(self._body_fits)
        self._doorway = asyncio.Lock()
        self._watch: asyncio.Task[None] | None = None

    def __iter__(self) -> Iterator[OpenRequest]:
        return iter(list(self._open))

    @asynccontextmanager
    async def open(self, request: OpenRequest, caller: Caller) -> AsyncIterator[None]:
        """Raises RequestError, from here or from wherever the request is when it is cancelled."""
        if self.draining:
            raise unavailable("The server is shutting down. Try again when it is back.", "shutting_down")
        sender, wants_text = share = request.owner.sender, request.kind == "chat"
        self._check_share(sender, wants_text)
        if wants_text:  # a file's chunks come all at once, and wait in a queue of their own
            await self._check_key_cap(caller, sender)
        self._open[request] = caller
        self._by_sender[share] += 1
        if not self._watch or self._watch.done():
            self._watch = asyncio.create_task(self._watch_open())
        try:
            with request.cancellable():
                if not wants_text and self._by_sender[share] > _CROWD:
                    await self._file_in()
                yield
        finally:
            del self._open[request]
            self._by_sender[share] -= 1
            if not self._by_sender[share]:
                del self._by_sender[share]

    @asynccontextmanager
    async def room_for_body(self, request: OpenRequest, size_bytes: int) -> AsyncIterator[Ticket]:
        """Until there is room the body stays unread, which costs its sender and nobody else."""
        ticket = Ticket(self._priority(request), request.owner.sender, size_bytes)
        if not self._bodies.try_acquire(ticket):
            busy = _too_many("Too many large requests are being read. Try again shortly.", "queue_full")
            limits = self.settings.limits
            if (
                sum(other.sender == ticket.sender for other in self._bodies.waiting)
                >= limits.slots + limits.queue_length
            ):
                raise busy
            try:
                await asyncio.wait_for(self._bodies.acquire(ticket), BODY_WAIT_S)
            except TimeoutError:
                self._bodies.release(ticket)
                raise busy from None
        try:
            yield ticket
        finally:
            self._bodies.release(ticket)

    def join_queue(self, request: OpenRequest, model: str, slots: int) -> None:
        """Once its class and model are known, and before any costly work. Raises RequestError.

        A full queue still has `slots` places for each sender that holds fewer than that at this urgency or
        above, and as many again, shared, for other people and classes behind the sender that filled it.
        """
        self._gate.check_still_valid(self._open[request])
        queued = [
            other for other in self._open if other.model == model and other.stage in ("tokenizing", "engine")
        ]
        excess = len(queued) - slots - self.settings.limits.queue_length
        request.model = model
        if excess >= 0:
            owner, priority = request.owner, self._priority(request)
            same_sender = [other for other in queued if other.owner.sender == owner.sender]
            as_urgent = sum(self._priority(other) <= priority for other in same_sender)
            alike = sum(
                (o.owner.id, o.request_class) == (owner.id, request.request_class) for o in same_sender
            )
            if as_urgent >= slots and (excess >= slots or alike >= slots):
                raise _too_many(
                    f"The queue is full: {len(queued) - slots} requests are waiting for {slots} slots. Try "
                    "again shortly, or raise `limits.queue_length`.",
                    "queue_full",
                )
        request.stage = "tokenizing"

    def cancel(self, request_id: str) -> bool:
        found = next((request for request in self._open if request.id == request_id), None)
        if found:
            found.cancel(_cancelled())
        return found is not None

    async def drain(self) -> None:
        """Take nothing new, and give the open requests until the deadline. Cancelling cuts that short."""
        self.draining = True
        deadline_s = time.monotonic() + self.settings.supervision.drain_s
        try:
            while self._open and time.monotonic() < deadline_s:
                await asyncio.sleep(0.05)
        finally:
            for request in self:
                request.cancel(
                    unavailable("The server shut down before this reply was complete.", "shutting_down")
                )

    def _check_share(self, sender: str, wants_text: bool) -> None:
        """A sender whose chunks have filled its share can still chat."""
        texts, chunks, most = (
            self._by_sender[sender, True],
            self._by_sender[sender, False],
            self._most_per_sender,
        )
        if texts + chunks >= most and not (wants_text and texts < most // _TEXT_SHARE):
            raise _too_many(
                f"This key or address has {self._most_per_sender:,} requests open, which is half of all the "
                "connections that this server can hold. Wait for some to finish.",
                "queue_full",
            )

    async def _check_key_cap(self, caller: Caller, sender: str) -> None:
        if not (key := caller.key) or not (cap := key.rights.max_concurrent):
            return
        for _ in range(_CAP_GRACE_POLLS):
            if self._by_sender[sender, True] < cap:
                return
            await asyncio.sleep(_CAP_POLL_S)
        message = (
            f"The key {key.name} is at its cap of {cap} at once. "
            "Wait for a request to finish, or use a key with a higher --max-concurrent."
        )
        raise _too_many(message, "key_limit_reached", retry_after_s=2)

    async def _watch_open(self) -> None:
        """End the requests whose key has been revoked, and those that have waited too long."""
        while self._open:
            await asyncio.sleep(_TICK_S)
            revoked, limit_s = self._gate.revoked_key_ids(), self.settings.limits.queue_wait_s
            for request, caller in self._open.items():
                if caller.key and caller.key.id in revoked:
                    request.cancel(revoked_key() if request.stage == "reading" else _cancelled())
                elif (
                    request.phase == "waiting"
                    and request.kind == "chat"  # a file's last chunk waits for all the others
                    and request.stage != "reading"
                    and request.age_s > limit_s
                ):
                    message = (
                        f"This request waited {limit_s:g} s without getting a slot. Try again, or raise "
                        "`limits.queue_wait_s` or `limits.slots`."
                    )
                    request.cancel(unavailable(message, "queue_timeout"))

    async def _file_in(self) -> None:
        """A crowd enters one by one. The event loop accepts in order, and does that in the rests."""
        async with self._doorway:
            await asyncio.sleep(_DOORWAY_S)

    def _body_fits(self, ticket: Ticket, held: Sequence[Ticket]) -> bool:
        """A body may take half of what is free. So large ones always leave room for smaller ones."""
        free_bytes = BODIES_IN_FLIGHT * self.settings.limits.body_bytes - sum(
            other.size_bytes for other in held
        )
        if 2 * ticket.size_bytes <= free_bytes or not held:
            return True
        own_bytes = sum(other.size_bytes for other in held if other.sender == ticket.sender)
        return own_bytes + ticket.size_bytes <= OWN_BYTES

    def _priority(self, request: OpenRequest) -> int:
        return self.settings.classes[request.request_class].priority


def _cancelled() -> RequestError:
    return RequestError("The server's owner cancelled this request.", 409, "cancelled")


def _too_many(message: str, code: str, retry_after_s: int = RETRY_AFTER_S) -> RequestError:
    return RequestError(message, 429, code, retry_after_s=retry_after_s)
