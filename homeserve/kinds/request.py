"""The one owner of a request, from its first byte to its last. A worker holds only what this can rebuild."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from homeserve.scheduler.plan import Advanced
from homeserve.values.errors import RequestError
from homeserve.values.jobs import FinishReason, Job, Owner, RequestClass, RequestKind, Timings, Token
from homeserve.values.status import Phase, RequestView, Stage

MOST_STRIKES = 3
_PROBATION_TOKENS = 16


class OpenRequest:
    """Tokens pile up here until they are read, so a slow reader holds up nobody."""

    job: Job
    """Set once it has been tokenized, when it reaches an engine."""

    def __init__(self, owner: Owner, request_class: RequestClass = "chat") -> None:
        self.id = secrets.token_hex(6)
        self.owner = owner
        self.request_class = request_class
        """A guess until the body has been read."""
        self.kind: RequestKind = "chat"
        self.model = ""
        self.stage: Stage = "reading"
        self.phase: Phase = "waiting"
        self.slot: int | None = None
        self.arrived_at, self.arrived_s = time.time(), time.monotonic()
        self.prompt_tokens = 0
        self.dropped_messages = 0
        """The oldest ones, left out so that the chat fits."""
        self.reply: list[Token] = []
        self.timings = Timings()
        self.finish_reason: FinishReason | None = None
        self.acknowledged = False
        """The present worker has taken it in."""
        self._started_s = self._first_token_s = self._last_token_s = 0.0
        self._computed_tokens = self._read_tokens = 0
        self._strikes = self._strikes_until_progress = self._alone_until = 0
        self._error: RequestError | None = None
        self._news = asyncio.Event()
        self._serving: asyncio.Task[object] | None = None

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.arrived_s

    async def read(self) -> list[Token]:
        """All tokens since the last read, or none once the reply is complete. Safe to cancel."""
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
        """Whatever this task awaits inside, `cancel` interrupts it with the error that it was given."""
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

    # The rest is for its engine.

    def remaining_job(self) -> Job:
        """What a worker needs to go on from here."""
        return replace(self.job, reply=tuple(token.id for token in self.reply), alone_until=self._alone_until)

    def start(self, slot: int, cached_tokens: int, at_s: float) -> None:
        if self.phase == "waiting":
            self._started_s = at_s
            self.timings.queue_s = at_s - self.arrived_s
            self.timings.cached_tokens = cached_tokens
        self.phase = "decode" if self.reply else "prefill"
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
        self._last_token_s, self._strikes_until_progress = at_s, 0
        self.reply += step.tokens
        self._news.set()

    def suspect(self) -> None:
        """It may have killed a worker, so the next one gives it steps of its own for a while."""
        self._alone_until = len(self.reply) + _PROBATION_TOKENS

    def strike(self, *, from_outside: bool) -> bool:
        """Count a worker that died on it, and say whether that is one too many.

        A worker killed from outside is held against it only until its next token. That still catches the
        request that runs the box out of memory.
        """
        self._strikes_until_progress += from_outside
        self._strikes += not from_outside
        return self._strikes + self._strikes_until_progress >= MOST_STRIKES

    def end(self, outcome: FinishReason | RequestError) -> None:
        if self.phase == "waiting":
            self.timings.queue_s = self.age_s
        if isinstance(outcome, RequestError):
            self._error = self._error or outcome
        else:
            self.finish_reason = outcome
        self.stage, self.phase, self.slot = "sending", "paused", None
        self._news.set()
