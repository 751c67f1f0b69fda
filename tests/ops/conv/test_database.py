import concurrent.futures
import contextlib
import os
import sqlite3

import pytest
import torch
from helpers import small_problem

import labkit
from labkit.ops.conv import database
from labkit.ops.conv.database import Database

pytestmark = pytest.mark.filterwarnings("error:labkit")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a folder?" / "solvers#.sqlite"
    Database(path).record(small_problem(), "im2col", 1e-3)
    return path


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def test_a_winner_is_kept_by_problem_device_and_library(path, monkeypatch):
    assert Database(path).winner(small_problem()) == "im2col"
    assert Database(path).winner(small_problem(dtype=torch.float16)) is None
    device, libraries = database._setting(torch.device("cpu"))
    assert torch.__version__ in libraries
    for setting in [(device, "torch 9"), ("another CPU", libraries)]:
        with monkeypatch.context() as patch:
            patch.setattr(database, "_setting", lambda device, setting=setting: setting)
            assert Database(path).winner(small_problem()) is None
            Database(path).record(small_problem(), "vendor", 1e-3)
    assert Database(path).winner(small_problem()) == "im2col"
    Database(path).record(small_problem(), "winograd", 1e-3)
    assert Database(path).winner(small_problem()) == "winograd"


def test_the_key_never_changes(path):
    key = (
        '{"dtype":"torch.float32","batch":1,"height":6,"width":5,"inputs":8,"outputs":4,'
        '"filter":[3,3],"padding":[1,1],"stride":[1,1],"dilation":[1,1],"groups":1,'
        '"upsample":false,"channels_first":false,"into":false,"epilogue":"none",'
        '"conv_rounds":false,"matmul_rounds":false}'
    )
    assert sql(path, "SELECT problem, solver, time_s FROM winners") == [(key, "im2col", 1e-3)]


def test_a_lookup_makes_no_file(tmp_path):
    assert Database(tmp_path / "new" / "s.sqlite").winner(small_problem()) is None
    assert not (tmp_path / "new").exists()


def a_store(path):
    path.unlink()
    labkit.Store(path)._append([])


DAMAGE = {
    "text": lambda path: path.write_text("not a database " * 100),
    "one byte": lambda path: path.write_text("x"),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "overwritten": lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 8192),
    "no table": lambda path: sql(path, "DROP TABLE winners"),
    "newer": lambda path: sql(path, "PRAGMA user_version = 2"),
    "a store": a_store,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_warning_and_is_left_alone(path, damage):
    DAMAGE[damage](path)
    before, opened = path.read_bytes(), Database(path)
    with pytest.warns(UserWarning, match="cannot read its solver database"):
        assert opened.winner(small_problem()) is None
    with pytest.warns(UserWarning, match="cannot write") as caught:
        for name in ("vendor", "winograd"):
            opened.record(small_problem(), name, 1e-3)
    assert len(caught) == 1 and opened.winner(small_problem()) == "winograd"
    assert path.read_bytes() == before


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_a_path_that_is_no_file(tmp_path, make):
    make(tmp_path / "s")
    with pytest.warns(UserWarning, match="not a regular file"):
        Database(tmp_path / "s").record(small_problem(), "vendor", 1e-3)


def test_a_read_only_file_is_still_read(path):
    # Permissions do not bind root. A header that asks for a newer writer binds everyone.
    content = bytearray(path.read_bytes())
    content[18] = 3
    path.write_bytes(content)
    path.chmod(0o444)
    opened = Database(path)
    assert opened.winner(small_problem()) == "im2col"
    with pytest.warns(UserWarning, match="readonly"):
        opened.record(small_problem(), "vendor", 1e-3)
    assert opened.winner(small_problem()) == "vendor"


def test_many_writers_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_TIMEOUT_S", 60)
    path, problems = tmp_path / "s.sqlite", [small_problem(width=n) for n in range(1, 17)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda problem: Database(path).record(problem, "vendor", 1.0), problems))
    assert {Database(path).winner(problem) for problem in problems} == {"vendor"}
