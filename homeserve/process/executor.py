"""A child that answers one question at a time, most urgent first. A client's text can crash or hang it."""

import asyncio
import logging
import os
import pickle
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from homeserve.process.child import Child, ChildError
from homeserve.process.semaphore import PrioritySemaphore, Ticket
from homeserve.values.errors import HomeserveError, RequestError, unavailable

log = logging.getLogger(__name__)

_LOAD_S = 120
_NICENESS = 10
_RESTART_PRIORITY = -(2**31)


@dataclass(frozen=True, slots=True)
class ExecutorSpec:
    module: str
    """It calls `channel.answer_questions`."""
    name: str
    """Such as "tokenizer", for messages and error codes."""
    task: str
    """Such as "Reading this prompt"."""
    deadlines_s: tuple[float, ...]
    """One for each try. A question is blamed only once it has failed in a child that was new."""
    idle_s: float | None = None
    """With this the child starts on demand, and ends when it has been unused for so long."""
    gives_way: bool = True
    """The child answers at a lower priority than the engine's threads."""


class SubprocessExecutor:
    """The child has one question at a time, so when it dies the culprit is known and nobody else fails."""

    def __init__(self, kind: ExecutorSpec, setup: object = ()) -> None:
        self.semaphore = PrioritySemaphore()
        self._kind = kind
        self._setup = setup
        self._child: Child | None = None
        self._answers: asyncio.Queue[Any] = asyncio.Queue()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._loaded = self._closed = False

    async def start(self) -> Any:
        """Return what the child says of itself. Raises HomeserveError, or ChildError if it dies."""
        self._loaded, self._answers = False, asyncio.Queue()
        child = self._child = await Child.start(self._kind.module, self._answers.put_nowait)
        if self._kind.idle_s is not None:  # it starts beside running replies, and not while a model loads
            self._give_way(child)
        self._spawn(self._watch(child, self._answers))
        greeting = await self._exchange(self._setup, _LOAD_S)
        self._give_way(child)
        self._loaded = True
        return greeting

    async def ask(self, question: object, ticket: Ticket) -> Any:
        """Raises RequestError."""
        await self.semaphore.acquire(ticket)
        # A caller that leaves gives up its place in the queue, but an answer under way must be collected.
        work = self._spawn(self._answer(question))
        work.add_done_callback(lambda _: self._end_turn(ticket))
        answer = await asyncio.shield(work)
        if isinstance(answer, RequestError):
            raise answer
        return answer

    async def close(self) -> None:
        self._closed = True
        while self._tasks:
            self.dismiss()
            await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)

    def dismiss(self) -> None:
        """End the child. The next question starts another."""
        if self._child:
            self._child.kill()
            self._child = None

    async def _answer(self, question: object) -> Any:
        kind = self._kind
        if self._idle_timer:
            self._idle_timer.cancel()
        for deadline_s in kind.deadlines_s:
            try:
                if not self._child and not self._closed:
                    await self.start()
                return await self._exchange(question, deadline_s)
            except (RecursionError, pickle.PicklingError):
                return RequestError("This request is nested too deeply. Flatten its schemas.")
            except (HomeserveError, OSError) as error:
                if self._closed:
                    return unavailable("homeserve is stopping. Try again shortly.", "shutting_down")
                if not self._loaded:
                    log.error("The %s cannot start: %s", kind.name, error)
                    return unavailable(f"The {kind.name} cannot start: {error}", f"{kind.name}_unavailable")
                problem = f"{kind.task} failed: the {kind.name} {error}."
                log.warning("%s", problem)
        # 400, because clients retry a 5xx and the same request would do the same again.
        return RequestError(f"{problem} Shorten or simplify it.", code=f"{kind.name}_failed")

    async def _exchange(self, message: object, deadline_s: float) -> Any:
        answer = ChildError("was stopped")
        if self._child and not self._closed:
            self._child.send(message)
            try:
                answer = await asyncio.wait_for(self._answers.get(), deadline_s)
            except TimeoutError:
                answer = ChildError(f"gave no answer in {deadline_s:g} s")
        if isinstance(answer, HomeserveError):
            self.dismiss()
            raise answer
        return answer

    async def _watch(self, child: Child, answers: asyncio.Queue[Any]) -> None:
        answers.put_nowait(ChildError(await child.wait()))
        if self._child is child:
            self._child = None
        if self._kind.idle_s is None:
            await self.semaphore.acquire(ticket := Ticket(_RESTART_PRIORITY))
            # One that never loaded is only tried again for a request, so failure cannot loop.
            with suppress(HomeserveError, OSError):
                if self._loaded and not (self._child or self._closed):
                    await self.start()
            self.semaphore.release(ticket)

    def _give_way(self, child: Child) -> None:
        if self._kind.gives_way:
            with suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)

    def _end_turn(self, ticket: Ticket) -> None:
        if self._kind.idle_s is not None:
            self._idle_timer = asyncio.get_running_loop().call_later(self._kind.idle_s, self.dismiss)
        self.semaphore.release(ticket)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
