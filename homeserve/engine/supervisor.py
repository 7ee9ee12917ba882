"""Keep a worker running, and stand between it and the requests."""

import asyncio
import contextlib
import logging
import math
import os
import time
from pathlib import Path

from homeserve.config.settings import Settings
from homeserve.engine.admission import RETRY_AFTER_S, admit
from homeserve.engine.child import Child
from homeserve.engine.generation import Generation
from homeserve.engine.protocol import Cancel, Command, Load, Loaded, LoadFailed, Report
from homeserve.engine.roster import Roster
from homeserve.scheduler.policy import Policy
from homeserve.values.errors import HomeserveError, NoGpuError, RequestError
from homeserve.values.geometry import Allocation, Device, Geometry
from homeserve.values.jobs import Job
from homeserve.values.status import EngineState, EngineStatus

log = logging.getLogger(__name__)

_TICK_S = 0.25
_LOAD_LIMIT_S = 1800.0  # a large model from a slow disk
_SLOW_STEP_FACTOR = 10  # a step that is expected to be long may take this many times as long
_FIRST_BACK_OFF_S, _LONGEST_BACK_OFF_S = 0.25, 60.0
_DEVICE_POLL_S = 4.0  # nothing announces that a lent device is back
_STABLE_S = 60.0  # a worker that lasted this long starts the back-off afresh


class Engine:
    """When the worker dies, the requests it had begun fail, and those still waiting go to the next one."""

    def __init__(
        self,
        model_path: Path,
        geometry: Geometry,
        settings: Settings,
        worker_module: str = "homeserve.engine.worker",
    ) -> None:
        self.geometry = geometry
        self.allocations: list[Allocation] = []
        self.devices: list[Device] = []
        self.detail = "Loading the model."
        self._model_path = model_path
        self._settings = settings
        self._worker_module = worker_module
        self._roster = Roster(geometry)
        self._state: EngineState = "loading"
        self._draining = self._waking = False
        self._worker: Child | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._wanted = asyncio.Event()
        self._first_load = asyncio.Event()
        self._failure: HomeserveError | None = None
        self._heard_s = self._needed_s = time.monotonic()
        self._loaded_s = math.inf
        self._expected_s: float | None = None

    @property
    def state(self) -> EngineState:
        return "draining" if self._draining else self._state

    @property
    def serving(self) -> bool:
        """Would a request be served? One that only has to wake the worker would."""
        return not self._draining and (self._state in ("ready", "sleeping") or self._waking)

    @property
    def responsive(self) -> bool:
        """False once a hang outlives our own remedy, as when a worker stuck in a driver will not die."""
        return self._silent_s() < 2 * self._patience_s()

    def start(self) -> None:
        self._tasks = [asyncio.create_task(self._supervise()), asyncio.create_task(self._watch_clock())]

    async def wait_ready(self) -> None:
        """Wait for the first load. If that fails this raises, NoGpuError perhaps, while the retries go on."""
        await self._first_load.wait()
        if self._failure:
            raise self._failure

    def submit(self, job: Job) -> Generation:
        if self._draining:
            raise _unavailable("The server is shutting down. Try again when it is back.", "shutting_down")
        if self._failure:
            raise _unavailable(str(self._failure), "engine_unavailable")
        generation = Generation(admit(job, self._roster, self.geometry, self._settings), self._close)
        self._needed_s = time.monotonic()
        if not self._silent_s():
            self._heard_s = self._needed_s
        self._roster.add(generation)
        self._send(generation.job)
        self._wanted.set()
        return generation

    def cancel(self, request_id: str) -> bool:
        if generation := self._roster.get(request_id):
            self._drop(
                generation, RequestError("The server's owner cancelled this request.", 409, "cancelled")
            )
        return generation is not None

    def reconfigure(self, settings: Settings) -> None:
        """Classes, queue limits and supervision change at once. The geometry and the batching never do."""
        self._settings = settings.model_copy(update={"batching": self._settings.batching})
        self._send(Policy.of(self._settings))

    def status(self) -> EngineStatus:
        now_s, geometry, roster = time.monotonic(), self.geometry, self._roster
        return EngineStatus(
            state=self.state,
            detail=self.detail,
            batching=self._settings.batching,
            slots=geometry.slots,
            context=geometry.context_tokens,
            pool_tokens=geometry.pool_tokens,
            sequences=geometry.sequences,
            step_tokens=geometry.step_tokens,
            running=roster.count("prefill", "decode"),
            waiting=roster.count("waiting"),
            paused=roster.count("paused"),
            worker_pid=self._worker.pid if self._worker else None,
            allocations=self.allocations,
            devices=self.devices,
            pool=roster.pool(),
            totals=roster.totals(),
            requests=[generation.view(now_s) for generation in roster],
            steps=roster.steps(),
        )

    async def drain(self) -> None:
        """Take nothing new, and give the open requests until the deadline."""
        self._draining, self.detail = True, "Shutting down."
        deadline_s = time.monotonic() + self._settings.supervision.drain_s
        while self._roster and time.monotonic() < deadline_s:
            await asyncio.sleep(0.05)
        self._drop_all(_unavailable("The server shut down before this reply was complete.", "shutting_down"))

    async def close(self) -> None:
        self._draining = True
        self._drop_all(_unavailable("The server shut down before this reply was complete.", "shutting_down"))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._worker:
            self._worker.kill()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._worker.wait(), 5)

    async def _supervise(self) -> None:
        back_off_s = _FIRST_BACK_OFF_S
        while True:
            self._loaded_s = math.inf
            ending = await self._run_worker()
            if time.monotonic() - self._loaded_s > _STABLE_S:
                back_off_s = _FIRST_BACK_OFF_S
            self._roster.worker_gone(restarting=self._state != "sleeping")
            if self._state == "sleeping":
                await self._wanted.wait()
                self._state, self._waking, self.detail = "loading", True, "Waking up."
                continue
            if self._state == "ready":
                self._lose_worker(f"The engine {ending}.")
            elif self._state == "loading":
                self._fail_load(HomeserveError(f"The engine {ending} while loading {self._model_path}."))
            await asyncio.sleep(back_off_s)
            back_off_s = min(
                2 * back_off_s, _DEVICE_POLL_S if self.geometry.placement.remote else _LONGEST_BACK_OFF_S
            )
            self._state = "loading"

    async def _run_worker(self) -> str:
        """Return when the worker has ended, saying how."""
        self._heard_s, self._expected_s = time.monotonic(), None
        try:
            self._worker = await Child.start(self._worker_module, self._on_message, _huge_pages())
        except OSError as error:
            return f"could not be started ({error})"
        self._worker.send(Load(self._model_path, self.geometry, Policy.of(self._settings)))
        ending = await self._worker.wait()
        self._worker = None
        return ending

    def _on_message(self, message: Report | Loaded | LoadFailed) -> None:
        if isinstance(message, Report):
            if self._state == "ready":
                self._heard_s, self._expected_s = time.monotonic(), message.expected_s
                self._roster.update(message)
        elif isinstance(message, LoadFailed):
            self._fail_load((NoGpuError if message.gpu_missing else HomeserveError)(message.message))
        elif self._state == "loading":
            self._state, self._waking, self._failure, self.detail = "ready", False, None, ""
            self._loaded_s = self._heard_s = self._needed_s = time.monotonic()
            self.allocations, self.devices = message
            self._first_load.set()
            self._send(Policy.of(self._settings))
            for generation in self._roster:
                self._send(generation.job)

    def _lose_worker(self, cause: str) -> None:
        """Requests it had begun are never retried: one of them may be the culprit."""
        log.error("%s Restarting it.", cause)
        self._state, self.detail = "restarting", f"{cause} It is being restarted."
        for generation in self._roster:
            if generation.phase != "waiting":
                self._drop(generation, _unavailable(f"{self.detail} Try again.", "engine_failed"))

    def _fail_load(self, failure: HomeserveError) -> None:
        if self._first_load.is_set() and str(failure) != self.detail:
            log.error("%s", failure)
        self._state, self._waking, self._failure, self.detail = "restarting", False, failure, str(failure)
        self._first_load.set()

    async def _watch_clock(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            now_s = time.monotonic()
            self._expire_queue(now_s)
            if self._roster:
                self._needed_s = now_s
            if not self._worker:
                continue
            idle_limit_s = self._settings.supervision.idle_sleep_s
            if self._silent_s() > self._patience_s():
                if self._state == "ready":
                    self._lose_worker(f"The engine made no progress for {self._patience_s():.0f} s.")
                self._worker.kill()
            elif self._state == "ready" and idle_limit_s and now_s - self._needed_s > idle_limit_s:
                log.info("Idle for %g s: unloading the model until the next request.", idle_limit_s)
                self._state, self.detail = "sleeping", "Asleep. The next request loads the model."
                self._wanted.clear()
                self._worker.kill()

    def _silent_s(self) -> float:
        """How long the worker has owed us a message, or its death."""
        if not self._worker or (self._state == "ready" and not self._roster and self._expected_s is None):
            return 0.0
        return time.monotonic() - (self._needed_s if self._state == "sleeping" else self._heard_s)

    def _patience_s(self) -> float:
        if self._state in ("loading", "sleeping"):
            return _LOAD_LIMIT_S
        return max(self._settings.supervision.hang_s, _SLOW_STEP_FACTOR * (self._expected_s or 0))

    def _expire_queue(self, now_s: float) -> None:
        limit_s = self._settings.limits.queue_wait_s
        for generation in self._roster:
            if generation.phase == "waiting" and now_s - generation.arrived_s > limit_s:
                cause = self.detail or "Try again, or raise `limits.queue_wait_s` or `limits.slots`."
                message = f"This request waited {limit_s:g} s without getting a slot. {cause}"
                self._drop(generation, _unavailable(message, "queue_timeout"))

    def _send(self, command: Command) -> None:
        if self._worker and self._state == "ready":
            self._worker.send(command)

    def _close(self, generation: Generation) -> None:
        if self._roster.get(generation.job.id):
            self._drop(generation, RequestError("The request was closed.", 499, "cancelled"))

    def _drop(self, generation: Generation, error: RequestError) -> None:
        self._roster.end(generation, error)
        self._send(Cancel(generation.job.id))

    def _drop_all(self, error: RequestError) -> None:
        for generation in self._roster:
            self._drop(generation, error)


def _huge_pages() -> dict[str, str]:
    """Have malloc ask for huge pages: a CPU step walks all the weights, and so misses fewer addresses."""
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")}


def _unavailable(message: str, code: str) -> RequestError:
    return RequestError(message, 503, code, retry_after_s=RETRY_AFTER_S)
