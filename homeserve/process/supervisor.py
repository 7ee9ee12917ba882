"""A worker's life: load, run, restart after a fault, sleep. It knows nothing of requests."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from homeserve.process.channel import Loaded
from homeserve.process.child import Child
from homeserve.values.errors import HomeserveError, NoGpuError
from homeserve.values.status import EngineState

log = logging.getLogger(__name__)

State = Literal["loading", "ready", "restarting", "stopping", "sleeping", "waking"]
Event = Literal["start", "loaded", "ended", "sleep"]

TRANSITIONS: dict[State, dict[Event, State]] = {
    "loading": {"start": "loading", "loaded": "ready", "ended": "restarting", "sleep": "stopping"},
    "ready": {"ended": "restarting", "sleep": "stopping"},
    "restarting": {"start": "loading"},
    "stopping": {"ended": "sleeping"},
    "sleeping": {"start": "waking"},
    "waking": {"start": "waking", "loaded": "ready", "ended": "restarting", "sleep": "stopping"},
}
"""Without a child, any state goes straight to sleep."""
_PUBLISHED: dict[State, EngineState] = {
    "loading": "loading",
    "ready": "ready",
    "restarting": "restarting",
    "stopping": "sleeping",
    "sleeping": "sleeping",
    "waking": "loading",
}
_DETAILS: dict[State, str] = {
    "loading": "Loading the model.",
    "stopping": "Asleep. The next request loads the model.",
    "sleeping": "Asleep. The next request loads the model.",
    "waking": "Waking up.",
}

_LOAD_LIMIT_S = 1800.0  # a large model from a slow disk
_FAREWELL_LIMIT_S = 120.0
_LOAD_ATTEMPTS = 3  # before the requests that wait are told
_FIRST_BACK_OFF_S, _LONGEST_BACK_OFF_S = 0.25, 60.0
_LONGEST_DEVICE_WAIT_S = 4.0  # nothing announces that a driver or a lent device is back


class Client(Protocol):
    """Whoever gives the worker its work."""

    def load_message(self) -> object: ...

    def on_ready(self) -> None: ...

    def on_message(self, message: Any) -> None: ...

    def on_lost(self, cause: str, *, from_outside: bool) -> None:
        """A ready worker has ended. Another is on its way."""

    def on_load_failure(self, failure: HomeserveError) -> None:
        """Waiting is no use, though the retries go on."""


class WorkerProcess:
    def __init__(self, module: str, client: Client, files: Sequence[int] = ()) -> None:
        """Each worker inherits the descriptors in `files`."""
        self._files = files
        self.state: State = "loading"
        self.loaded = Loaded([], [])
        """What the last worker that loaded allocated."""
        self.failure: HomeserveError | None = None
        """Why the last load failed, until one succeeds."""
        self.restarts, self.frozen = 0, False
        self._module = module
        self._client = client
        self._child: Child | None = None
        self._life: asyncio.Task[None] | None = None
        self._running = False
        """A child is being started, lives, or has yet to be seen to end."""
        self._wanted = asyncio.Event()
        self._settled = asyncio.Event()
        self._back_off_s, self._failed_loads = _FIRST_BACK_OFF_S, 0
        self._loss = self._hang = ""
        self._owes: tuple[float, float] | None = None
        """Since when the worker has owed us a message or its end, and how long it may take."""

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    @property
    def published_state(self) -> EngineState:
        return _PUBLISHED[self.state]

    @property
    def detail(self) -> str:
        return str(self.failure or self._loss or _DETAILS.get(self.state, ""))

    @property
    def serving(self) -> bool:
        """Would a request be served? One that only has to wake the worker would."""
        return self.state not in ("loading", "restarting")

    @property
    def responsive(self) -> bool:
        """False once a hang outlives our own remedy, as when a worker stuck in a driver will not die."""
        return self._lateness() < 2

    def wake(self) -> None:
        self._wanted.set()
        if self.state == "sleeping":
            self._move("start")  # at once, so that its memory counts as taken
        self._life = self._life or asyncio.create_task(self._live())

    def sleep(self, farewell: object = None) -> None:
        """A ready worker that is sent a `farewell` is left to end by itself. Any other is killed."""
        self._wanted.clear()
        self.failure, self._loss, self._back_off_s = None, "", _FIRST_BACK_OFF_S
        if not self._running:
            self.state = "sleeping"
        if "sleep" not in TRANSITIONS[self.state]:
            return
        if self._child:
            self._owes = time.monotonic(), _FAREWELL_LIMIT_S
            if farewell and self.state == "ready":
                self._child.send(farewell)
            else:
                self._child.kill()
        self._move("sleep")

    async def wait_ready(self) -> None:
        """Wait for the first load. If that fails this raises, NoGpuError perhaps, while the retries go on."""
        await self._settled.wait()
        if self.failure:
            raise self.failure

    def send(self, message: object) -> None:
        """A worker that is not ready gets nothing: `on_ready` is the time to tell it everything."""
        if self._child and self.state == "ready":
            self._child.send(message)

    def freeze(self, frozen: bool) -> bool:
        """Stop a worker whose long calls cannot be split, or let it go on. Say whether that is a change."""
        if changed := frozen != self.frozen and self.state == "ready" and self._child is not None:
            self.frozen = frozen
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._child.pid, signal.SIGSTOP if frozen else signal.SIGCONT)
        return changed

    def set_deadline(self, within_s: float | None, *, renew: bool = True) -> None:
        if self.state == "ready" and not self._hang and (renew or not self._owes):
            self._owes = None if within_s is None else (time.monotonic(), within_s)

    def made_progress(self) -> None:
        """The next fault is then no repeat of the last, and its restart is quick again."""
        self._back_off_s = _FIRST_BACK_OFF_S

    def kill_if_hung(self) -> None:
        if self._child and self._owes and self._lateness() > 1:
            self._hang = f"made no progress for {self._owes[1]:.0f} s"
            self._child.kill()

    async def close(self) -> None:
        if self._life:
            self._life.cancel()
            await asyncio.wait([self._life])
        if self._child:
            self._child.kill()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._child.wait(), 5)

    async def _live(self) -> None:
        while True:
            while not self._wanted.is_set():
                await self._wanted.wait()
            self._move("start")
            self._running = True
            await self._run_child()
            self._running = False
            if self.state == "restarting":
                self.restarts += 1
                longest_s = (
                    _LONGEST_DEVICE_WAIT_S if isinstance(self.failure, NoGpuError) else _LONGEST_BACK_OFF_S
                )
                wait_s, self._back_off_s = (
                    min(self._back_off_s, longest_s),
                    min(2 * self._back_off_s, longest_s),
                )
                await asyncio.sleep(wait_s)

    async def _run_child(self) -> None:
        """Return when the worker has ended, and the client has been told what that means."""
        refusals: list[HomeserveError] = []

        def on_message(message: object) -> None:
            if isinstance(message, HomeserveError):
                refusals.append(message)
            elif isinstance(message, Loaded):
                self._on_loaded(message)
            else:
                self._client.on_message(message)

        self._hang, self._owes, killed = "", (time.monotonic(), _LOAD_LIMIT_S), False
        try:
            child = self._child = await Child.start(self._module, on_message, _huge_pages(), self._files)
        except OSError as error:
            ending = f"could not be started ({error})"
        else:
            child.send(self._client.load_message())
            if self.state == "stopping":
                child.kill()
            ending = await child.wait()
            killed = child.exit_code in (-signal.SIGKILL, -signal.SIGTERM) and not self._hang
        was, self._child, self._owes = self.state, None, None
        self._move("ended")
        cause = f"The engine {self._hang or ending}"
        if was == "ready":
            log.error("%s. Restarting it.", cause)
            self._loss = f"{cause}. It is being restarted."
            self._client.on_lost(f"{cause}.", from_outside=killed)
        elif was != "stopping":
            self._failed_loads += 1
            # What ended the last worker may not have passed yet, and a load can be killed like any step.
            if self._failed_loads >= _LOAD_ATTEMPTS or not (self._loss or killed):
                self._give_up(
                    refusals[0] if refusals else HomeserveError(f"{cause} while loading the model.")
                )

    def _on_loaded(self, loaded: Loaded) -> None:
        if "loaded" in TRANSITIONS[self.state]:
            self._move("loaded")
            self.loaded, self.failure, self._loss, self._owes = loaded, None, "", None
            self._failed_loads, self.frozen = 0, False
            self._settled.set()
            self._client.on_ready()

    def _give_up(self, failure: HomeserveError) -> None:
        if self._settled.is_set() and str(failure) != str(self.failure):
            log.error("%s", failure)
        self.failure = failure
        self._settled.set()
        self._client.on_load_failure(failure)

    def _move(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state][event]

    def _lateness(self) -> float:
        return (time.monotonic() - self._owes[0]) / self._owes[1] if self._owes else 0.0


def _huge_pages() -> dict[str, str]:
    """Have malloc ask for huge pages: a CPU step walks all the weights, and so misses fewer addresses."""
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")}
