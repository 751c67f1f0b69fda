"""A store's SQLite file: its tables, its transactions, and rows as they lie in it."""

import contextlib
import json
import math
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

from labkit import sqlite_file
from labkit.errors import InputError, one_line
from labkit.gc_pause import in_bulk
from labkit.results import result_rows
from labkit.results.result_rows import Row

_APPLICATION_ID = int.from_bytes(b"LABK")
_SQLITE_MAGIC = b"SQLite format 3\0"
_FORMAT = 1
_BUSY_TIMEOUT_S = 60

# Ids are unique everywhere, so that stores can be merged. Samples have a table of their
# own, so that summaries can be read without them.
_SCHEMA = (
    "CREATE TABLE runs (id TEXT PRIMARY KEY, device TEXT, note TEXT, environment TEXT)",
    """CREATE TABLE results (
        seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, run TEXT NOT NULL REFERENCES runs,
        measurement TEXT, measured_at TEXT, suite TEXT, "case" TEXT, params TEXT,
        variant TEXT, baseline TEXT, code_hash TEXT, status TEXT, reason TEXT, warnings TEXT,
        metric TEXT, regime TEXT, cache TEXT, filler TEXT, clock_unit TEXT,
        n INTEGER, calls_per_sample INTEGER,
        median_s REAL, low_s REAL, high_s REAL, mean_s REAL, min_s REAL, max_s REAL, std_s REAL,
        wall_s REAL, first_call_s REAL, floor_s REAL, error REAL, peak_bytes INTEGER)""",
    'CREATE INDEX results_by_case ON results (suite, "case")',
    """CREATE TABLE samples (
        result TEXT PRIMARY KEY REFERENCES results (id),
        samples_s TEXT, wall_samples_s TEXT, clocks TEXT, flags TEXT, rounds TEXT)""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_FORMAT}",
)
# Each is made with its first row, so a store need not have it.
_OPTIONAL = {
    "profiles": """seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
        result TEXT NOT NULL REFERENCES results (id),
        profiled_at TEXT, environment TEXT, warnings TEXT, tree TEXT""",
    "pins": "seq INTEGER PRIMARY KEY, name TEXT NOT NULL, run TEXT NOT NULL, pinned_at TEXT",
    "sweeps": "seq INTEGER PRIMARY KEY, run TEXT NOT NULL, fingerprint TEXT NOT NULL",
}
# Columns of `results` that a store gets with its next write. They read as NULL until then.
_ADDED = {
    "settings": "TEXT", "kernel_s": "REAL", "kernels": "INTEGER", "ordered_at": "TEXT",
    "flops": "REAL", "moved_bytes": "REAL", "ceilings": "TEXT",
    "best_setting": "TEXT", "tuning": "TEXT",
}  # fmt: skip
# Results are in the order in which they were made, even if the clock went back between them.
ORDER = "coalesce(ordered_at, measured_at)"
RESULT_COLUMNS = (
    result_rows.TEXT
    + result_rows.NUMBERS
    + result_rows.COUNTS
    + result_rows.NESTED
    + ("ordered_at",)
)
JSON_COLUMNS = (*result_rows.NESTED, *result_rows.SAMPLES, "environment", "tree")
_SELECT = f"""
    SELECT results.*, {ORDER} AS ordered, {", ".join(result_rows.FROM_RUN)}, {{}} FROM results
    JOIN runs ON runs.id = run JOIN samples ON result = results.id"""


class StoreFile:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        path = default_path() if path is None else path
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"a store is named by a path, not by {path!r}")
        self.path = Path(path).expanduser().absolute()
        with self._reading():  # a wrong file is refused now, not after a long run
            pass

    def _query(self, sql: str, values: Sequence[object] = (), *, needs: str = "runs") -> list[Row]:
        """Nothing while the table that it `needs` is absent."""
        with self._reading() as db:
            if db is None or not has_table(db, needs):
                return []
            stored = db.execute(sql, values).fetchall()  # parsing would keep writers waiting
        with self._parsing(), in_bulk():
            return [_parsed(row) for row in stored]

    def _select(
        self, where: str = "1", values: Sequence[object] = (), *, samples: bool = True
    ) -> list[Row]:
        """Results, oldest first. Their samples are most of the time that this takes."""
        lists = ", ".join(name if samples else f"'[]' AS {name}" for name in result_rows.SAMPLES)
        rows = self._query(f"{_SELECT.format(lists)} WHERE {where}", values)
        with self._parsing():
            for row in rows:
                for name, empty in result_rows.OPTIONAL.items():
                    row[name] = row[name] or empty()
                row.update({name: math.nan for name in result_rows.NUMBERS if row[name] is None})
                row["clocks"] = [math.nan if clock is None else clock for clock in row["clocks"]]
            # Not by SQLite, which would copy all the samples to sort them.
            return sorted(rows, key=lambda row: (row["ordered"], row["seq"]))

    def _append(self, rows: Sequence[Row]) -> None:
        """All of these rows or none. With no rows, this only proves that it could write."""
        with self._writing() as db:
            if not rows:
                db.execute(_SCHEMA[-1])  # SQLite notices a read-only file only on a write
            for row in rows:
                _insert_result(db, row)

    def _append_new(self, rows: Sequence[Row], *, are_latest: bool = False) -> int:
        """As `_append`, but passes over rows that it has. Gives the number added."""
        with self._writing() as db:
            known = "SELECT 1 FROM results WHERE id = ?"
            new = [row for row in rows if not db.execute(known, (row["id"],)).fetchone()]
            latest = db.execute(f"SELECT max({ORDER}) FROM results").fetchone()[0] or ""
            for row in new:
                order = {"ordered_at": max(latest, row["measured_at"])} if are_latest else {}
                _insert_result(db, row | order)
        return len(new)

    def _add(self, table: str, fields: Row) -> None:
        with self._writing() as db:
            make_table(db, table)
            _insert(db, f"INTO {table}", fields)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._connected("rwc") as db, db:
            db.execute("BEGIN IMMEDIATE")
            if not self._has_schema(db):
                for statement in _SCHEMA:
                    db.execute(statement)
            for name in _missing_columns(db):
                db.execute(f"ALTER TABLE results ADD COLUMN {name} {_ADDED[name]}")
            db.execute(f"CREATE INDEX IF NOT EXISTS results_in_order ON results ({ORDER})")
            yield db

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection | None]:
        """None if nothing has been recorded."""
        if not os.path.exists(self.path):
            yield None
            return
        with self._connected("rw") as db:
            db.execute("BEGIN")
            if not self._has_schema(db):
                yield None
                return
            if missing := _missing_columns(db):  # a view, since reading must not change the file
                nulls = ", ".join(f"NULL AS {name}" for name in missing)
                db.execute(f"CREATE TEMP VIEW results AS SELECT *, {nulls} FROM main.results")
            yield db

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"a row in {self.path} is damaged: {one_line(error)}") from error

    @contextlib.contextmanager
    def _connected(self, mode: str) -> Iterator[sqlite3.Connection]:
        if os.path.isdir(self.path):
            raise InputError(f"cannot use {self.path} as a store: it is a folder")
        try:
            with sqlite_file.connected(self.path, mode, _BUSY_TIMEOUT_S) as db:
                db.row_factory = sqlite3.Row
                db.execute("PRAGMA temp_store = MEMORY")  # a full disk must stay readable
                yield db
        except (sqlite3.DatabaseError, OSError) as error:
            raise InputError(f"cannot use {self.path} as a store: {error}") from error

    def _has_schema(self, db: sqlite3.Connection) -> bool:
        version = sqlite_file.format_version(db, self.path, _APPLICATION_ID)
        if version is None:
            return False
        if version > _FORMAT:
            raise InputError(
                f"{self.path} has format {version}, newer than {_FORMAT}: upgrade labkit"
            )
        return True


def default_path() -> Path:
    default = platformdirs.user_data_path("labkit") / "results.sqlite"
    return Path(os.environ.get("LABKIT_STORE") or default).expanduser().absolute()


def is_store(path: Path) -> bool:
    """Whether it is a file of SQLite's at all."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC
    return False


def suite_filter(suite: str | None) -> tuple[str, tuple[str, ...]]:
    """A condition and its values."""
    return ("1", ()) if suite is None else ("suite = ?", (suite,))


def has_table(db: sqlite3.Connection, table: str) -> bool:
    return db.execute(f"PRAGMA table_info({table})").fetchone() is not None


def _missing_columns(db: sqlite3.Connection) -> list[str]:
    present = {column["name"] for column in db.execute("PRAGMA table_info(results)")}
    return [name for name in _ADDED if name not in present]


def make_table(db: sqlite3.Connection, table: str) -> None:
    if table in _OPTIONAL:
        db.execute(f"CREATE TABLE IF NOT EXISTS {table} ({_OPTIONAL[table]})")


def insert_statement(into: str, names: Sequence[str]) -> str:
    quoted = ", ".join(f'"{name}"' for name in names)
    return f"INSERT {into} ({quoted}) VALUES ({', '.join('?' * len(names))})"


def _insert_result(db: sqlite3.Connection, row: Row) -> None:
    run = {"id": row["run"], **{name: row[name] for name in result_rows.FROM_RUN}}
    _insert(db, "OR IGNORE INTO runs", run)
    _insert(db, "INTO results", {name: row[name] for name in RESULT_COLUMNS if name in row})
    _insert(
        db, "INTO samples", {"result": row["id"], **{key: row[key] for key in result_rows.SAMPLES}}
    )


def _insert(db: sqlite3.Connection, into: str, fields: Row) -> None:
    def stored(name: str, value: object) -> object:
        if name in result_rows.OPTIONAL and not value:
            return None  # most results have none, and NULL needs no parsing
        if name in JSON_COLUMNS:
            return json.dumps(result_rows.without_nan(value))
        # A file name that is not UTF-8 may end up in an error's text, and SQLite would refuse it.
        return value.encode(errors="backslashreplace").decode() if type(value) is str else value

    db.execute(insert_statement(into, list(fields)), [stored(*field) for field in fields.items()])


def _parsed(stored: sqlite3.Row) -> Row:
    row = dict(stored)
    return row | {name: json.loads(row[name]) for name in JSON_COLUMNS if row.get(name) is not None}
