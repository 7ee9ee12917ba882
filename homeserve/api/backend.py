"""Everything that the routes reach."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib.metadata import version

from homeserve.access import Caller
from homeserve.api.metrics import Metrics
from homeserve.api.model_card import ModelCard
from homeserve.config.settings import Settings
from homeserve.engine.admission import RETRY_AFTER_S
from homeserve.engine.child import Child
from homeserve.engine.supervisor import Engine
from homeserve.engine.tokenizing import Tokenizer
from homeserve.hardware.host import own_ram_bytes
from homeserve.hardware.readings import Machine
from homeserve.hardware.sensors import Sensors
from homeserve.history.recorder import Recorder
from homeserve.status import DaemonStatus
from homeserve.values.errors import RequestError
from homeserve.values.records import Record
from homeserve.values.status import EngineState

log = logging.getLogger(__name__)

READING_PATIENCE_S = 0.5


class Backend:
    def __init__(
        self, settings: Settings, card: ModelCard, engine: Engine, tokenizer: Tokenizer, recorder: Recorder
    ) -> None:
        self.settings = settings
        self.card = card
        self.engine = engine
        self.port = settings.listen.port  # the daemon puts the real one in place of a 0
        self.version = version("homeserve")
        self.metrics = Metrics(card.name)
        self._tokenizer = tokenizer
        self._tokenizer_started = False
        self._recorder = recorder
        self._started_at = time.monotonic()
        self._sensors = Sensors()
        self._reading: asyncio.Future[Machine] | None = None

    @property
    def serving(self) -> bool:
        return self._tokenizer_started and self.engine.serving

    @property
    def responsive(self) -> bool:
        return self.engine.responsive

    @property
    def state(self) -> EngineState:
        return "loading" if self.engine.serving and not self.serving else self.engine.state

    @property
    def detail(self) -> str:
        return self.engine.detail or ("" if self.serving else "Reading the model's vocabulary.")

    @property
    def tokenizer(self) -> Tokenizer:
        if not self._tokenizer_started:
            raise RequestError(self.detail, 503, "engine_unavailable", retry_after_s=RETRY_AFTER_S)
        return self._tokenizer

    async def start_tokenizer(self) -> None:
        await self._tokenizer.start()
        self._tokenizer_started = True

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings
        self.engine.reconfigure(settings)
        self._recorder.keep_requests = settings.history.requests

    def record(self, record: Record, request_id: str) -> None:
        self._recorder.record(record)
        self.metrics.observe(record)
        level = logging.INFO if record.outcome in ("completed", "cancelled") else logging.WARNING
        log.log(level, "%s %s", request_id, _describe(record))

    def record_refusal(self, caller: Caller, error: RequestError) -> None:
        """For a request that was turned away before its body was read."""
        owner, request_class = caller.owner, caller.default_class or "chat"
        self.record(Record(time.time(), owner.id, owner.label, request_class, "rejected", error.code), "-")

    async def status(self) -> DaemonStatus:
        hardware = await self._read_hardware()
        return DaemonStatus(
            **dict(self.engine.status(), state=self.state, detail=self.detail),
            version=self.version,
            model=self.card.name,
            host=self.settings.listen.host,
            port=self.port,
            pid=os.getpid(),
            uptime_s=time.monotonic() - self._started_at,
            classes=self.settings.classes,
            hardware=hardware,
            ram_bytes=own_ram_bytes(Child.living),
            recent=self._recorder.recent(self.settings.classes),
        )

    async def _read_hardware(self) -> Machine:
        """A sick driver can block for ever. That costs one thread and the readings, never the status."""
        if self._reading is None or self._reading.done():
            self._reading = _in_daemon_thread(self._sensors.read)
        with suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.shield(self._reading), READING_PATIENCE_S)
        return Machine()


def _in_daemon_thread(read: Callable[[], Machine]) -> asyncio.Future[Machine]:
    """Python waits for an executor's threads as it exits, so a stuck one would outlast any drain."""
    result: Future[Machine] = Future()

    def run() -> None:
        try:
            result.set_result(read())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="sensors", daemon=True).start()
    return asyncio.wrap_future(result)


def _describe(record: Record) -> str:
    """No error's message goes into the log, since one may quote the request."""
    who = "".join(filter(str.isprintable, (record.owner_label or record.owner)[:64]))
    line = f"{record.request_class} from {who}: {record.outcome} ({record.reason})"
    if not record.output_tokens:
        return f"{line} after {record.total_s:.2f} s"
    timings = record.timings
    return (
        f"{line}, {record.prompt_tokens:,} tokens in ({timings.cached_tokens:,} cached), "
        f"{record.output_tokens:,} out; queue {timings.queue_s:.2f} s, prefill {timings.prefill_s:.2f} s, "
        f"decode {timings.decode_s:.2f} s"
    )
