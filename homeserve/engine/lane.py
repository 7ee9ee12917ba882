"""One tokenizer child, and the queue of questions for it."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from homeserve.engine.child import Child, ChildError
from homeserve.engine.tokenizer_messages import Load, ModelTraits
from homeserve.values.errors import HomeserveError, RequestError

log = logging.getLogger(__name__)

_LOAD_S = 120


class Lane:
    """The child has one question at a time, so when it dies the culprit is known and nobody else fails."""

    def __init__(self, module: str, load: Load, task: str, deadline_s: float, idle_s: float | None) -> None:
        """With `idle_s` the child is started on demand and ended when unused; without, it is kept ready."""
        self._module, self._load = module, load
        self._task, self._deadline_s, self._idle_s = task, deadline_s, idle_s
        self.askers = 0
        self._turn = asyncio.Lock()
        self._child: Child | None = None
        self._answers: asyncio.Queue[Any] = asyncio.Queue()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._chores: set[asyncio.Task[Any]] = set()
        self._loaded = False
        self._closed = False

    async def start(self) -> ModelTraits:
        self._loaded, self._answers = False, asyncio.Queue()
        self._child = await Child.start(self._module, self._answers.put_nowait)
        self._spawn(self._watch(self._child, self._answers))
        try:
            traits: ModelTraits = await self._exchange(self._load, _LOAD_S)
        except ChildError as error:
            raise HomeserveError(
                f"Reading the vocabulary and chat template of {self._load.model_path} failed: the tokenizer "
                f"{error}. Download the file again, choose another model or set `chat_template`."
            ) from None
        self._loaded = True
        return traits

    async def ask(self, question: bytes) -> Any:
        self.askers += 1
        try:
            await self._turn.acquire()
            # A caller that leaves gives up its place in the queue, but an answer under way must be collected.
            work = self._spawn(self._ask(question))
            work.add_done_callback(lambda _: self._end_turn())
            answer = await asyncio.shield(work)
        finally:
            self.askers -= 1
        if isinstance(answer, RequestError):
            raise answer
        return answer

    async def close(self) -> None:
        self._closed = True
        while self._chores:
            self._dismiss()
            await asyncio.wait(self._chores, return_when=asyncio.FIRST_COMPLETED)

    async def _ask(self, question: bytes) -> Any:
        if self._idle_timer:
            self._idle_timer.cancel()
        try:
            if not self._child and not self._closed:
                await self.start()
            return await self._exchange(question, self._deadline_s)
        except (HomeserveError, OSError) as error:
            if self._closed:
                return RequestError("homeserve is stopping. Try again shortly.", 503, "shutting_down")
            if not isinstance(error, ChildError):
                log.error("%s", error)
                return RequestError(f"The tokenizer cannot start. {error}", 503, "tokenizer_unavailable")
            problem = f"{self._task} failed: the tokenizer {error}."
            log.warning("%s", problem)
            # 400, because clients retry a 5xx and the same request would do the same again.
            return RequestError(f"{problem} Shorten or simplify it.", code="tokenizer_failed")

    async def _exchange(self, message: object, deadline_s: float) -> Any:
        answer = ChildError("was stopped")
        if self._child and not self._closed:
            self._child.send(message)
            try:
                answer = await asyncio.wait_for(self._answers.get(), deadline_s)
            except TimeoutError:
                answer = ChildError(f"gave no answer in {deadline_s:g} s")
        if isinstance(answer, HomeserveError):
            self._dismiss()
            raise answer
        return answer

    async def _watch(self, child: Child, answers: asyncio.Queue[Any]) -> None:
        answers.put_nowait(ChildError(await child.wait()))
        if self._child is child:
            self._child = None
        if self._idle_s is None:
            async with self._turn:
                # One that never loaded is only tried again for a request, so failure cannot loop.
                if self._loaded and not (self._child or self._closed):
                    with suppress(HomeserveError, OSError):
                        await self.start()

    def _end_turn(self) -> None:
        if self._idle_s is not None:
            self._idle_timer = asyncio.get_running_loop().call_later(self._idle_s, self._dismiss)
        self._turn.release()

    def _dismiss(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None

    def _spawn(self, chore: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task
