"""A picture encoder, as the daemon sees it: one question at a time, carried from child to child."""

import asyncio
from typing import Any

from homeserve.kinds.text.vision.protocol import Encode, LayOut, LoadEncoder
from homeserve.process.supervisor import WorkerProcess
from homeserve.values.errors import HomeserveError, RequestError, unavailable

_PATIENCE_S = 600.0  # it is one call, and a large projector on a small CPU takes minutes
_MOST_STRIKES = 2


class PictureEncoder:
    def __init__(self, load: LoadEncoder) -> None:
        self.worker = WorkerProcess("homeserve.kinds.text.vision.encoder", self, [load.rows_file])
        self.worker.sleep()
        self._load = load
        self._open: tuple[LayOut | Encode, asyncio.Future[Any]] | None = None
        self._strikes = 0

    @property
    def asked(self) -> bool:
        return self._open is not None

    async def ask(self, question: LayOut | Encode) -> Any:
        """Whoever runs `worker` must see that it is awake. Never cancel this. Raises RequestError."""
        answer = asyncio.get_running_loop().create_future()
        self._open, self._strikes = (question, answer), 0
        self.on_ready()
        return await answer

    def hold(self, held: bool) -> None:
        if self.worker.freeze(held):
            self.worker.set_deadline(_PATIENCE_S if self._open and not held else None)

    async def close(self) -> None:
        self.on_message(unavailable("The server shut down before this was done.", "shutting_down"))
        await self.worker.close()

    # What its WorkerProcess calls.

    def load_message(self) -> LoadEncoder:
        return self._load

    def on_ready(self) -> None:
        if self._open:
            self.worker.send(self._open[0])
            self.worker.set_deadline(_PATIENCE_S)

    def on_message(self, answer: object) -> None:
        if self._open:
            (_, future), self._open = self._open, None
            future.set_exception(answer) if isinstance(answer, RequestError) else future.set_result(answer)
            self.worker.set_deadline(None)

    def on_lost(self, cause: str, *, from_outside: bool) -> None:
        self._strikes += 1
        if self._strikes >= _MOST_STRIKES:
            message = f"{cause} A picture has done that twice. Send a smaller one, or another."
            self.on_message(RequestError(message, code="encoder_failed", param="messages"))

    def on_load_failure(self, failure: HomeserveError) -> None:
        self.on_message(unavailable(f"Pictures cannot be read: {failure}", "encoder_unavailable"))
