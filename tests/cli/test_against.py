"""`labkit run --against`, with times that the test sets: no test asserts a speed."""

import json
import os
import subprocess

import pytest
import torch

import labkit
from labkit.bench import runner
from labkit.results import result_rows

SUITE = """
import labkit
suite = labkit.Suite("mine", [{"n": 1}, {"n": 2}], lambda n: n, {"v": abs}, device="cpu")
"""


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    """Each measurement takes the next of the given times. None fails."""
    (tmp_path / "mine.py").write_text(SUITE)

    def call(times_s, options="", spread=0.001, clock=1):
        def trial(suite, case, begin):
            if (time_s := times_s.pop(0)) is None:
                return {"v": result_rows.blank() | {"status": "error", "reason": "it broke"}}
            samples_s = [time_s * (1 + spread * step) for step in (-1, 0, 1) * 3]
            timed = {"median_s": time_s, "n": 9, "samples_s": samples_s, "rounds": list(range(9))}
            return {"v": result_rows.blank() | timed | {"status": "ok", "clocks": [clock] * 9}}

        monkeypatch.setattr(runner, "run_trial", trial)
        outcome = command(f"run mine.py {options}")
        assert not times_s
        return outcome

    call([1, 1])
    assert command("history pin main")[0] == 0
    return call


@pytest.mark.parametrize(
    ("times_s", "options", "status"),
    [
        ([1.04, 0.5], "", 0),
        ([1, 1.2, 1.2, 1.2], "", 1),
        ([1, 2, 1], "", 0),
        ([2, 2, 2, 1, 1], "", 0),
        ([None, 1], "", 1),
        ([2, 1, None], "", 1),
        ([1, 1.2], "--threshold 25", 0),
        ([1, 1.04, 1.04, 1.04], "--threshold 2", 1),
    ],
)
def test_only_a_regression_that_repeats_exits_1(run, times_s, options, status):
    assert run(list(times_s), f"--against main {options}")[0] == status
    assert len(labkit.Store().results()) == 2 + len(times_s) and len(labkit.Store().runs()) == 2


def test_a_difference_within_the_intervals_is_no_regression(run):
    assert run([1.1, 1.1], "--against main", spread=0.2)[0] == 0


def test_a_lower_clock_is_no_regression(run):
    status, out, _ = run([1.25, 1.25], "--against main", clock=0.8)
    assert status == 0 and "2 more results are slower" in out
    assert run([2] * 6, "--against main", clock=0.8)[0] == 1


def test_the_printed_comparison_with_a_baseline(run):
    _, out, err = run([1, 1.2, 1.2, 1.2], "--against main")
    assert "1.00 s → 1.20 s (+20.0%)" in out and err.endswith("1 result regressed against main\n")
    rows = json.loads(run([1, 1.2, 1.2, 1.2], "--against main --json")[1])
    assert [(row["against_s"], row["regressed"]) for row in rows] == [(1, False), (1, True)]


def test_a_baseline_is_a_pin_a_run_or_a_store(run, command):
    first = labkit.Store().runs()["run"][0]
    run([2, 2], "--store other.db")
    run([2, 2])
    assert run([2, 2], "--against other.db")[0] == 0
    assert run([2] * 6, f"--against {first[:8]}")[0] == 1
    command("history pin main")
    assert run([2, 2], "--against main")[0] == 0
    command("history pin main --run", first[:6])
    assert run([2] * 6, "--against main")[0] == 1


def test_a_gate_that_would_compare_nothing_is_refused_before_measuring(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(labkit.devices, "name", lambda device: "another card")
        status, _, err = run([], "--against main")
        assert status == 2 and "this is another card" in err
    (tmp_path / "mine.py").write_text(SUITE.replace('"v"', '"w"'))
    assert "no time for any" in run([], "--against main")[2]
    (tmp_path / "mine.py").write_text(SUITE.replace('"mine"', '"other"'))
    assert "no results of the suite 'other'" in run([], "--against main")[2]


def test_a_pin_of_one_case_leaves_the_others_their_baseline(run, command):
    run([2], "--case n=1")
    command("history pin main")
    rows = json.loads(run([2, 2, 2, 2], "--against main --json")[1])
    assert [(row["against_s"], row["regressed"]) for row in rows] == [(2, False), (1, True)]
    assert list(labkit.Store().runs()["pins"]) == [["main"], ["main"], []]


def test_the_run_made_last_is_the_latest_though_the_clock_went_back(run, command, monkeypatch):
    monkeypatch.setattr(result_rows, "now", lambda: "2001-01-01T00:00:00.000+00:00")
    run([2, 2])
    assert command("history pin main")[0] == 0 and run([2, 2], "--against main")[0] == 0
    store = labkit.Store()
    assert list(store.results()["median_s"]) == [1, 1, 2, 2, 2, 2]
    assert list(labkit.compare(store.path, "v", "v").cases["baseline_s"]) == [2, 2]
    assert store.results()["measured_at"].iloc[-1].startswith("2001")
    (merged := labkit.Store("merged.db")).merge(store)
    assert list(merged.results()["id"]) == list(store.results()["id"])


REAL = """
import itertools, os, sys, torch, labkit
calls = itertools.count()
def mine(x):
    return {mine}
suite = labkit.Suite(
    "real", {cases}, lambda n: {inputs}, {{"base": torch.relu, {name!r}: mine}},
    device="cpu", filler="none", max_time_s=0.002, {options}
)
"""
LENIENT = "--against main --threshold 1e9"


@pytest.fixture
def real(command, tmp_path):
    """Real measurements. Gives the status, and all that was printed."""

    def call(options="", **changes):
        usual = {"mine": "x.clamp(min=0)", "cases": [{"n": 8}], "inputs": "torch.randn(n)"}
        source = usual | {"name": "mine", "options": changes.pop("settings", "")} | changes
        (tmp_path / "real.py").write_text(REAL.format(**source))
        status, out, err = command(f"run real.py {options}")
        return status, " ".join((out + err).split())

    return call


@pytest.mark.parametrize("options", ["", LENIENT])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"mine": "x.abs()", "name": "renamed"}, "wrong"),
        ({"mine": "x.relu().view(8)", "cases": [{"n": 8}, {"n": 9}]}, "is invalid for input"),
        ({"mine": "x.relu() if next(calls) else x"}, "wrong"),
        ({"mine": "sys.exit()"}, "SystemExit"),
        ({"mine": "x.relu() if next(calls) < 7 else sys.exit(0)"}, "SystemExit"),
    ],
)
def test_a_wrong_or_failed_result_exits_1(real, command, options, changes, words):
    assert real()[0] == command("history pin main")[0] == 0
    status, printed = real(options, **changes)
    assert status == 1 and words in printed and "baseline" in printed
    assert printed.endswith("labkit: 1 result wrong or failed")


def test_a_result_that_was_wrong_when_pinned_still_exits_1(real, command):
    assert (real(mine="x.abs()")[0], command("history pin main")[0]) == (1, 0)
    assert real(LENIENT, mine="x.abs()")[0] == 1 and real(LENIENT)[0] == 0


def test_a_rerun_for_another_variant_clears_no_wrong_result(command, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SUITE.replace('{"v": abs}', '{"v": abs, "w": abs}'))
    measurements = iter([(1, "ok"), (2, "wrong"), (1, "ok")])

    def trial(suite, case, begin):
        time_s, status = next(measurements)
        timed = result_rows.blank() | {"median_s": time_s, "n": 1, "status": "ok"}
        return {"v": timed, "w": timed | {"status": status}}

    monkeypatch.setattr(runner, "run_trial", trial)
    assert command("run mine.py --case n=1")[0] == command("history pin main")[0] == 0
    status, out, _ = command("run mine.py --case n=1 --against main --json")
    assert status == 1 and [row["status"] for row in json.loads(out)] == ["ok", "wrong"]
    series = json.loads(command("history --json")[1])["series"]
    assert {each["variant"]: each["status"] for each in series} == {"v": "ok", "w": "wrong"}


def test_out_of_memory_fails_only_where_the_baseline_ran(real, command):
    huge = "torch.empty(2**60, dtype=torch.uint8)"
    assert real(mine=huge)[0] == command("history pin main")[0] == real(LENIENT, mine=huge)[0] == 0
    assert real()[0] == command("history pin main")[0] == 0
    assert real(LENIENT, mine=huge)[0] == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"inputs": "torch.randn(2 * n)"}, "inputs float32[8] on cpu → float32[16] on cpu"),
        ({"inputs": "torch.rand(n)"}, "inputs now gives other data"),
        ({"settings": "tolerance=0.5"}, "tolerance default → 0.5"),
        ({"settings": "cache='cold'"}, "cache warm → cold"),
        ({"settings": "backward=True"}, "backward False → True"),
    ],
)
def test_other_settings_are_named_and_not_compared(real, command, changes, words):
    assert real()[0] == command("history pin main")[0] == 0
    status, printed = real(LENIENT, **changes)
    assert status == 2 and words in printed and "first call" in printed  # with its table


def test_a_rewritten_inputs_that_gives_the_same_data_is_compared(real, command):
    assert real()[0] == command("history pin main")[0] == 0
    assert real(LENIENT, inputs="torch.randn((n,)).clone()")[0] == 0


def test_one_case_of_other_inputs_is_named_and_the_rest_are_compared(real, command):
    cases = [{"n": 8}, {"n": 9}]
    assert real(cases=cases)[0] == command("history pin main")[0] == 0
    status, printed = real(LENIENT, cases=cases, inputs="torch.randn(8)")
    assert status == 0 and "none of 2 results" in printed and "float32[9] on cpu → " in printed


@pytest.mark.parametrize("change", ["threads", "tolerance", "inputs", ""])
def test_only_a_run_of_the_same_settings_resumes(real, command, request, change):
    cases, halt = [{"n": 8}, {"n": 9}], "HALT"
    inputs = f"torch.randn(n) if n == 8 or not os.path.exists({halt!r}) else "
    inputs += "exec('raise KeyboardInterrupt')"
    open(halt, "w").close()
    assert real(cases=cases, inputs=inputs)[0] and len(labkit.Store().results()) == 2
    os.unlink(halt)
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(threads + (change == "threads"))
    changes = {"tolerance": {"settings": "tolerance=0.5"}, "inputs": {"inputs": "torch.rand(n)"}}
    status, printed = real(
        "--resume", **{"cases": cases, "inputs": inputs} | changes.get(change, {})
    )
    assert status == 0 and len(labkit.Store().results()) == (6 if change else 4)
    assert (f"the settings have changed ({change}" if change else "Resuming") in printed


def test_the_commit_is_that_of_the_suites_file(command, tmp_path, monkeypatch):
    commits = {}
    for name in ("repo", "other"):
        git = ["git", "-C", tmp_path / name, "-c", "user.name=a", "-c", "user.email=a@example.com"]
        (tmp_path / name).mkdir()
        for line in ("init -q", f"commit -q --allow-empty -m {name}", "rev-parse HEAD"):
            commits[name] = subprocess.check_output([*git, *line.split()], text=True).strip()
    (tmp_path / "repo/op.py").write_text(SUITE.replace('"cpu"', '"cpu", max_time_s=0.002'))
    monkeypatch.chdir(tmp_path / "other")
    assert command("run ../repo/op.py")[0] == 0
    assert list(labkit.Store().runs()["commit"]) == [commits["repo"]]
