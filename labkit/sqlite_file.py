"""Open one of labkit's SQLite files, and tell it from a file that is not labkit's to write."""

import contextlib
import sqlite3
from pathlib import Path


def connected(path: Path, mode: str, timeout_s: float) -> contextlib.closing[sqlite3.Connection]:
    """`mode` is "rwc" to create the file, or else "rw".

    "rw" still opens a read-only file, and lets SQLite roll back what a killed writer left.
    """
    if path.exists() and not path.is_file():  # a pipe would block for ever
        raise OSError("it is not a regular file")
    if mode == "rwc":
        path.parent.mkdir(parents=True, exist_ok=True)
    address = f"{path.as_uri()}?mode={mode}"
    return contextlib.closing(
        sqlite3.connect(address, timeout=timeout_s, isolation_level=None, uri=True)
    )


def format_version(db: sqlite3.Connection, path: Path, application_id: int) -> int | None:
    """None while the file is empty."""
    # One statement, since another process may be creating it just now.
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application == application_id:
        return version
    # SQLite takes a file of a single byte for an empty database.
    if application or tables or path.stat().st_size == 1:
        raise sqlite3.DatabaseError("it is another program's file")
    return None
