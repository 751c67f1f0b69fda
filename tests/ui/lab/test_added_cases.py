"""Shapes that a user adds: refused with a reason, or kept until they are removed."""

import shutil
import sqlite3
import threading

import pytest
import torch
from helpers import ROOT, result, small_suite
from widgets import add_shape, buttons, click, finish, text, words

import labkit
from labkit import package_data
from labkit.bench.runner import table
from labkit.ui import worker
from labkit.ui.lab.live import LiveBrowser


@pytest.fixture(autouse=True)
def _no_browser(monkeypatch):
    monkeypatch.setattr(worker, "_BROWSER_S", 0)


def opened(suite, **options):
    return LiveBrowser(labkit.Lab(suite, headless=False, **options)._board, suite)


def decode():
    return labkit.suites.decode(checkpoint=package_data.DEMO_VAE, device="cpu", quick=True)


def even_only():
    def inputs(n):
        if n % 2:
            raise ValueError("<n> is odd")
        return torch.randn(n)

    return small_suite(inputs=inputs)


@pytest.mark.parametrize(
    ("suite", "typed", "reason"),
    [
        (decode, "30x30", "must be multiples of"),
        (decode, "batch=0", "batch must be a whole number from 1 up"),
        (even_only, "7", "Cannot add n=7: ValueError: <n> is odd"),
        (even_only, "n=2.5", "n must be a whole number"),
        (even_only, "n=4 m=4", "a case has no 'm'; it has n"),
        (lambda: labkit.suites.conv(quick=True), "8x8x4x4 groups=3", "3 groups do not divide"),
    ],
)
def test_a_bad_shape_gives_a_reason_and_no_row(suite, typed, reason):
    live = opened(suite := suite())
    add_shape(live, typed)
    assert reason in words(live._field_problem.value) and live._field.box.value == typed
    assert len(live._table.children) == len(opened(suite)._table.children) == len(suite.cases)
    assert labkit.Store().results().empty


def test_a_shape_is_kept_if_any_variant_runs_and_zero_is_fair_where_it_is_no_size():
    variants = {"base": lambda x: x + x, "picky": lambda x: x.view(8) * 2}
    suite = small_suite(variants, [{"n": 8, "dim": 1}], inputs=lambda n, dim: torch.randn(n))
    add_shape(live := opened(suite), "n=4 dim=0")
    assert list(labkit.Store().results()["status"]) == ["ok", "error"]
    assert len(live._table.children) == 2 and not live._field.box.value


def test_removing_keeps_the_results_and_adding_again_finds_them():
    live = opened(small_suite())
    for typed in ("32", "64", "8"):
        add_shape(live, typed)
    assert [button.description for button in buttons(live)].count("Remove") == 2
    assert list(opened(small_suite())._board.entries) == ["n=8", "n=16", "n=32", "n=64"]
    click(live, "Remove added")
    finish(live)
    assert (
        list(live._board.entries) == list(opened(small_suite())._board.entries) == ["n=8", "n=16"]
    )
    assert len(labkit.Store().results()) == 6
    add_shape(live, "64")
    assert "earlier" in live._rows["n=64"][1].value


def test_added_cases_stay_out_of_reports_and_of_suites_that_cannot_take_them():
    add_shape(opened(small_suite()), "32")
    renamed = small_suite(cases=[{"size": 8}], inputs=lambda size: torch.randn(size))
    assert len(labkit.Lab(small_suite(), headless=True, profile=False)._board.entries) == 2
    assert len(opened(renamed)._board.entries) == 1
    assert len(opened(small_suite(name="other"))._board.entries) == 2


def test_a_row_that_is_removed_during_a_run_is_not_measured():
    entered, release = threading.Event(), threading.Event()
    release.set()
    live = opened(small_suite({"v": lambda x: entered.set() or release.wait(60)}, [{"n": 8}]))
    add_shape(live, "32")
    entered.clear(), release.clear()
    click(live, "Run all")
    assert entered.wait(60)
    click(live, "Remove")
    release.set()
    finish(live)
    assert list(labkit.Store().results()["case"]) == ["n=32", "n=8"]
    assert list(live._board.entries) == ["n=8"] and "Finished 1 of 1" in text(live)


def test_an_old_store_takes_added_cases_and_keeps_its_format(tmp_path):
    path = shutil.copy(ROOT / "tests/results/store/format-1.sqlite", tmp_path)
    before = list(labkit.Store(path).results()["id"])
    add_shape(opened(small_suite(name="new"), store=path), "32")
    assert "n=32" in opened(small_suite(name="new"), store=path)._board.entries
    assert list(labkit.Store(path).results()["id"][:-2]) == before
    assert sqlite3.connect(path).execute("PRAGMA user_version").fetchone() == (1,)


def test_the_button_that_fills_a_range_names_the_size_and_its_likely_time():
    suite = labkit.suites.decode(sizes="128x128", dtype="fp32", device="cpu")
    lab = labkit.Lab(suite, headless=False)
    rows = [
        result(0.5, case=suite.cases[0], variant=name, baseline=suite.baseline)
        for name in suite.variants
    ]
    lab._board.add_results(table(rows))
    offer = LiveBrowser(lab._board, suite)._panel._fill.children[-1]
    # 612 times the pixels, and about 1,100 times the work, since attention is quadratic.
    assert offer.description == "Add 3168×3168 · fp32 (over 5M, about 3 h)"


def test_a_models_op_is_offered_no_scaled_shapes():
    bias, x = torch.randn(8), torch.randn(8, 8)
    suite = labkit.profile(lambda: torch.addmm(bias, x, x)).suite("addmm", {"mine": torch.addmm})
    lab = labkit.Lab(suite, headless=False)
    rows = [
        result(0.5, case=suite.cases[0], variant=name, baseline=suite.baseline)
        for name in suite.variants
    ]
    lab._board.add_results(table(rows))
    panel = LiveBrowser(lab._board, suite)._panel
    assert "all cases" in panel._figures.value and not panel._fill.children
