"""Record finished requests: recent ones in memory, and all of them on disk from a background thread."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from homeserve.config.settings import ClassSettings
from homeserve.history.store import DamagedHistoryError, HistoryError, append_records, read_records, set_aside
from homeserve.history.summary import Recent, Summary, summarize
from homeserve.values.jobs import RequestClass
from homeserve.values.records import Record

logger = logging.getLogger(__name__)

RECENT_WINDOW_S = 3600.0
RECENT_REQUESTS = 1000
UNSAVED_REQUESTS = 10_000
"""How many records may wait for a slow or full disk before the oldest are dropped."""
WRITE_INTERVAL_S = 1.0
CLOSE_TIMEOUT_S = 5.0


class Recorder:
    """`record` and `recent` never touch the disk or raise, so a failing disk cannot stop serving."""

    def __init__(self, state_dir: Path, keep_requests: int, clock: Callable[[], float] = time.time) -> None:
        self.keep_requests = keep_requests
        """How many requests the history file keeps. It may be changed while running."""
        self._state_dir = state_dir
        self._clock = clock
        self._problem = ""
        self._lock = threading.Lock()  # Guards the next three, and is never held over I/O.
        self._unsaved: deque[Record] = deque(maxlen=UNSAVED_REQUESTS)
        self._window: deque[Record] = deque(maxlen=RECENT_REQUESTS)
        self._summary: Summary | None = None
        self._summary_classes: Mapping[RequestClass, ClassSettings] = {}
        self._wanted = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="history", daemon=True)
        self._thread.start()

    def record(self, record: Record) -> None:
        with self._lock:
            self._unsaved.append(record)
            if record.kind == "chat":
                self._window.append(record)
                self._summary = None
        self._wanted.set()

    def recent(self, classes: Mapping[RequestClass, ClassSettings]) -> Recent:
        horizon = self._clock() - RECENT_WINDOW_S
        with self._lock:
            while self._window and _ended_at(self._window[0]) < horizon:
                self._window.popleft()
                self._summary = None
            if self._summary is None or classes != self._summary_classes:
                self._summary = summarize(list(self._window), classes)
                self._summary_classes = classes
            return Recent(**dict(self._summary), window_s=RECENT_WINDOW_S, history_problem=self._problem)

    def close(self) -> None:
        """Save what is left. Blocks for at most a few seconds, however stuck the disk is."""
        self._closing.set()
        self._wanted.set()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        self._attempt(self._restore)
        while not self._closing.is_set():
            self._wanted.wait()
            self._wanted.clear()
            self._attempt(self._save)
            self._closing.wait(WRITE_INTERVAL_S)
        self._attempt(self._save)

    def _attempt(self, action: Callable[[], None]) -> None:
        """Run a disk action. Replace a damaged file and retry; report any other failure as the problem."""
        try:
            try:
                action()
            except DamagedHistoryError:
                moved_to = set_aside(self._state_dir)
                logger.warning("The history was damaged. Moved it to %s and started a new one.", moved_to)
                action()
        except HistoryError as error:
            if str(error) != self._problem:
                logger.warning("%s Serving goes on.", error)
            self._problem = str(error)
        else:
            self._problem = ""

    def _restore(self) -> None:
        if self.keep_requests == 0:
            append_records(self._state_dir, [], keep=0)
        earlier = sorted(read_records(self._state_dir, limit=RECENT_REQUESTS), key=_ended_at)
        with self._lock:
            self._window = deque([*earlier, *self._window], maxlen=RECENT_REQUESTS)
            self._summary = None

    def _save(self) -> None:
        with self._lock:
            batch = list(self._unsaved)
            self._unsaved.clear()
        if not batch and not self._problem:
            return
        try:
            append_records(self._state_dir, batch, keep=self.keep_requests)
        except HistoryError:
            with self._lock:  # Keep the batch, to retry it with the next request.
                self._unsaved = deque([*batch, *self._unsaved], maxlen=UNSAVED_REQUESTS)
            raise


def _ended_at(record: Record) -> float:
    return record.arrived_at + record.total_s
