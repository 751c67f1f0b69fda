"""The widget's behaviour, through its real buttons and its real worker thread."""

import html
import json
import os
import re
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from helpers import small_suite
from widgets import add_shape, buttons, click, finish, parts, text

import labkit
from labkit import package_data
from labkit.ui import worker
from labkit.ui.lab.browser import Browser
from labkit.ui.lab.live import LiveBrowser


@pytest.fixture(autouse=True)
def _no_browser(monkeypatch):
    monkeypatch.setattr(worker, "_BROWSER_S", 0)


def opened(suite):
    lab = labkit.Lab(suite, headless=False)
    return LiveBrowser(lab._board, suite)


def gated_suite():
    """Its second case waits to be released."""
    entered, release = threading.Event(), threading.Event()

    def variant(x):
        if len(x) == 2:
            entered.set()
            assert release.wait(60)

    return small_suite({"v": variant}, [{"n": n} for n in (1, 2, 3)]), entered, release


def test_stop_keeps_what_had_finished_and_run_all_works_again():
    suite, entered, release = gated_suite()
    live = opened(suite)
    click(live, "Run all")
    assert entered.wait(60) and "(2 of 3)" in text(live)
    click(live, "Stop")
    release.set()
    finish(live)
    assert list(labkit.Store().results()["case"]) == ["n=1"] and "Stopped after 1" in text(live)
    click(live, "Run all")
    finish(live)
    assert len(labkit.Store().results()) == 4 and "Finished 3 of 3" in text(live)


def test_a_shape_that_is_added_during_a_run_is_measured_next():
    suite, entered, release = gated_suite()
    live = opened(suite)
    click(live, "Run all")
    assert entered.wait(60)
    live._field.box.value = "9"
    click(live, "Add shape")
    release.set()
    finish(live)
    assert list(labkit.Store().results()["case"]) == ["n=1", "n=2", "n=9", "n=3"]


def test_nothing_draws_while_a_case_is_timed():
    suite, entered, release = gated_suite()
    live, changes = opened(suite), []
    click(live, "Run all")
    assert entered.wait(60)
    for part in parts(live.widget):
        part.observe(changes.append)
    click(live, "n=1")
    click(live, "Rerun")
    assert not release.wait(0.3) and not changes
    release.set()
    finish(live)
    assert changes and list(labkit.Store().results()["case"]) == ["n=1", "n=2", "n=3", "n=1"]


def tabs(live):
    data = re.search(r'id="data">(.*?)</script>', html.unescape(live._flames.value))
    return data and [" → ".join(view["sides"]) for view in json.loads(data[1])]


def test_profile_stores_with_the_result_and_compares_variants_and_runs():
    live, store = opened(small_suite()), labkit.Store()
    click(live, "Profile")  # there is no result yet, so it measures first
    finish(live)
    assert list(store.profiles()["result"]) == list(store.results()["id"])
    assert tabs(live) == tabs(opened(small_suite())) == ["add", "mul", "add → mul"]
    click(live, "Rerun")
    finish(live)
    assert tabs(live) is None  # those profiles belong to the earlier result
    click(live, "Profile")
    finish(live)
    assert len(store.results()) == 4 and tabs(live)[3:] == [
        "earlier add → add",
        "earlier mul → mul",
    ]


def test_a_profile_that_fails_is_shown_in_the_row():
    def shy(x):
        assert sys.getprofile() is None, "not while watched"
        return x

    live = opened(small_suite({"fine": lambda x: x, "shy": shy}))
    click(live, "Profile")
    finish(live)
    assert "Could not profile shy: AssertionError: not while" in text(live) and tabs(live) == [
        "fine"
    ]


def test_a_store_that_breaks_is_shown_in_the_row():
    live = opened(small_suite())
    labkit.Store().path.mkdir()
    click(live, "Rerun")
    finish(live)
    assert "as a store" in text(live)


def test_stored_results_of_other_code_are_marked_until_rerun():
    small_suite({"v": lambda x: x + 1}, [{"n": 8}]).run()
    assert "has changed" not in text(opened(small_suite({"v": lambda x: x + 1})))
    live = opened(small_suite({"v": lambda x: x + 2}))
    assert "The code has changed" in text(live)
    click(live, "Rerun")
    finish(live)
    assert "has changed" not in text(live) and "code changed" in text(live)


def test_names_and_errors_stay_text():
    hostile = "<img src=x onerror=alert(1)>"

    def fails(x):
        raise ValueError(hostile)

    variants = {hostile: lambda x: x, "fails": fails}
    suite = small_suite(variants, [{"n": hostile}], inputs=lambda n: 1, note=hostile)
    suite.run()
    live = opened(suite)
    assert "<img" not in text(live) + str(live._plot.outputs)
    assert text(live).count("&lt;img") >= 5 and "&lt;img" in str(live._plot.outputs)


def test_a_button_measures_under_the_notebooks_torch_settings():
    seen, threads = set(), torch.get_num_threads()
    suite = small_suite(
        {"v": lambda x: seen.add((torch.get_num_threads(), torch.is_grad_enabled()))}
    )
    live = opened(suite)
    try:
        for count, grad in [(3, False), (1, True)]:
            torch.set_num_threads(count)
            with torch.set_grad_enabled(grad):
                click(live, "Rerun")
            finish(live)
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    assert seen == {(3, False), (1, True)}


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")
def test_the_notebooks_openmp_workers_end_before_a_button_measures():
    if "/libomp" in Path("/proc/self/maps").read_text():
        pytest.skip("LLVM's OpenMP, which conda-forge's torch uses, only puts them to sleep")
    finish(live := opened(small_suite()))
    torch.ones(10**7).add_(1)
    before = set(os.listdir("/proc/self/task"))
    finish(live)
    time.sleep(0.1)  # the kernel lists a thread for a moment after it ends
    assert len(before - set(os.listdir("/proc/self/task"))) >= torch.get_num_threads() - 1


def test_a_recorded_run_is_labelled_and_cannot_be_rerun(tmp_path, monkeypatch):
    monkeypatch.setattr(package_data, "RECORDED", tmp_path)
    small_suite().run(store=tmp_path / "gpu.sqlite")
    browser = Browser(labkit.Lab.recorded("small")._board)
    names = [button.description.partition(" ")[0] for button in buttons(browser)]
    assert names == ["n=8", "n=16", "Summary", "Markdown"] and "Recorded 20" in text(browser)
    with pytest.raises(ValueError, match="no run of 'other' comes with labkit"):
        labkit.Lab.recorded("other")


def test_the_summary_splits_exports_and_fills_an_empty_size_range():
    cases = [{"n": 8}, {"n": 200_000}]
    live = opened(small_suite({"old": abs, "<i>new": abs}, cases))
    assert "geometric mean" not in text(live)
    click(live, "Run all")
    finish(live)
    (offer,) = live._panel._fill.children
    assert offer.description.startswith("Add n=10000000 (over 5M, about") and "<i>" not in text(
        live
    )
    offer.click()
    finish(live)
    assert labkit.Store().results()["params"].iloc[-1] == {"n": 10_000_000}
    assert "size range" not in text(live) and not live._panel._fill.children
    live._panel._by.value = "n"
    finish(live)
    assert "| n: 200000 | 1 |" in text(live) and "--by=n --markdown" in text(live)


def test_a_long_table_has_pages_and_run_all_heeds_its_filter():
    live = opened(small_suite({"old": abs, "new": abs}, [{"n": n} for n in range(1, 101)]))
    click(live, "Next")
    finish(live)
    assert len(live._table.children) == 8 and "9–16 of 100" in text(live)
    for typed in ("nothing", "N=7"):
        live._pager._filter.value = typed
        click(live, "Run all")
        finish(live)
    assert set(labkit.Store().results()["case"]) == {"n=7"}
    assert "Left out 99 of 100 cases" in text(live)
    add_shape(live, "500")
    assert "97–101 of 101" in text(live)


def test_a_solver_table_of_79_rows_has_pages():
    lines = [f"conv -n 1 -c 4 -H 8 -W {width} -k 4" for width in range(3, 82)]
    live = opened(labkit.suites.conv(commands=lines, device="cpu"))
    click(live, "Next")
    finish(live)
    assert len(live._table.children) == 16 and "17–32 of 79" in text(live)


def test_the_filter_finds_a_size_by_its_round_count():
    live = opened(labkit.suites.interpolate(device="cpu"))
    for typed, shown in [("50M", "of 360"), ("30k bicubic", "of 36"), ("7M", "No case matches")]:
        live._pager._filter.value = typed
        finish(live)
        assert shown in text(live)


def test_a_heat_map_follows_the_measurements(monkeypatch):
    shown = []
    monkeypatch.setattr("labkit.ui.lab.overviews.display", shown.append)
    cases = [{"op": op, "n": 8} for op in ("<b>", "fails")]
    variants = {"old": lambda op: 1, "new": lambda op: {"<b>": 1}[op]}
    suite = labkit.Suite("s", cases, lambda op, n: op, variants, device="cpu", max_time_s=0.01)
    lab = labkit.Lab(suite, headless=False)
    lab.heat_map()
    assert "No case has a speed-up" in shown[0].outputs[0]["data"]["text/html"]
    live = LiveBrowser(lab._board, suite)
    click(live, "Run all")
    finish(live)
    page = shown[0].outputs[0]["data"]["text/html"]
    assert page.count("<td") == 2 and "✕</td>" in page and "<b>" not in page
    with pytest.raises(ValueError, match="candidate"):
        lab.speedup_against_size("old")
