"""One store into another. Ids are unique everywhere, so a row that both have is the same row."""

import json
import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from labkit.errors import InputError
from labkit.results import result_rows
from labkit.results.store import database
from labkit.results.store.database import StoreFile

_COLUMNS = {
    "runs": ("id", *result_rows.FROM_RUN),
    "results": database.RESULT_COLUMNS,
    "samples": ("result", *result_rows.SAMPLES),
    "profiles": ("id", "result", "profiled_at", "environment", "warnings", "tree"),
    "pins": ("name", "run", "pinned_at"),
}
_MAY_BE_NULL = (*result_rows.OPTIONAL, "ordered_at")
_OBJECTS = ("params", "settings", "ceilings", "best_setting", "environment", "tree")


def merge(store: StoreFile, path: Path) -> int:
    if not os.path.exists(path):
        raise InputError(f"there is no file {path}")
    if store.path.exists() and store.path.samefile(path):
        return 0
    # Read whole before writing: two stores that merge each other at once would deadlock.
    with StoreFile(path)._reading() as source:
        if source is None:
            return 0
        tables = {
            name: _read(source, name) for name in _COLUMNS if database.has_table(source, name)
        }
    added = 0
    with store._writing() as db:
        for name, rows in tables.items():
            database.make_table(db, name)
            if name == "pins":  # a merge must not move this store's own baselines
                own = {row["name"] for row in db.execute("SELECT name FROM pins")}
                rows = [row for row in rows if row["name"] not in own]
            insertion = database.insert_statement(f"OR IGNORE INTO {name}", _COLUMNS[name])
            inserted = db.executemany(insertion, rows).rowcount
            if name == "results":
                added += inserted
    return added


def _read(source: sqlite3.Connection, table: str) -> Sequence[sqlite3.Row]:
    """A damaged row is refused here, or it would make the other store unreadable too."""
    columns = _COLUMNS[table]
    sound = " AND ".join(
        f"({_soundness(table, name)} OR {name} IS NULL)"
        if name in _MAY_BE_NULL
        else f"({_soundness(table, name)})"
        for name in columns
    )
    if source.execute(f"SELECT 1 FROM {table} WHERE NOT ({sound})").fetchone():
        raise sqlite3.DatabaseError(f"a row in its table {json.dumps(table)} is damaged")
    names = ", ".join(f'{table}."{name}"' for name in columns)
    order = "seq" if table == "results" else "rowid"
    return source.execute(f"SELECT {names} FROM {table} ORDER BY {order}").fetchall()


def _soundness(table: str, name: str) -> str:
    column = f'{table}."{name}"'
    if name in database.JSON_COLUMNS:
        kind = "object" if name in _OBJECTS else "array"
        return f"(CASE WHEN json_valid({column}) THEN json_type({column}) END) IS '{kind}'"
    if name in result_rows.NUMBERS + result_rows.COUNTS:
        return f"typeof({column}) IN ('real', 'integer', 'null')"
    return f"typeof({column}) = 'text'"
