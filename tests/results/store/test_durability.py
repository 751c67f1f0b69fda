"""Real processes, real signals and a real full disk."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys

import pandas as pd
import pytest
from helpers import ROOT, result, small_suite

import labkit

# It says which cases it has recorded. Large ones, so that a kill falls inside a transaction.
WRITER = """
import json, sys, labkit
path, writer, count, row = sys.argv[1:]
store, row = labkit.Store(path), json.loads(row) | {"wall_samples_s": [1 / 3] * 2000}
print("ready", flush=True)
sys.stdin.readline()
for number in range(int(count)):
    case = f"{writer}.{number}"
    store._record([row | {"id": case + name, "case": case, "variant": name} for name in "vw"])
    print(case, flush=True)
"""


def writers(path, count, cases):
    row = json.dumps(result(1.0))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen([sys.executable, "-c", WRITER, path, str(name), str(cases), row], **pipes)
        for name in range(count)
    ]
    assert all(each.stdout.readline() == "ready\n" for each in started)
    for each in started:
        each.stdin.close()
    return started


def whole_cases(path):
    counts = labkit.Store(path).results()["case"].value_counts()
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    assert set(counts) == {2}
    return set(counts.index)


def test_four_writers_at_once(tmp_path):
    started = writers(path := tmp_path / "new.sqlite", 4, 25)
    while any(each.poll() is None for each in started):
        labkit.Store(path).steps()
    assert [each.returncode for each in started] == [0] * 4 and len(whole_cases(path)) == 100


def test_a_kill_in_the_middle_of_a_transaction(tmp_path):
    (writer,) = writers(path := tmp_path / "s.sqlite", 1, 10**6)
    finished = {writer.stdout.readline().strip() for _ in range(3)}
    while True:
        writer.send_signal(signal.SIGSTOP)
        os.waitpid(writer.pid, os.WUNTRACED)
        if (tmp_path / "s.sqlite-journal").exists():
            break
        writer.send_signal(signal.SIGCONT)
        finished.add(writer.stdout.readline().strip())
        while not (tmp_path / "s.sqlite-journal").exists():
            pass
    writer.kill()
    assert whole_cases(path) == finished | set(writer.stdout.read().split())
    writer.wait()


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=128k", "small", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_loses_no_finished_case(small_disk, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "labkit").mkdir()
    begun, path = set(), small_disk / "s.sqlite"
    suite = small_suite(cases=[{"n": n} for n in range(1, 500)], inputs=lambda n: begun.add(n) or n)
    with pytest.raises(ValueError, match="disk is full") as refusal:
        suite.run(store=path)
    assert len(whole_cases(path)) == len(begun) - 1 > 0
    assert labkit.Store(path).steps().empty and len(labkit.Store(path).runs()) == 1

    spare = shlex.split(re.search("labkit history merge (.*)", str(refusal.value))[1])[0]
    subprocess.run(["mount", "-o", "remount,size=1m", small_disk], check=True)
    assert labkit.Store(path).merge(spare) == 2 and len(whole_cases(path)) == len(begun)


def test_merging_adds_each_row_once(tmp_path):
    ours, theirs = (
        labkit.Store(),
        labkit.Store(shutil.copy(ROOT / "tests/results/store/format-1.sqlite", tmp_path)),
    )
    small_suite().run(store=theirs, profile=True)
    small_suite().run(store=ours)
    pinned = ours.pin("main"), theirs.pin("main"), theirs.pin("theirs")
    both, before = (
        pd.concat([theirs.results(), ours.results()], ignore_index=True),
        theirs.path.read_bytes(),
    )
    assert [ours.merge(theirs), ours.merge(theirs.path), ours.merge(ours)] == [7, 0, 0]
    pd.testing.assert_frame_equal(ours.results(), both)
    assert list(ours.profiles()["result"]) == list(theirs.profiles()["result"])
    pins = dict(ours.runs()[["run", "pins"]].to_numpy())
    assert [pins[run] for run in pinned[:2]] == [["main"], ["theirs"]]
    assert theirs.path.read_bytes() == before and theirs.merge(ours) == 4


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("PRAGMA user_version = 2", "format 2, newer than 1"),
        ("UPDATE results SET params = '{' WHERE seq = 2", "damaged"),
        ("UPDATE runs SET environment = NULL", "damaged"),
        ("UPDATE results SET median_s = 'fast'", "damaged"),
    ],
)
def test_a_store_that_cannot_be_merged_changes_neither(tmp_path, damage, cause):
    ours, path = (
        labkit.Store(),
        shutil.copy(ROOT / "tests/results/store/format-1.sqlite", tmp_path / "theirs"),
    )
    ours._append([result(1.0)])
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute(damage)
    before = ours.path.read_bytes(), path.read_bytes()
    with pytest.raises(ValueError, match=f"theirs.*{cause}"):
        ours.merge(path)
    assert (ours.path.read_bytes(), path.read_bytes()) == before


def test_every_command_leaves_a_newer_store_untouched(command):
    (store := labkit.Store())._append([result(1.0)])
    with contextlib.closing(sqlite3.connect(store.path)) as db:
        db.execute("PRAGMA user_version = 2")
    before, older = store.path.read_bytes(), ROOT / "tests/results/store/format-1.sqlite"
    for line in ("history", "history runs", "history pin", f"history merge {older}", "run matmul"):
        status, _, err = command(line)
        assert status == 2 and "upgrade labkit" in err
    assert store.path.read_bytes() == before
