"""Log to standard error, for a terminal or systemd's journal. If the reader stalls, lines are dropped."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

SYSLOG_PRIORITIES = ((logging.CRITICAL, 2), (logging.ERROR, 3), (logging.WARNING, 4), (logging.INFO, 6))
SYSLOG_DEBUG = 7
_BACKLOG_LINES = 2000
_FLUSH_S = 2.0


class JournalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        priority = next((n for level, n in SYSLOG_PRIORITIES if record.levelno >= level), SYSLOG_DEBUG)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def stderr_is_journal() -> bool:
    """Return whether standard error is the journal. JOURNAL_STREAM alone may just have been inherited."""
    try:
        stream = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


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
