import sqlite3
from contextlib import closing

import pytest

from homeserve.history.store import (
    DamagedHistoryError,
    HistoryError,
    append_records,
    history_path,
    read_records,
    read_use,
)
from homeserve.history.summary import use_by_owner
from tests.support.records import make_record, make_rejection


def run_sql(folder, statement):
    with closing(sqlite3.connect(history_path(folder))) as database, database:
        database.execute(statement)


def test_every_field_comes_back(tmp_path):
    record = make_record(owner_label="Küche 🦔", cached_tokens=7, queue_s=0.5, longest_pause_s=0.3, pauses=2)
    folder = tmp_path / "odd name?#%20"
    append_records(folder, [record], keep=10)
    assert read_records(folder) == [record]


def test_reading_creates_nothing(tmp_path):
    assert read_records(tmp_path) == []
    assert list(tmp_path.iterdir()) == []


def test_records_are_chosen_by_time_and_number_and_come_in_order_of_arrival(tmp_path):
    append_records(tmp_path, [make_record(arrived_at=at) for at in (10, 30, 20, 40)], keep=10)
    assert [record.arrived_at for record in read_records(tmp_path, since=20)] == [20, 30, 40]
    assert [record.arrived_at for record in read_records(tmp_path, limit=2)] == [20, 40]


def test_use_is_added_up_as_the_dashboard_adds_it_up(tmp_path):
    records = [make_record(owner="a", owner_label="old"), make_rejection("queue_full", owner="a")]
    records += [make_record(owner="b", output_tokens=5), make_record(owner="a", outcome="failed")]
    append_records(tmp_path, records, keep=10)
    assert read_use(tmp_path) == use_by_owner(records)


@pytest.mark.parametrize(
    "change",
    ["arrived_at = 1e18", "arrived_at = -1e18", "total_s = 9e999", "prompt_tokens = 9e18", "pauses = -1"],
)
def test_a_row_with_an_impossible_number_is_passed_over(tmp_path, change):
    good = make_record()
    append_records(tmp_path, [good, make_record(), make_record()], keep=10)
    run_sql(tmp_path, f"UPDATE requests SET {change} WHERE id > 1")
    assert (read_records(tmp_path, since=-1e20), read_use(tmp_path)) == ([good], use_by_owner([good]))


def test_the_file_stops_growing_however_long_the_names(tmp_path):
    sizes = []
    for batch in range(10):
        records = [make_record(arrived_at=batch * 50 + n, owner_label="x" * 50_000) for n in range(50)]
        append_records(tmp_path, records, keep=100)
        sizes.append(history_path(tmp_path).stat().st_size)
    assert [record.arrived_at for record in read_records(tmp_path)] == list(range(400, 500))
    assert sizes[-1] <= sizes[3] * 1.2 < 100_000


def test_a_name_that_is_not_unicode_is_stored_all_the_same(tmp_path):
    append_records(tmp_path, [make_record(owner_label="tab\ud800let")], keep=1)
    assert read_records(tmp_path)[0].owner_label == "tab?let"


def test_a_newer_format_is_named_and_left_alone(tmp_path):
    run_sql(tmp_path, "PRAGMA user_version = 3")
    before = history_path(tmp_path).read_bytes()
    with pytest.raises(HistoryError, match="has format 3") as raised:
        append_records(tmp_path, [make_record()], keep=10)
    assert not isinstance(raised.value, DamagedHistoryError)
    assert history_path(tmp_path).read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE requests SET total_s = 'soon'",
        "UPDATE requests SET request_class = 'x'",
        "DROP TABLE requests",
    ],
)
def test_a_file_with_the_wrong_contents_counts_as_damaged(tmp_path, damage):
    append_records(tmp_path, [make_record()], keep=10)
    run_sql(tmp_path, damage)
    with pytest.raises(DamagedHistoryError, match="Delete it"):
        read_records(tmp_path)
