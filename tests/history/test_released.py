import sqlite3
from contextlib import closing
from dataclasses import asdict

from homeserve.history.store import append_records, history_path, read_records
from tests.release.fields import kept
from tests.release.home import restore_history
from tests.support.records import make_record


def test_the_released_history_keeps_every_value_when_more_is_added(tmp_path):
    restore_history(tmp_path)
    with closing(sqlite3.connect(history_path(tmp_path))) as database:
        database.row_factory = sqlite3.Row
        rows = [dict(row) for row in database.execute("SELECT * FROM requests")]
    for row in rows:
        del row["id"]

    def read():
        return [asdict(record) | asdict(record.timings) for record in read_records(tmp_path)]

    assert len(rows) == 9 and kept(rows, read()) == rows
    append_records(tmp_path, [make_record(arrived_at=rows[-1]["arrived_at"] + 1, model="coder")], keep=100)
    assert [(row["model"], row["kind"]) for row in read()] == [("", "chat")] * 9 + [("coder", "chat")]
    assert kept(rows, read()[:-1]) == rows
