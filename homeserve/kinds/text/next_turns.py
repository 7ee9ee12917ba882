"""Compute the start of a chat's next prompt while its model is idle.

A template may rewrite the last reply, as by dropping its reasoning, so the next prompt can differ from what
is cached. Its start is known when the reply ends, so the worker can compute it before anybody waits for it.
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

# The delay before a prefill; an agent's next request often comes sooner, and makes it needless.
_QUIET_S = 0.25


class NextTurns:
    """Queues finished chats to have their next prompts prefilled. This never keeps a model loaded."""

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
        """Drop the queued chats that this request continues or regenerates."""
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
                with suppress(RequestError):  # the next real request will get the error
                    next_turn = await self._tokenizer.next_turn(chat)
                    self._engine.worker.send(ReadAhead(open_request.id, next_turn))
