"""`labkit.Store`: recorded runs in one SQLite file. Rows are only ever added."""

import contextlib
import json
import math
import os
import shlex
import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
import platformdirs

from labkit import _sqlite
from labkit._errors import InputError, one_line
from labkit.profiles._profile import Profile
from labkit.profiles._tree import Tree
from labkit.results import _rows
from labkit.results._rows import Row
from labkit.results._verdict import with_speedups

_APPLICATION_ID = int.from_bytes(b"LABK")
_SQLITE_MAGIC = b"SQLite format 3\0"
_FORMAT = 1
_BUSY_TIMEOUT_S = 60

# Ids are random, so that stores from several machines can be merged. Samples have a table of their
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
# Made with the first profile, so a store need not have it.
_PROFILES = """CREATE TABLE IF NOT EXISTS profiles (
    seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, result TEXT NOT NULL REFERENCES results (id),
    profiled_at TEXT, environment TEXT, warnings TEXT, tree TEXT)"""
_PROFILE_COLUMNS = ("suite", "case", "variant", "profile", "profiled_at", "result", "environment")
_SELECT_PROFILES = """
    SELECT profiles.*, suite, "case", variant FROM profiles
    JOIN results ON results.id = result JOIN runs ON runs.id = run"""
_JSON_COLUMNS = (*_rows.NESTED, *_rows.SAMPLES, "environment", "tree")
_SELECT = f"""
    SELECT results.*, {", ".join(_rows.FROM_RUN + _rows.SAMPLES)} FROM results
    JOIN runs ON runs.id = run JOIN samples ON result = results.id"""


class Store:
    """Recorded runs. The file is made when the first result is recorded.

    Without a path: `$LABKIT_STORE`, or else results.sqlite in the user's data folder.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        if path is None:
            default = platformdirs.user_data_path("labkit") / "results.sqlite"
            path = os.environ.get("LABKIT_STORE") or default
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"a store is named by a path, not by {path!r}")
        self.path = Path(path).expanduser().absolute()
        with self._reading():  # a wrong file is refused now, not after a long run
            pass

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    def results(self, suite: str | None = None) -> pd.DataFrame:
        """A row for each variant of each measurement, oldest first, with its raw samples."""
        rows = []
        with self._reading() as db:
            if db is not None:
                where, values = ("", ()) if suite is None else ("WHERE suite = ?", (suite,))
                rows = [
                    _decode(row) for row in db.execute(f"{_SELECT} {where} ORDER BY seq", values)
                ]
        return _rows.with_command(with_speedups(_rows.frame(rows)), self._command(suite))

    def profiles(self, suite: str | None = None) -> pd.DataFrame:
        """A row for each stored `profile`, oldest first. `result` is the `id` of its result."""
        where, values = ("", ()) if suite is None else ("WHERE suite = ?", (suite,))
        rows = self._profiles(f"{where} ORDER BY profiles.seq", values)
        return pd.DataFrame(rows, columns=list(_PROFILE_COLUMNS))

    def _command(self, suite: str | None) -> str:
        """The start of the command that compares these results."""
        path = self.path
        path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        only = "" if suite is None else f" --suite={shlex.quote(suite)}"
        return f"labkit compare {shlex.quote(str(path))}{only}"

    def _last_profiles(self, like: Row) -> list[Row]:
        """Of this variant, case and device: the newest, and the one before."""
        return self._profiles(
            'WHERE (suite, "case", variant, device) = (?, ?, ?, ?) '
            "ORDER BY profiles.seq DESC LIMIT 2",
            [like[name] for name in ("suite", "case", "variant", "device")],
        )

    def _profiles(self, clauses: str, values: Sequence[object]) -> list[Row]:
        with self._reading() as db:
            if db is None or not db.execute("PRAGMA table_info(profiles)").fetchone():
                return []
            stored = db.execute(f"{_SELECT_PROFILES} {clauses}", values).fetchall()
        try:
            return [_decode_profile(row) for row in stored]
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"a profile in {self.path} is damaged: {one_line(error)}") from error

    def _append_profile(self, result: str, profile: Profile, environment: Row) -> None:
        fields = {
            "id": uuid.uuid4().hex,
            "result": result,
            "profiled_at": _rows.now(),
            "environment": environment,
            "warnings": profile.warnings,
            "tree": profile._tree.to_json(),
        }
        with self._connected("rw") as db, db:
            db.execute("BEGIN IMMEDIATE")
            if not self._has_schema(db):
                raise InputError(f"{self.path} no longer holds the result that was profiled")
            db.execute(_PROFILES)
            _insert(db, "INTO profiles", fields)

    def _append(self, rows: Sequence[Row]) -> None:
        """All of one case's rows or none. With no rows, this only proves that it could write."""
        results = _rows.TEXT + _rows.NUMBERS + _rows.COUNTS + _rows.NESTED
        with self._connected("rwc") as db, db:
            db.execute("BEGIN IMMEDIATE")
            if not self._has_schema(db):
                for statement in _SCHEMA:
                    db.execute(statement)
            elif not rows:
                db.execute(_SCHEMA[-1])  # SQLite notices a read-only file only on a write
            for row in rows:
                run = {"id": row["run"], **{name: row[name] for name in _rows.FROM_RUN}}
                _insert(db, "OR IGNORE INTO runs", run)
                _insert(db, "INTO results", {name: row[name] for name in results})
                samples = {name: row[name] for name in _rows.SAMPLES}
                _insert(db, "INTO samples", {"result": row["id"], **samples})

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection | None]:
        """None if nothing has been recorded."""
        if not os.path.exists(self.path):
            yield None
            return
        with self._connected("rw") as db:
            db.execute("BEGIN")
            yield db if self._has_schema(db) else None

    @contextlib.contextmanager
    def _connected(self, mode: str) -> Iterator[sqlite3.Connection]:
        if os.path.isdir(self.path):
            raise InputError(f"cannot use {self.path} as a store: it is a folder")
        try:
            with _sqlite.connected(self.path, mode, _BUSY_TIMEOUT_S) as db:
                db.row_factory = sqlite3.Row
                yield db
        except (sqlite3.DatabaseError, OSError, json.JSONDecodeError) as error:
            raise InputError(f"cannot use {self.path} as a store: {error}") from error

    def _has_schema(self, db: sqlite3.Connection) -> bool:
        version = _sqlite.format_version(db, self.path, _APPLICATION_ID)
        if version is None:
            return False
        if version > _FORMAT:
            raise InputError(
                f"{self.path} has format {version}, newer than {_FORMAT}: upgrade labkit"
            )
        return True


StoreLike = Store | str | os.PathLike[str] | None


def as_store(store: StoreLike) -> Store:
    return store if isinstance(store, Store) else Store(store)


def is_store(path: Path) -> bool:
    """Whether it is a file of SQLite's at all."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC
    return False


def _insert(db: sqlite3.Connection, into: str, fields: Row) -> None:
    values = [
        json.dumps(_rows.without_nan(value)) if name in _JSON_COLUMNS else value
        for name, value in fields.items()
    ]
    names = ", ".join(f'"{name}"' for name in fields)
    db.execute(f"INSERT {into} ({names}) VALUES ({', '.join('?' * len(values))})", values)


def _parsed(stored: sqlite3.Row) -> Row:
    row = dict(stored)
    return row | {name: json.loads(row[name]) for name in _JSON_COLUMNS if name in row}


def _decode(stored: sqlite3.Row) -> Row:
    row = _parsed(stored)
    row.update({name: math.nan for name in _rows.NUMBERS if row[name] is None})
    row["clocks"] = [math.nan if clock is None else clock for clock in row["clocks"]]
    return row


def _decode_profile(stored: sqlite3.Row) -> Row:
    row = _parsed(stored)
    return row | {"profile": Profile(Tree.from_json(row["tree"]), row["variant"], row["warnings"])}
