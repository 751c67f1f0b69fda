"""The solver that Find chose for each problem, by device and library versions, in an SQLite file.

It only saves time, so whatever is wrong with the file is a warning, and the file is left as it is.
"""

import contextlib
import importlib
import os
import sqlite3
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import platformdirs
import torch

from labkit import devices, sqlite_file
from labkit.notices import LabkitWarning

_APPLICATION_ID = int.from_bytes(b"LABS")
_FORMAT = 1
_BUSY_TIMEOUT_S = 1.0  # a write takes milliseconds, and a decode may be waiting
_SCHEMA = (
    """CREATE TABLE winners (
        device TEXT, libraries TEXT, problem TEXT, solver TEXT, time_s REAL,
        PRIMARY KEY (device, libraries, problem))""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_FORMAT}",
)


class Subject(Protocol):
    """A convolution, whose winner is a solver; or a decode, whose winner is a tile or a batch."""

    @property
    def device(self) -> torch.device: ...
    @property
    def key(self) -> str: ...


def default_path() -> Path:
    path = (
        os.environ.get("LABKIT_SOLVERS")
        or platformdirs.user_cache_path("labkit") / "solvers.sqlite"
    )
    return Path(os.path.abspath(os.path.expanduser(path)))


class Database:
    """Read once for each device, so that a lookup never touches the disk. No path, no file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._winners: dict[tuple[torch.device, str], dict[str, str]] = {}
        self._warned: set[str] = set()

    def winner(self, problem: Subject) -> str | None:
        return self._of(problem.device).get(problem.key)

    def record(self, problem: Subject, solver: str, time_s: float) -> None:
        self._of(problem.device)[problem.key] = solver
        if self._path is None:
            return
        with (
            self._warning("write to", "What was tuned lasts only as long as this decoder."),
            sqlite_file.connected(self._path, "rwc", _BUSY_TIMEOUT_S) as db,
            db,
        ):
            db.execute("BEGIN IMMEDIATE")
            for statement in () if _has_schema(db, self._path) else _SCHEMA:
                db.execute(statement)
            row = *_setting(problem.device), problem.key, solver, time_s
            db.execute("INSERT OR REPLACE INTO winners VALUES (?, ?, ?, ?, ?)", row)

    def _of(self, device: torch.device) -> dict[str, str]:
        if (key := (device, devices.allowed_kernels())) not in self._winners:
            self._winners[key] = self._read(device)
        return self._winners[key]

    def _read(self, device: torch.device) -> dict[str, str]:
        if self._path is not None and os.path.exists(self._path):
            with (
                self._warning("read", "Solvers are chosen by rule instead."),
                sqlite_file.connected(self._path, "rw", _BUSY_TIMEOUT_S) as db,
            ):
                query = "SELECT problem, solver FROM winners WHERE (device, libraries) = (?, ?)"
                if _has_schema(db, self._path):
                    return dict(db.execute(query, _setting(device)))
        return {}

    @contextlib.contextmanager
    def _warning(self, verb: str, consequence: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError) as error:
            if verb not in self._warned:
                self._warned.add(verb)
                warnings.warn(
                    f"labkit cannot {verb} its solver database {self._path}: "
                    f"{getattr(error, 'strerror', None) or error}. {consequence} "
                    "If it is damaged, delete it; or name another file in LABKIT_SOLVERS.",
                    LabkitWarning,
                    stacklevel=1,
                )


def _has_schema(db: sqlite3.Connection, path: Path) -> bool:
    version = sqlite_file.format_version(db, path, _APPLICATION_ID)
    if version is not None and version > _FORMAT:
        raise sqlite3.DatabaseError(f"a newer labkit wrote it, in format {version}")
    return version is not None


def _setting(device: torch.device) -> tuple[str, str]:
    """The device, and the libraries whose kernels were timed. oneDNN and MKL come with torch."""
    libraries = [f"torch {torch.__version__}"]
    if device.type == "cpu":  # virtual machines give many generations one name
        return f"{devices.name(device)}, {torch.backends.cpu.get_cpu_capability()}", libraries[0]
    libraries.append(
        f"{'MIOpen' if devices.is_rocm() else 'cuDNN'} {torch.backends.cudnn.version()}"
    )
    if (allowed := devices.allowed_kernels()) != "torch" and devices.has_triton(device):
        libraries.append(f"Triton {importlib.import_module('triton').__version__}")
        if allowed == "portable":  # its winners had fewer rivals
            libraries.append("portable kernels")
    return devices.name(device), ", ".join(libraries)
