"""Log to standard error, for a terminal or systemd's journal. If the reader stalls, lines are dropped."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

from homeserve.service.journal import JournalFormatter, stderr_is_journal

_BACKLOG_LINES = 2000
_FLUSH_S = 2.0


class _TerminalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{super().format(record)}"


class _BackgroundHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(_BACKLOG_LINES)
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        gap = f"Dropped {self._dropped:,} lines: nothing was reading the log.\n" if self._dropped else ""
        try:
            self._lines.put_nowait(f"{gap}{self.format(record)}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
        self._thread.join(_FLUSH_S)

    def _write(self) -> None:
        while line := self._lines.get():
            with contextlib.suppress(OSError):  # Not through sys.stderr: Python takes its lock as it exits.
                os.write(sys.stderr.fileno(), line.encode(sys.stderr.encoding, "replace"))


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Set up logging for the block. Libraries log only problems, as their other lines may hold keys."""
    handler = _BackgroundHandler()
    handler.setFormatter(JournalFormatter() if stderr_is_journal() else _TerminalFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("homeserve").setLevel(logging.INFO)
    # uvicorn's warnings are about clients' bad HTTP, which those clients are told of.
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    try:
        yield
    finally:
        handler.finish()
