"""Gets a chat's next turn ready while its model is idle.

The next prompt holds the last reply as the template rewrites it, which may not be as the model wrote it. Its
start is known as soon as the reply ends, so the worker can read that before anybody waits for it.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from homeserve.chat.requests import AnsweredChat, ChatRequest
from homeserve.engine.engine import Engine
from homeserve.engine.generation import Generation
from homeserve.engine.protocol import ReadAhead
from homeserve.engine.tokenizing import Tokenizer
from homeserve.values.errors import RequestError

_QUIET_S = 0.25  # an agent's next request often comes sooner, and then nothing need be rendered


class NextTurns:
    """None of this is a request: it is counted nowhere, and neither wakes a model nor keeps it loaded."""

    def __init__(self, tokenizer: Tokenizer, engine: Engine, busy: Callable[[], bool]) -> None:
        self._tokenizer = tokenizer
        self._engine = engine
        self._busy = busy
        self._pending: deque[tuple[Generation, AnsweredChat]] = deque(maxlen=engine.geometry.sequences)
        self._task: asyncio.Task[None] | None = None

    def add(self, generation: Generation, chat: AnsweredChat) -> None:
        self._pending.append((generation, chat))
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._prepare_pending())

    def forget_overtaken(self, owner_id: str, request: ChatRequest) -> None:
        """Drop the chats that this request carries on, or answers afresh."""
        for generation, chat in list(self._pending):
            earlier = chat.request.messages
            if generation.owner.id == owner_id and request.messages[: len(earlier)] == earlier:
                self._pending.remove((generation, chat))

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _prepare_pending(self) -> None:
        while self._pending:
            await asyncio.sleep(_QUIET_S)
            if self._engine.worker.state != "ready":
                self._pending.clear()
            while self._pending and not self._busy():
                generation, chat = self._pending.pop()
                with suppress(RequestError):  # the next request will hear of it, if it is still so
                    next_turn = await self._tokenizer.next_turn(chat)
                    self._engine.worker.send(ReadAhead(generation.id, next_turn))
