"""`labkit run --against`, with times that the test sets: no test asserts a speed."""

import json

import pytest

import labkit
from labkit.bench import _run
from labkit.results import _rows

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
                return {"v": _rows.blank() | {"status": "error", "reason": "it broke"}}
            samples_s = [time_s * (1 + spread * step) for step in (-1, 0, 1) * 3]
            timed = {"median_s": time_s, "n": 9, "samples_s": samples_s, "rounds": list(range(9))}
            return {"v": _rows.blank() | timed | {"status": "ok", "clocks": [clock] * 9}}

        monkeypatch.setattr(_run, "run_trial", trial)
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
        ([None, 1, None, None], "", 1),
        ([1, 1.2], "--threshold 25", 0),
        ([1, 1.04, 1.04, 1.04], "--threshold 2", 1),
    ],
)
def test_only_a_regression_that_repeats_exits_1(run, times_s, options, status):
    assert run(list(times_s), f"--against main {options}")[0] == status
    assert len(labkit.Store().results()) == 2 + len(times_s) and len(labkit.Store().runs()) == 2


def test_a_difference_within_the_intervals_is_none(run):
    assert run([1.1, 1.1], "--against main", spread=0.2)[0] == 0


def test_a_lower_clock_is_no_regression(run):
    status, out, _ = run([1.25, 1.25], "--against main", clock=0.8)
    assert status == 0 and "2 more are slower" in out
    assert run([2] * 6, "--against main", clock=0.8)[0] == 1


def test_what_it_prints(run):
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
        patch.setattr(labkit._device, "name", lambda device: "another card")
        status, _, err = run([], "--against main")
        assert status == 2 and "this is another card" in err
    (tmp_path / "mine.py").write_text(SUITE.replace('"v"', '"w"'))
    assert "no time for any" in run([], "--against main")[2]
    (tmp_path / "mine.py").write_text(SUITE.replace('"mine"', '"other"'))
    assert "no results of the suite 'other'" in run([], "--against main")[2]
