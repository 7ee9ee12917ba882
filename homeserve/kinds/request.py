"""The daemon's state of one open request. A restarted worker can rebuild its own state from this."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from homeserve.process.supervisor import PROBATION_TOKENS
from homeserve.scheduler.plan import Advanced
from homeserve.values.errors import RequestError
from homeserve.values.jobs import FinishReason, Job, Owner, RequestClass, RequestKind, Timings, Token
from homeserve.values.status import Phase, RequestView, Stage


class OpenRequest:
    """A request's state and its reply. Tokens wait here until read, so a slow reader holds up nobody."""

    job: Job
    """What the worker computes. An engine sets it when it takes the request."""

    def __init__(self, owner: Owner, request_class: RequestClass = "chat", route: str = "") -> None:
        self.id = secrets.token_hex(6)
        self.owner = owner
        self.request_class = request_class
        """The request's class. It is a guess until the body has been read."""
        self.kind: RequestKind = "chat"
        self.route, self.model = route, ""
        """`model` is the name of its preset, once its body has been read."""
        self.served_by = ""
        """The name of the model that computes it, which other presets may share."""
        self.stage: Stage = "reading"
        self.phase: Phase = "waiting"
        self.slot: int | None = None
        self.arrived_at, self.arrived_s = time.time(), time.monotonic()
        self.waiting_since_s = self.arrived_s
        """When the request began to wait. `limits.queue_wait_s` counts from here."""
        self.prompt_tokens = self.output_tokens = 0
        self.dropped_messages = 0
        """How many of the oldest messages were left out so that the chat fits."""
        self.reply: list[Token] = []
        self.timings = Timings()
        self.finish_reason: FinishReason | None = None
        self.answered = ""
        """The finish reason that the client was sent. The history records only such reasons."""
        self.on_end: Callable[[OpenRequest], None] = lambda _: None
        """Called when its engine is done with it."""
        self.put_aside = False
        """Whether its model has been unloaded since the request last started."""
        self.acknowledged = False
        """Whether the current worker has confirmed receiving the request."""
        self._started_s = self._first_token_s = self._last_token_s = 0.0
        self._computed_tokens = self._read_tokens = self._redo_until = self._alone_until = 0
        self._error: RequestError | None = None
        self._news = asyncio.Event()
        self._serving: asyncio.Task[object] | None = None

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.arrived_s

    @property
    def redoing(self) -> bool:
        """Whether the request is recomputing what an unload discarded, and has no new token yet."""
        return self.slot is not None and len(self.reply) < self._redo_until

    @contextmanager
    def being_served(self) -> Iterator[None]:
        """Suspend the queue timeout during the block, and restart it afterwards."""
        self.waiting_since_s = math.inf
        try:
            yield
        finally:
            self.waiting_since_s = time.monotonic()

    async def read(self) -> list[Token]:
        """Wait for new tokens and return them, or none once the reply is complete. Safe to cancel."""
        while self._read_tokens == len(self.reply):
            if self._error:
                raise self._error
            if self.finish_reason:
                return []
            self._news.clear()
            await self._news.wait()
        tokens, self._read_tokens = self.reply[self._read_tokens :], len(self.reply)
        return tokens

    @contextmanager
    def cancellable(self) -> Iterator[None]:
        """Let `cancel` interrupt whatever this task awaits in the block, by raising its error there."""
        task = self._serving = asyncio.current_task()
        try:
            yield
        except asyncio.CancelledError:
            if self._serving or not (task and self._error) or task.uncancel():
                raise
            raise self._error from None
        finally:
            self._serving = None

    def cancel(self, error: RequestError) -> None:
        if task := self._serving:
            self._error, self._serving = error, None
            task.cancel()

    def view(self) -> RequestView:
        decode_s = self.timings.decode_s
        return RequestView(
            id=self.id,
            owner=self.owner.label or self.owner.id,
            request_class=self.request_class,
            model=self.model,
            stage=self.stage,
            phase=self.phase,
            slot=self.slot,
            prompt_tokens=self.prompt_tokens,
            computed_tokens=self._computed_tokens,
            cached_tokens=self.timings.cached_tokens,
            output_tokens=len(self.reply),
            tokens_per_s=(len(self.reply) - 1) / decode_s if decode_s else None,
            age_s=self.age_s,
            pauses=self.timings.pauses,
            drafted_tokens=self.timings.drafted_tokens,
            accepted_tokens=self.timings.accepted_tokens,
        )

    # The methods below are called by the request's engine.

    def remaining_job(self) -> Job:
        """Return the job from which a new worker can continue the reply."""
        return replace(self.job, reply=tuple(token.id for token in self.reply), alone_until=self._alone_until)

    def start(self, slot: int, cached_tokens: int, at_s: float) -> None:
        if self.phase == "waiting":
            self._started_s = at_s
            self.timings.queue_s = at_s - self.arrived_s
            self.timings.cached_tokens = cached_tokens
        if self.put_aside and cached_tokens < self._computed_tokens:
            self._redo_until = len(self.reply) + 1
        self.phase, self.put_aside = "decode" if self.reply else "prefill", False
        self.slot, self._computed_tokens = slot, cached_tokens

    def pause(self) -> None:
        self.phase, self.slot = "paused", None
        self.timings.pauses += 1

    def advance(self, step: Advanced, at_s: float) -> None:
        self._computed_tokens = step.computed_tokens
        self.timings.drafted_tokens += step.drafted
        self.timings.accepted_tokens += step.accepted
        if not step.tokens:
            return
        timings = self.timings
        if self.reply:
            timings.longest_pause_s = max(timings.longest_pause_s, at_s - self._last_token_s)
            timings.decode_s = at_s - self._first_token_s
        else:
            self.phase, self._first_token_s = "decode", at_s
            timings.prefill_s = at_s - self._started_s
        self._last_token_s = at_s
        self.reply += step.tokens
        self._news.set()

    def suspect(self) -> None:
        """Have the next worker compute it alone for a while, since it may have killed the last one."""
        self._alone_until = len(self.reply) + PROBATION_TOKENS

    def end(self, outcome: FinishReason | RequestError) -> None:
        if self.phase == "waiting":
            self.timings.queue_s = self.age_s
        if isinstance(outcome, RequestError):
            self._error = self._error or outcome
        else:
            self.finish_reason = outcome
        self.stage, self.phase, self.slot = "sending", "paused", None
        self._news.set()
        self.on_end(self)
