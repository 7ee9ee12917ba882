"""Opens and closes every request, and applies the limits that can turn one away.

The limits go by the sender, which is the key or else the address, so one sender cannot lock others out.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

from homeserve.access import Caller, Gate
from homeserve.access.gate import revoked_key
from homeserve.config.settings import Settings
from homeserve.kinds.model import Model
from homeserve.kinds.request import OpenRequest
from homeserve.serving.body_budget import BodyBudget, BodyRoom
from homeserve.serving.outcomes import as_request_error, log_record, record_of
from homeserve.serving.presets import Preset
from homeserve.values.errors import RETRY_AFTER_S, RequestError, unavailable
from homeserve.values.records import Record

_TICK_S = 0.25
_TEXT_SHARE = 8  # a sender at its limit of open requests may still use 1/8 of that limit for chats
_BURST_REQUESTS, _BURST_GAP_S = 32, 0.002
# A client that hangs up and resends can arrive just before its last request is seen to end.
_CAP_GRACE_POLLS, _CAP_POLL_S = 10, 0.025


class OpenRequests:
    def __init__(self, settings: Settings, gate: Gate, most_per_sender: int) -> None:
        self.settings = settings
        self.draining = False
        self.observers: list[Callable[[Record], None]] = []
        """Callbacks that are given the record of every request that closes."""
        self._gate = gate
        self._most_per_sender = most_per_sender
        self._open: dict[OpenRequest, Caller] = {}
        self._presets: dict[OpenRequest, Preset[Model]] = {}
        self._by_sender: Counter[tuple[str, bool]] = Counter()
        """The number of open requests, by sender and by whether they are chat requests."""
        self._bodies = BodyBudget(settings.limits)
        self._burst = asyncio.Lock()
        self._watch: asyncio.Task[None] | None = None

    def __iter__(self) -> Iterator[OpenRequest]:
        return iter(list(self._open))

    def reconfigure(self, settings: Settings) -> None:
        self.settings, self._bodies.limits = settings, settings.limits

    @asynccontextmanager
    async def open(self, request: OpenRequest, caller: Caller) -> AsyncIterator[None]:
        """Admit a request and track it as open during the block, then close and record it.

        Whatever goes wrong comes out as a RequestError: a limit, a cancellation, or a failure in the block.
        """
        try:
            caller.rules.check_hours()
            async with self._counted(request, caller):
                yield
        except Exception as cause:
            self._record(request, error := as_request_error(cause, request.id))
            raise error from None
        else:
            if request.answered:
                self._record(request, None)
        finally:
            if preset := self._presets.pop(request, None):
                preset.model.detach(request)

    def room_for_body(self, request: OpenRequest) -> BodyRoom:
        return BodyRoom(self._bodies, self._priority(request), request.owner.sender)

    def assign(self, request: OpenRequest, preset: Preset[Model]) -> None:
        """Attach a request to its model until it closes. Call this as soon as the name is resolved."""
        request.model, self._presets[request] = preset.name, preset
        preset.model.attach(request)

    def join_queue(self, request: OpenRequest) -> None:
        """Give an assigned request a place in its model's queue, or raise a 429. Its class must be known.

        A full queue still has `slots` places for each sender that holds fewer than that at this urgency or
        above, and as many again, shared, for other people and classes behind the sender that filled it.
        """
        self._gate.check_still_valid(self._open[request])
        model, slots = request.served_by, self._presets[request].model.sized.plan.params.slots
        queued = [o for o in self._open if o.served_by == model and o.stage in ("tokenizing", "engine")]
        excess = len(queued) - slots - self.settings.limits.queue_length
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
        """Refuse new requests, and let open ones run until the deadline. Cancelling cuts the wait short."""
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

    @asynccontextmanager
    async def _counted(self, request: OpenRequest, caller: Caller) -> AsyncIterator[None]:
        if self.draining:
            raise unavailable("The server is shutting down. Try again when it is back.", "shutting_down")
        sender, wants_text = share = request.owner.sender, request.kind == "chat"
        self._check_share(sender, wants_text)
        if wants_text:  # embedding requests come in bursts, and are limited by their own queue
            await self._check_key_cap(caller, sender)
        self._open[request] = caller
        self._by_sender[share] += 1
        if not self._watch or self._watch.done():
            self._watch = asyncio.create_task(self._watch_open())
        try:
            with request.cancellable():
                if not wants_text and self._by_sender[share] > _BURST_REQUESTS:
                    await self._pace_burst()
                yield
        finally:
            del self._open[request]
            self._by_sender[share] -= 1
            if not self._by_sender[share]:
                del self._by_sender[share]

    def _record(self, request: OpenRequest, error: RequestError | None) -> None:
        record, preset = record_of(request, error), self._presets.get(request)
        for observe in self.observers:
            observe(record)
        log_record(request.id, record, name_model=bool(preset and not preset.is_default))

    def _check_share(self, sender: str, wants_text: bool) -> None:
        """Refuse a sender with too many requests open. If those are embeddings, it may still chat."""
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
            now_s = time.monotonic()
            for request, caller in self._open.items():
                if caller.key and caller.key.id in revoked:
                    request.cancel(revoked_key() if request.stage == "reading" else _cancelled())
                elif (
                    request.phase == "waiting"
                    # Embeddings do not time out, since a file's last chunk waits for all the others.
                    and request.kind == "chat"
                    and request.stage != "reading"
                    and now_s - request.waiting_since_s > limit_s
                ):
                    message = (
                        f"This request waited {limit_s:g} s without getting a slot. Try again, or raise "
                        "`limits.queue_wait_s` or `limits.slots`."
                    )
                    request.cancel(unavailable(message, "queue_timeout"))

    async def _pace_burst(self) -> None:
        """Admit one request at a time, and sleep between them so that the event loop can accept others."""
        async with self._burst:
            await asyncio.sleep(_BURST_GAP_S)

    def _priority(self, request: OpenRequest) -> int:
        return self.settings.classes[request.request_class].priority


def _cancelled() -> RequestError:
    return RequestError("The server's owner cancelled this request.", 409, "cancelled")


def _too_many(message: str, code: str, retry_after_s: int = RETRY_AFTER_S) -> RequestError:
    return RequestError(message, 429, code, retry_after_s=retry_after_s)
