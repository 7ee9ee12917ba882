"""Gets a chat's next turn ready while its model is idle.

The next prompt holds the last reply as the template rewrites it, which may not be as the model wrote it. Its
start is known as soon as the reply ends, so the worker can read that before anybody waits for it.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from homeserve.chat.requests import AnsweredChat, ChatRequest
from homeserve.kinds.request import OpenRequest
from homeserve.kinds.text.engine import Engine
from homeserve.kinds.text.protocol import ReadAhead
from homeserve.kinds.text.tokenizer.client import Tokenizer
from homeserve.values.errors import RequestError

_QUIET_S = 0.25  # an agent's next request often comes sooner, and then nothing need be rendered


class NextTurns:
    """None of this is a request: it is counted nowhere, and neither wakes a model nor keeps it loaded."""

    def __init__(self, tokenizer: Tokenizer, engine: Engine, busy: Callable[[], bool]) -> None:
        self._tokenizer = tokenizer
        self._engine = engine
        self._busy = busy
        self._pending: deque[tuple[OpenRequest, AnsweredChat]] = deque(maxlen=engine.params.sequences)
        self._task: asyncio.Task[None] | None = None

    def add(self, open_request: OpenRequest, chat: AnsweredChat) -> None:
        self._pending.append((open_request, chat))
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._prepare_pending())

    def forget_overtaken(self, owner_id: str, request: ChatRequest) -> None:
        """Drop the chats that this request carries on, or answers afresh."""
        for open_request, chat in list(self._pending):
            earlier = chat.request.messages
            if open_request.owner.id == owner_id and request.messages[: len(earlier)] == earlier:
                self._pending.remove((open_request, chat))

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _prepare_pending(self) -> None:
        while self._pending:
            await asyncio.sleep(_QUIET_S)
            if self._engine.worker.state != "ready":
                self._pending.clear()
            while self._pending and not self._busy():
                open_request, chat = self._pending.pop()
                with suppress(RequestError):  # the next request will hear of it, if it is still so
                    next_turn = await self._tokenizer.next_turn(chat)
                    self._engine.worker.send(ReadAhead(open_request.id, next_turn))
