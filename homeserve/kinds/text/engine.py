"""One model's engine, as the daemon sees it: the requests it has taken on, carried from worker to worker."""

import asyncio
import logging
import os
import secrets
from collections.abc import Collection
from dataclasses import replace

from homeserve.config.settings import Settings
from homeserve.kinds.request import OpenRequest
from homeserve.kinds.text.protocol import Cancel, Hold, Load, Report, Sleep, Slept
from homeserve.kinds.text.statistics import Statistics
from homeserve.models.model_file import ModelFile
from homeserve.process.memory_file import memory_file
from homeserve.process.supervisor import WorkerProcess
from homeserve.scheduler.plan import Advanced, Failed, Finished, Paused, Queued, Started
from homeserve.scheduler.policy import Policy
from homeserve.values.engine import EngineParams
from homeserve.values.errors import HomeserveError, RequestError, context_exceeded, unavailable
from homeserve.values.jobs import FinishReason, Job
from homeserve.values.status import EngineStatus

log = logging.getLogger(__name__)

WORKER_MODULE = "homeserve.kinds.text.worker"
_TICK_S = 0.25
_SLOW_STEP_FACTOR = 10  # a step that is expected to be long may take this many times as long


class Engine:
    def __init__(
        self,
        model: ModelFile,
        params: EngineParams,
        settings: Settings,
        worker_module: str = WORKER_MODULE,
        rows_file: int = -1,
    ) -> None:
        self.params = params
        self._store_file = memory_file("homeserve-host-cache")
        self._slept: Slept | None = None
        self.worker = WorkerProcess(worker_module, self, [self._store_file, *[rows_file] * (rows_file >= 0)])
        self._rows_file = rows_file
        self._model = model
        self._settings = settings
        self._open: dict[str, OpenRequest] = {}
        self._in_step: list[str] = []
        self._held = False
        self._statistics = Statistics(params)
        self._clock: asyncio.Task[None] | None = None

    @property
    def open_requests(self) -> Collection[OpenRequest]:
        return self._open.values()

    @property
    def stepping(self) -> bool:
        return bool(self._in_step) and self.worker.state == "ready"

    def start(self, *, asleep: bool = False) -> None:
        (self.worker.sleep if asleep else self.worker.wake)()
        self._clock = asyncio.create_task(self._watch_clock())

    def submit(self, request: OpenRequest, job: Job) -> None:
        """Raises RequestError. Otherwise the generation is fed until it ends, or is handed to `drop`."""
        if self.worker.failure:
            raise unavailable(str(self.worker.failure), "engine_unavailable")
        request.job, request.stage = self._settled(job), "engine"
        self._open[request.id] = request
        self._hand_over(request)

    def drop(self, request: OpenRequest, error: RequestError | None = None) -> None:
        """End it if it is still going. What it computed stays warm."""
        if request.id in self._open:
            self._end(request, error or RequestError("The request was closed.", 499, "cancelled"))
            self.worker.send(Cancel(request.id))

    def hold(self, held: bool) -> None:
        """Take no more steps after the present one, or go on."""
        if held != self._held:
            self._held = held
            self.worker.send(Hold(held))

    def sleep(self) -> None:
        """Free the device. Warm conversations stay in host RAM, and open requests wait for `worker.wake`."""
        self.worker.sleep(Sleep())
        for request in self._open.values():
            if request.slot is not None:
                request.pause()

    def reconfigure(self, settings: Settings) -> None:
        self._settings = settings
        self.worker.send(Policy.of(settings))

    def status(self) -> EngineStatus:
        params, worker = self.params, self.worker
        phases = [request.phase for request in self._open.values()]
        return EngineStatus(
            state=worker.published_state,
            detail=worker.detail,
            batching=self._settings.batching,
            slots=params.slots,
            context=params.context_tokens,
            pool_tokens=params.pool_tokens,
            sequences=params.sequences,
            step_tokens=params.step_tokens,
            running=phases.count("prefill") + phases.count("decode"),
            waiting=phases.count("waiting"),
            paused=phases.count("paused"),
            worker_pid=worker.pid,
            allocations=worker.loaded.allocations,
            devices=worker.loaded.devices,
            pool=self._statistics.pool(),
            totals=self._statistics.totals(worker.restarts),
            requests=[request.view() for request in self._open.values()],
            steps=self._statistics.steps(),
        )

    async def close(self) -> None:
        self._drop_all(unavailable("The server shut down before this reply was complete.", "shutting_down"))
        if self._clock:
            self._clock.cancel()
        await self.worker.close()
        os.close(self._store_file)

    # What its WorkerProcess calls.

    def load_message(self) -> Load:
        if not self._slept:
            os.ftruncate(self._store_file, 0)
        return Load(
            self._model,
            self.params,
            Policy.of(self._settings),
            self._store_file,
            self._slept,
            self._rows_file,
        )

    def on_ready(self) -> None:
        self._slept = None  # the store is this worker's to change now
        self.worker.send(Policy.of(self._settings))
        self.worker.send(Hold(self._held))
        for request in self._open.values():
            self._hand_over(request)

    def on_message(self, message: Report | Slept) -> None:
        if isinstance(message, Slept):
            self._slept = message
            self._statistics.forget_usage(sum(entry.size_bytes for entry in message.entries))
        else:
            self._on_report(message)

    def _on_report(self, report: Report) -> None:
        self._statistics.record(report, self._open)
        for change in report.changes:
            if not (request := self._open.get(change.request_id)):
                continue  # it has been dropped meanwhile
            match change:
                case Advanced():
                    request.advance(change, report.at_s)
                    if change.tokens:
                        self.worker.made_progress()
                case Queued():
                    request.acknowledged = True
                case Started(_, slot, cached_tokens):
                    request.start(slot, cached_tokens, report.at_s)
                case Paused():
                    request.pause()
                case Finished(_, reason):
                    self._end(request, reason)
                case Failed(_, cause):
                    message = f"The reply cannot go on: {cause}. Loosen its format or its sampling settings."
                    self._end(request, RequestError(message, 400, "sampling_failed"))
        self._in_step = report.next_requests
        patience_s = max(self._settings.supervision.hang_s, _SLOW_STEP_FACTOR * report.expected_s)
        self.worker.set_deadline(patience_s if self._open or self._in_step else None)

    def on_lost(self, cause: str, *, from_outside: bool) -> None:
        """Every request goes on in the next worker, except one that has brought down several.

        Those in the fatal step, and those on their way in, are suspects, and the next worker runs each
        alone. So a request is only ever failed for a step that held nobody else.
        """
        self._statistics.forget_usage()
        in_step, self._in_step = self._in_step, []
        for request in list(self._open.values()):
            if request.id in in_step or not request.acknowledged:
                request.suspect()
            if request.id in in_step and request.strike(from_outside=from_outside) and len(in_step) == 1:
                message = f"{cause} This request has done that several times, so it is not tried again."
                self._end(request, unavailable(message, "engine_failed"))
            elif request.slot is not None:
                request.pause()

    def on_load_failure(self, failure: HomeserveError) -> None:
        self._drop_all(unavailable(str(failure), "engine_unavailable"))

    def _settled(self, job: Job) -> Job:
        """With its reply capped, and a seed that every worker will draw from alike."""
        if not job.prompt.tokens:
            raise RequestError("The prompt is empty. Send at least one character.", param="prompt")
        if len(job.prompt.tokens) >= self.params.context_tokens:
            raise context_exceeded(len(job.prompt.tokens), self.params.context_tokens)
        settings, seed = self._settings, job.sampling.seed
        caps = (
            job.max_tokens,
            settings.classes[job.request_class].reply_tokens,
            settings.limits.reply_tokens,
        )
        return replace(
            job,
            max_tokens=min((max(cap, 1) for cap in caps if cap is not None), default=None),
            sampling=replace(job.sampling, seed=secrets.randbits(63) if seed is None else seed),
        )

    def _hand_over(self, request: OpenRequest) -> None:
        request.acknowledged = False
        self.worker.send(request.remaining_job())
        self.worker.set_deadline(self._settings.supervision.hang_s, renew=False)

    async def _watch_clock(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self.worker.kill_if_hung()

    def _end(self, request: OpenRequest, outcome: FinishReason | RequestError) -> None:
        del self._open[request.id]
        request.end(outcome)

    def _drop_all(self, error: RequestError) -> None:
        for request in list(self._open.values()):
            self.drop(request, error)
