import logging
import os
import sys

from homeserve.daemon.logs import JournalFormatter, stderr_is_journal


def test_every_line_carries_the_priority():
    record = logging.makeLogRecord({"levelno": logging.ERROR, "msg": "Bad file:\nline 3"})
    assert JournalFormatter().format(record) == "<3>Bad file:\n<3>line 3"


def test_an_inherited_journal_stream_is_not_ours(monkeypatch, tmp_path):
    with (tmp_path / "stderr").open("w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        found = os.fstat(stream.fileno())
        monkeypatch.setenv("JOURNAL_STREAM", f"{found.st_dev}:{found.st_ino}")
        assert stderr_is_journal()
        monkeypatch.setenv("JOURNAL_STREAM", f"{found.st_dev}:{found.st_ino + 1}")
        assert not stderr_is_journal()
