"""Log lines for systemd's journal, which adds the time and reads each line's priority from a prefix."""

import logging
import os
import sys

SYSLOG_PRIORITIES = ((logging.CRITICAL, 2), (logging.ERROR, 3), (logging.WARNING, 4), (logging.INFO, 6))
SYSLOG_DEBUG = 7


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
