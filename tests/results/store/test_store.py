import contextlib
import shutil
import sqlite3
import statistics
import sys

import pandas as pd
import pytest
from helpers import ROOT, result, small_suite

import labkit
from labkit.profiles.formats.folded import folded
from labkit.profiles.tree import Tree
from labkit.results.store import run_index


def test_what_a_run_returns_is_what_the_store_gives_back(tmp_path):
    name = "x'); DROP TABLE results; --"
    suite = small_suite({name: lambda x: x, "fails": lambda x: 1 / 0}, name=name)
    path = tmp_path / "new folder" / "a?b#c%20.sqlite"
    table = suite.run(store=path)
    pd.testing.assert_frame_equal(labkit.Store(path).results(name), table)
    assert labkit.Store(path).results("other").empty and path.exists()


def test_a_rerun_adds_rows_and_overwrites_nothing():
    suite = small_suite()
    both = pd.concat([suite.run(), suite.run()], ignore_index=True)
    pd.testing.assert_frame_equal(labkit.Store().results(), both)
    assert both["run"].nunique() == 2 and both["measurement"].nunique() == 4


def test_a_store_of_format_1_opens_whole_and_takes_more(tmp_path):
    path = shutil.copy(ROOT / "tests/results/store/format-1.sqlite", tmp_path)
    table = labkit.Store(path).results()
    assert list(table["status"]) == ["ok", "ok", "wrong"] and table["params"][0] == {"n": 8}
    for _, row in table[:2].iterrows():
        assert row["median_s"] == statistics.median(row["samples_s"])
        assert row["n"] == len(row["clocks"]) == len(row["flags"]) == len(row["rounds"]) > 0
    assert table["environment"][0]["versions"]["labkit"] == "0.1.0"
    small_suite().run(store=path)
    pd.testing.assert_frame_equal(labkit.Store(path).results()[:3], table)


def test_pins_and_sweeps_of_format_1(tmp_path):
    store = labkit.Store(shutil.copy(ROOT / "tests/results/store/format-1-pins.sqlite", tmp_path))
    (run,) = store.runs().to_dict("records")
    assert (run["pins"], run["devices"]) == (["main"], ["A", "B"])
    assert sorted(row["median_s"] for row in run_index.baseline(store, "main", "s")) == [1, 2]
    assert run_index.interrupted(store, "fingerprint", 2)[0] == run["run"]


def test_one_pin_serves_each_suite_and_device():
    store = labkit.Store()
    for day, (suite, device) in enumerate([("s", "A"), ("s", "B"), ("t", "A"), ("s", "A")]):
        store._append([result(1.0 + day, day, suite=suite, device=device)])
        store.pin("main")
    assert list(store.runs()["pins"]) == [[], ["main"], ["main"], ["main"]]
    assert sorted(row["median_s"] for row in run_index.baseline(store, "main", "s")) == [2, 4]


def test_reading_creates_nothing(tmp_path):
    assert "median_s" in labkit.Store(tmp_path / "absent.sqlite").results()
    assert not any(tmp_path.iterdir())


def test_a_case_is_recorded_whole_or_not_at_all():
    rows, store = small_suite().run().to_dict("records"), labkit.Store()
    with pytest.raises(ValueError, match="UNIQUE"):
        store._append([{**rows[0], "id": "new"}, rows[1]])
    assert len(store.results()) == len(rows)


def execute(path, statement):
    with sqlite3.connect(path) as db:
        db.execute(statement)
    db.close()


def newer(path):
    small_suite().run(store=path)
    execute(path, "PRAGMA user_version = 2")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_text("case,time\n" * 50), "not a database"),
        (lambda path: path.write_text("x"), "another program's"),
        (lambda path: execute(path, "CREATE TABLE photos (name)"), "another program's"),
        (newer, "format 2, newer than 1"),
    ],
)
def test_other_files_are_refused_untouched(tmp_path, make, cause):
    path = tmp_path / "file"
    make(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=cause):
        small_suite().run(store=path)
    assert path.read_bytes() == before


def test_an_unwritable_store_is_refused_before_measuring(tmp_path):
    (tmp_path / "file").touch()
    calls = []
    for path in (tmp_path, tmp_path / "file" / "store"):
        with pytest.raises(ValueError, match="as a store"):
            small_suite({"x": calls.append}).run(store=path)
    assert not calls


def test_profiles_come_back_whole_and_only_after_all_timing(tmp_path):
    store, seen = labkit.Store(tmp_path / "s.sqlite"), []

    def twice(x):
        seen.append((len(x), sys.getprofile() is not None))
        return x + x

    assert store.profiles().empty
    table = small_suite({"twice": twice, "wrong": lambda x: x}).run(store=store, profile=True)
    assert seen[-6:] == [(n, last) for n in (8, 16) for last in (False, False, True)]
    assert not any(profiled for _, profiled in seen[:-6])
    stored = store.profiles("small")
    assert list(stored["result"]) == list(table["id"][table["status"] == "ok"])
    assert [profile.by("bytes").total for profile in stored["profile"]] == [32, 64]
    assert "aten::add" in set(stored["profile"][0].frames["name"]) and store.profiles("other").empty

    with contextlib.closing(sqlite3.connect(store.path)) as db, db:
        db.execute("UPDATE profiles SET tree = '{}'")
    with pytest.raises(ValueError, match=r"a profile in .* is damaged"):
        store.profiles()
    assert len(store.results()) == 4


def test_a_stored_tree_keeps_its_meaning():
    stored = {"names": ["", "f"], "frames": [0, 1, 1], "parents": [0, 0, 1]}
    stored["self"] = {"host": [0, 1.5, 2], "bytes": [0, 0, 8]}
    tree = Tree.from_json(stored)
    assert list(folded(tree, "host")) == ["f 1.5\n", "f;f 2\n"] and tree.to_json() == stored
