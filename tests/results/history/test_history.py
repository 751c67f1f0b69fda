import csv
import json

import numpy as np
import pandas as pd
import pytest
from helpers import AWKWARD, result
from repositories import Repo

import labkit
from labkit.results.history.change_points import levels


def steps_in(times_s):
    """Of each row."""
    count, runs = times_s.shape
    starts = levels(times_s.ravel(), np.arange(count) * runs).starts
    return [list(starts[starts // runs == row][1:] % runs) for row in range(count)]


@pytest.mark.parametrize("runs", [30, 60, 200])
@pytest.mark.parametrize("blips", [0, 0.02])
def test_steps_are_found_in_simulated_histories(runs, blips):
    generator = np.random.default_rng(runs)
    shape = 500, runs
    flat = generator.normal(1, 0.02, shape) * np.where(generator.random(shape) < blips, 1.5, 1)
    places = generator.integers(runs // 4, runs - runs // 4 + 1, len(flat))
    found = steps_in(flat * np.where(np.arange(runs) >= places[:, None], 1.05, 1))
    placed = [
        len(at) == 1 and abs(at[0] - place) <= 2 for at, place in zip(found, places, strict=True)
    ]
    assert np.mean(placed) >= 0.9
    assert np.mean(list(map(bool, steps_in(flat)))) <= 0.05


@pytest.mark.parametrize(
    ("times", "steps"),
    [
        ("1", []),
        ("12", []),
        ("1122", [2]),
        ("9111111", []),
        ("1999", [1]),
        ("19999999", [1]),
        ("9991999", []),
        ("1119111", []),
        ("1119191111", []),
        ("1111119", []),
        ("11111199", [6]),
        ("111122211111", [4, 7]),
        ("333222111", [3, 6]),
    ],
)
def test_a_lasting_change_is_a_step_and_an_outlier_is_not(times, steps):
    assert steps_in(np.array([list(map(float, times))])) == [steps]


def test_a_series_steps_do_not_depend_on_its_neighbours():
    generator = np.random.default_rng(0)
    series = [
        generator.normal(1, 0.01, runs) * 1.3 ** np.sort(generator.integers(0, 2, runs))
        for runs in generator.integers(1, 40, 100)
    ]
    firsts = np.cumsum([0, *map(len, series)])[:-1]
    alone = [
        first + levels(each, np.array([0])).starts
        for first, each in zip(firsts, series, strict=True)
    ]
    assert list(levels(np.concatenate(series), firsts).starts) == list(np.concatenate(alone))


@pytest.fixture
def store():
    """On A, day 6 is 20% slower. B is steady at another speed, and measured in turn with A."""
    store = labkit.Store()
    for day in reversed(range(12)):  # as after a merge
        environment = {
            "commit": f"{day:x}" * 40,
            "driver": "570" if day < 6 else "580",
            "versions": {
                "torch": "2.11" if day < 5 else "2.12",
                **({"triton": "3"} if day % 2 else {}),
            },
        }
        shared = {"case": {"name": AWKWARD}, "variant": AWKWARD, "environment": environment}
        slow = result(1.0 + 0.2 * (day >= 6), day, code_hash="ab"[day >= 6] * 12, **shared)
        store._append([slow, result(3.0 * (1 + (day == 4)), day, device="B", **shared)])
    return store


def test_a_step_names_what_else_changed(store):
    (step,) = store.steps().to_dict("records")
    assert (step["device"], step["before_s"], step["after_s"]) == ("A", 1.0, 1.2)
    assert step["change"] == pytest.approx(0.2) and step["measured_at"].startswith("2026-01-07")
    assert (step["commit_before"], step["commit"]) == ("5" * 40, "6" * 40)
    assert sorted(step["changed"]) == [
        "code aaaaaaa → bbbbbbb",
        "commit 5555555 → 6666666",
        "driver 570 → 580",
        "torch 2.11 → 2.12 (1 run earlier)",
    ]
    assert store.steps("other").empty and store.results()["measured_at"].is_monotonic_increasing


def test_a_case_measured_thrice_in_one_run_is_one_point():
    store = labkit.Store()
    store._append([result(1.0, day) for day in range(8)] + [result(2.0, 8) for _ in range(3)])
    assert store.steps().empty


def test_one_fast_run_and_then_three_slow_ones_is_a_step():
    store = labkit.Store()
    store._append([result(time_s, day) for day, time_s in enumerate([1.0, 20.5, 19.0, 21.5])])
    assert list(store.steps()["change"]) == [pytest.approx(19.5)]


def test_other_settings_make_a_series_of_their_own(command):
    def measured(day):
        if day < 4:  # before results recorded their settings
            return result(1.0, day, cache="warm", metric="wall", environment={"threads": 2})
        threads = 1 + day % 2
        settings = {"cache": "warm", "threads": threads, "data": str(day), "inputs code": "a"}
        return result(
            2 / threads * (1.5 if day > 11 and threads == 2 else 1),
            day,
            metric="wall",
            settings=settings,
        )

    labkit.Store()._append(list(map(measured, range(20))))
    facts = json.loads(command("history --json")[1])
    assert {each["settings"]: each["runs"] for each in facts["series"]} == {
        "threads 2": 12,
        "threads 1": 8,
    }
    assert [step["change"] for step in facts["steps"]] == [0.5]
    assert "n=1 · threads 1" in command("history")[1]


def test_the_history_command(store, command):
    status, out, _ = command("history")
    assert status == 0 and "+20.0%" in out and "▁▁▁▁▁▁██████" in out and "driver 570 → 580" in out
    facts = json.loads(command("history --json --device b")[1], parse_constant=pytest.fail)
    assert not facts["steps"] and [(s["device"], s["runs"]) for s in facts["series"]] == [("B", 12)]
    store._append([result(np.nan, 12, case={"name": AWKWARD}, variant=AWKWARD, status="error")])
    assert "failed" in command("history --case", store.results()["case"][0])[1]
    runs = json.loads(command("history runs --json")[1])
    assert [(run["results"], run["failed"]) for run in runs[-2:]] == [(2, 0), (1, 1)]
    assert runs[0]["devices"] == ["A", "B"]


@pytest.mark.parametrize("by", ["time", "commit"])
def test_the_page_plots_each_device_and_names_stay_text(store, command, page, tmp_path, by):
    from playwright.sync_api import expect

    assert command(f"history -o h.html --by {by}")[0] == 0
    page.on("dialog", pytest.fail)
    page.goto((tmp_path / "h.html").as_uri())
    plots = page.locator(".js-plotly-plot")
    expect(plots.locator(".scatterlayer .point")).to_have_count(24)
    expect(plots.first.locator(".textpoint")).to_have_text("+20.0%")
    expect(plots.first.locator(".legendtext")).to_have_text(AWKWARD)
    expect(plots.first.locator(".xtick").first).to_contain_text(
        "Jan" if by == "time" else "0000000"
    )
    assert AWKWARD in page.locator("table").first.inner_text()
    assert not page.locator("img").count() and not page.blocked


def test_a_history_is_exported(store, command, tmp_path):
    results = store.results()
    assert command("history export all.csv")[0] == command("history export all.parquet")[0] == 0
    with open(tmp_path / "all.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["median_s"]) for row in rows] == list(results["median_s"])
    assert {row["variant"] for row in rows} == {f"'{AWKWARD}"} and rows[0]["commit"] == "0" * 40
    assert json.loads(rows[0]["params"]) == {"name": AWKWARD}
    table = pd.read_parquet(tmp_path / "all.parquet")
    assert list(map(list, table["samples_s"])) == list(results["samples_s"])
    assert list(table["variant"]) == list(results["variant"])
    assert list(map(json.loads, table["environment"])) == list(results["environment"])


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "from git"])
def test_commits_measured_newest_first_show_a_slowdown(tmp_path, monkeypatch, recorded):
    repo = Repo(tmp_path / "repo")
    commits = [repo.commit({}) for _ in range(8)]
    monkeypatch.chdir(tmp_path if recorded else repo.root)
    rows = [
        result(
            1 + (at >= 3),
            8 - at,
            environment={"commit": commit} | ({"ancestry": [0, at + 1]} if recorded else {}),
        )
        for at, commit in enumerate(commits)
    ]
    labkit.Store()._append([result(1, 0), *rows])
    (step,) = labkit.Store().steps().to_dict("records")
    assert (step["change"], step["commit_before"], step["commit"]) == (1, *commits[2:4])
    assert step["changed"] == [f"commit {commits[2][:7]} → {commits[3][:7]}"]


def test_a_step_is_put_where_the_code_changed_if_noise_could_have_moved_it():
    generator = np.random.default_rng(0)
    is_new = np.arange(32) >= 13
    times_s = (generator.normal(1, 0.03, (200, 32)) * np.where(is_new, 1.1, 1)).ravel()
    firsts, is_edit = np.arange(200) * 32, np.tile(np.arange(32) == 13, 200)
    alone, edited = (
        np.sum(levels(times_s, firsts, at).starts % 32 == 13) for at in (None, is_edit)
    )
    assert alone < 185 <= edited
    clear_s = np.where(np.arange(32) >= 15, 2.0, 1.0) * generator.normal(1, 0.03, 32)
    assert list(levels(clear_s, firsts[:1], is_edit[:32]).starts) == [0, 15]
