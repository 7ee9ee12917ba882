"""Track a replay's progress, and forecast the time that it has left."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from homeserve.loadgen.sample import Sample

_TICK_S = 0.5


@dataclass(frozen=True, slots=True)
class ReplayProgress:
    text: str
    """The name of the current stage, such as "4 at once" or "4 at once, static"."""
    done_requests: int
    total_requests: int
    """The number of requests in this stage, or 0 if it has none to count."""
    elapsed_s: float
    left_s: float | None
    """The time until the last level, or the worst case, ends. None until the box's speed is known."""


OnProgress = Callable[[ReplayProgress], None]


class ProgressTracker:
    """Reports progress twice a second and after each request. Finished stages correct the forecast."""

    def __init__(self, on_progress: OnProgress | None) -> None:
        self._on_progress = on_progress
        self._clock = asyncio.get_running_loop().time
        self._began_s = self._stage_began_s = self._clock()
        self._forecast_s = self._taken_s = 0.0
        self._text, self._done, self._total = "", 0, 0
        self._stage_s: float | None = None
        self._later_s = 0.0

    @property
    def elapsed_s(self) -> float:
        return self._clock() - self._began_s

    @property
    def pace(self) -> float:
        """The time that finished stages took, divided by the time that was forecast for them."""
        return self._taken_s / self._forecast_s if self._forecast_s else 1.0

    @contextlib.asynccontextmanager
    async def stage(
        self, text: str, requests: int = 0, expected_s: float | None = None, later_s: float = 0.0
    ) -> AsyncIterator[None]:
        self._text, self._done, self._total = text, 0, requests
        self._stage_began_s, self._stage_s, self._later_s = self._clock(), expected_s, later_s
        self._report()
        ticker = asyncio.create_task(self._tick())
        try:
            yield
        finally:
            ticker.cancel()
        if expected_s:
            self._forecast_s += expected_s
            self._taken_s += self._clock() - self._stage_began_s

    def count(self, _sample: Sample) -> None:
        self._done += 1
        self._report()

    def _left_s(self) -> float | None:
        if self._stage_s is None:
            return None
        spent_s = self._clock() - self._stage_began_s
        stage_left_s = self._stage_s * self.pace - spent_s
        if stage_left_s < 0:  # overdue: go by the requests still open
            stage_left_s = spent_s * (self._total - self._done) / self._done if self._done else spent_s / 10
        return stage_left_s + self._later_s * self.pace

    def _report(self) -> None:
        if self._on_progress:
            self._on_progress(
                ReplayProgress(self._text, self._done, self._total, self.elapsed_s, self._left_s())
            )

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self._report()
