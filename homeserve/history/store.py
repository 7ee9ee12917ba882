"""The history file: one SQLite table with a bounded number of rows."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from homeserve.config.paths import is_present
from homeserve.history.summary import DailyUse, OwnerUse
from homeserve.values.errors import HomeserveError
from homeserve.values.records import Record

FORMAT_VERSION = 2
NAME_CHARACTERS = 200
"""Text columns are cut to this length. Clients choose names, so the row limit alone bounds no bytes."""
MOST_RECORDS_READ = 50_000
"""The most records that a reader loads, to bound its memory. It is also the number kept by default."""

RowT = TypeVar("RowT")

_COLUMNS = {
    "arrived_at": "REAL",
    "owner": "TEXT",
    "owner_label": "TEXT",
    "request_class": "TEXT",
    "outcome": "TEXT",
    "reason": "TEXT",
    "prompt_tokens": "INTEGER",
    "output_tokens": "INTEGER",
    "total_s": "REAL",
    "cached_tokens": "INTEGER",
    "queue_s": "REAL",
    "prefill_s": "REAL",
    "decode_s": "REAL",
    "longest_pause_s": "REAL",
    "pauses": "INTEGER",
}
_ADDED_IN_2 = {
    "model": ("TEXT", "''"),
    "kind": ("TEXT", "'chat'"),
    "dropped_messages": ("INTEGER", "0"),
    "route": ("TEXT", "''"),
}
"""The columns added in format 2, each with its type and its value in rows of format 1."""
_RECORD = TypeAdapter(Record)
_NAMES = (*_COLUMNS, *_ADDED_IN_2)
_INSERT = f"INSERT INTO requests ({', '.join(_NAMES)}) VALUES ({', '.join('?' * len(_NAMES))})"
_DEFINITIONS = ", ".join(f"{name} {kind} NOT NULL" for name, kind in _COLUMNS.items())
# A filter that skips rows with absurd numbers, from a wrong clock or a flipped bit, which would overflow.
_POSSIBLE = " AND ".join(
    f"({name} BETWEEN 0 AND 1e11 OR typeof({name}) IN ('text', 'blob'))"
    for name, kind in _COLUMNS.items()
    if kind != "TEXT"
)
_TOTALS = """
    owner, owner_label AS label, max(arrived_at) AS last_seen_at, count(*) AS requests,
    sum(outcome = 'rejected') AS rejected, sum(output_tokens) AS output_tokens,
    sum(prompt_tokens * (outcome != 'rejected')) AS prompt_tokens
"""
_UPGRADES = (
    [f"CREATE TABLE IF NOT EXISTS requests (id INTEGER PRIMARY KEY, {_DEFINITIONS})"],
    [
        f"ALTER TABLE requests ADD COLUMN {name} {kind} NOT NULL DEFAULT {default}"
        for name, (kind, default) in _ADDED_IN_2.items()
    ],
)
"""For each format, the statements that upgrade it to the next. Format 0 is an empty file."""
# Readers cannot upgrade the file, so they read format 1 through a temporary view that shadows the table.
_FORMAT_1_VIEW = (
    "CREATE TEMP VIEW requests AS SELECT *, "
    + ", ".join(f"{default} AS {name}" for name, (_, default) in _ADDED_IN_2.items())
    + " FROM main.requests"
)


class HistoryError(HomeserveError):
    """The history file cannot be used just now."""


class DamagedHistoryError(HistoryError):
    """The history file is corrupt, and has to be replaced."""


def history_path(state_dir: Path) -> Path:
    return state_dir / "history.sqlite3"


def read_records(
    state_dir: Path, *, since: float = 0.0, limit: int = MOST_RECORDS_READ, chat: bool = True
) -> list[Record]:
    """Read the newest `limit` requests that arrived at or after `since`, in order of arrival.

    `chat` selects text requests, or else embedding and reranking ones, which would far outnumber them.
    """
    query = f"""
        SELECT {", ".join(_NAMES)} FROM requests
        WHERE arrived_at >= ? AND (kind = 'chat') = ? AND {_POSSIBLE} ORDER BY id DESC LIMIT ?
    """
    records = _select(state_dir, query, (since, chat, limit), _record)
    records.reverse()  # so that those which arrived together stay in the order they ended
    return sorted(records, key=lambda record: record.arrived_at)


def read_use(state_dir: Path) -> list[OwnerUse]:
    """Each owner's totals over the whole history. SQLite adds them up, so no row is held in memory."""
    query = f"SELECT {_TOTALS} FROM requests WHERE {_POSSIBLE} GROUP BY owner"
    return _select(state_dir, query, (), OwnerUse.model_validate)


def read_daily_use(state_dir: Path, since: float) -> list[DailyUse]:
    """Each owner's totals for each day, in local time, of the requests that arrived at or after `since`."""
    query = f"""
        SELECT date(arrived_at, 'unixepoch', 'localtime') AS day, {_TOTALS} FROM requests
        WHERE arrived_at >= ? AND {_POSSIBLE} GROUP BY day, owner
    """
    return _select(state_dir, query, (since,), DailyUse.model_validate)


def _select(
    state_dir: Path, query: str, parameters: tuple[float, ...], parse: Callable[[dict[str, Any]], RowT]
) -> list[RowT]:
    """Run a read-only query. A missing file gives no rows."""
    path = history_path(state_dir)
    try:
        with _reading(path) as database:
            database.row_factory = sqlite3.Row
            if (version := _format_of(database, path)) == 1:
                database.execute(_FORMAT_1_VIEW)
            rows = database.execute(query, parameters).fetchall() if version else []
        return [parse(dict(row)) for row in rows]
    except FileNotFoundError:
        return []
    except (OSError, sqlite3.Error) as error:
        raise _explain(error, path, "read") from error
    except ValidationError as error:
        # SQLite has no checksums, so a damaged page can come back as a row of the wrong types.
        raise _damaged(path, "a row holds something other than a request") from error


def _reading(path: Path) -> closing[sqlite3.Connection]:
    """Open the file read-only, which is safe beside a running daemon."""
    path.open("rb").close()  # SQLite's own error does not tell a missing file from a forbidden one.
    return closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True))


def append_records(state_dir: Path, records: Iterable[Record], *, keep: int) -> None:
    """Add records and drop all but the newest `keep`, in one transaction."""
    if keep == 0 and not is_present(history_path(state_dir)):
        return
    with _writing(state_dir) as database:
        database.executemany(_INSERT, map(_row, records))
        database.execute("DELETE FROM requests WHERE id <= (SELECT max(id) FROM requests) - ?", (keep,))


def export_history(state_dir: Path) -> bytes | None:
    """Copy the whole file as it is between two writes. None if there is no history."""
    path = history_path(state_dir)
    try:
        with _reading(path) as database, closing(sqlite3.connect(":memory:")) as copy:
            database.execute("BEGIN")
            if not _format_of(database, path):  # this takes the read lock, or times out
                return None
            database.backup(copy)
            if (verdict := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise _damaged(path, verdict)
            return copy.serialize()
    except FileNotFoundError:
        return None
    except (OSError, sqlite3.Error) as error:
        raise _explain(error, path, "read") from error


def exported_rows(content: bytes, source: str) -> list[tuple[Any, ...]]:
    """Read the rows of an exported history of any format so far, for `merge_rows`. Errors name `source`."""
    try:
        with closing(sqlite3.connect(":memory:")) as database:
            database.deserialize(content)
            if _format_of(database, source) == 1:
                database.execute(_FORMAT_1_VIEW)
            return database.execute(f"SELECT {', '.join(_NAMES)} FROM requests ORDER BY id").fetchall()
    except (sqlite3.Error, MemoryError) as error:  # SQLite reports an empty file as a lack of memory
        raise HistoryError(f"The history in {source} is damaged. Use another backup.") from error


def merge_rows(state_dir: Path, rows: Iterable[tuple[Any, ...]]) -> None:
    """Add the rows that the history lacks, in one transaction. The daemon trims it at its next write."""
    names = ", ".join(_NAMES)
    with _writing(state_dir) as database:
        present = set(database.execute("SELECT arrived_at, owner FROM requests"))
        database.executemany(_INSERT, (row for row in rows if row[:2] not in present))
        # Renumber by age, since the rows with the lowest ids are dropped first.
        in_order = database.execute(f"SELECT {names} FROM requests ORDER BY arrived_at, id").fetchall()
        database.execute("DELETE FROM requests")
        database.executemany(_INSERT, in_order)


@contextmanager
def _writing(state_dir: Path) -> Iterator[sqlite3.Connection]:
    """Create or upgrade the file, and yield it for one transaction.

    The file is opened anew each time, so one that was deleted or replaced meanwhile does no harm. It uses a
    rollback journal because a reader of a write-ahead log needs write access to the folder.
    """
    path = history_path(state_dir)
    try:
        if not path.exists():
            state_dir.mkdir(parents=True, exist_ok=True)
            path.touch()
            path.chmod(0o660)  # The service's group runs `doctor` and `key list`, whatever the umask.
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("BEGIN IMMEDIATE")  # or two daemons might both upgrade it
            for version in range(_format_of(database, path), FORMAT_VERSION):
                for statement in (*_UPGRADES[version], f"PRAGMA user_version = {version + 1}"):
                    database.execute(statement)
            yield database
    except (OSError, sqlite3.Error) as error:
        raise _explain(error, path, "write") from error


def set_aside(state_dir: Path) -> Path:
    """Rename a damaged file so that a new one can start. Only the latest damaged file is kept."""
    path = history_path(state_dir)
    try:
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        return path.replace(path.with_name(f"{path.name}.damaged"))
    except OSError as error:
        raise _explain(error, path, "move") from error


def _format_of(database: sqlite3.Connection, path: Path | str) -> int:
    """The file's format version, 0 if it is new. Raises HistoryError for one that is too new."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise HistoryError(
            f"The history in {path} has format {version}; this homeserve knows format {FORMAT_VERSION}. "
            "Upgrade homeserve, or move the file away to start a new history."
        )
    return max(int(version), 0)


def _row(record: Record) -> tuple[Any, ...]:
    fields = asdict(record)
    values = map((fields | fields["timings"]).get, _NAMES)
    return tuple(_storable(value) if isinstance(value, str) else value for value in values)


def _record(fields: dict[str, Any]) -> Record:
    return _RECORD.validate_python({**fields, "timings": fields})


def _storable(name: str) -> str:
    return name[:NAME_CHARACTERS].encode(errors="replace").decode()


def _explain(error: OSError | sqlite3.Error, path: Path, verb: str) -> HistoryError:
    # SQLITE_ERROR means that our fixed SQL does not match the tables: the file is not a history.
    damage = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    if (
        isinstance(error, sqlite3.Error)
        and getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in damage
    ):
        return _damaged(path, str(error))
    cause = error.strerror if isinstance(error, OSError) else error
    return HistoryError(
        f"Cannot {verb} the history in {path}: {cause}. Check its permissions and the disk's free space."
    )


def _damaged(path: Path, cause: str) -> DamagedHistoryError:
    return DamagedHistoryError(
        f"The history in {path} is damaged ({cause}). Delete it: the next request starts a new one."
    )
