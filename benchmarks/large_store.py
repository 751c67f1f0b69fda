"""How long history and a Lab take to open and to answer, on stores of 100,000 simulated results."""

import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import torch

import labkit
from labkit.bench.runner import Station
from labkit.results.cases import case_id
from labkit.results.history.series import History
from labkit.results.result_rows import SAMPLES
from labkit.ui.lab.live import LiveBrowser
from labkit.ui.studies import history_view

RESULTS, REPEATS = 100_000, 5
VARIANTS = {"add": lambda x: x + x, "mul": lambda x: 2 * x}


def filled(path: Path, suite: labkit.Suite) -> labkit.Store:
    """One real measurement, copied with 2% noise. Every tenth case has a step."""
    store, generator = labkit.Store(path), np.random.default_rng(0)
    real = Station(suite).rows(suite.cases[0], "")
    runs, rows = RESULTS // len(real) // len(suite.cases), []
    bare = {name: [] for name in SAMPLES}
    for number in range(runs):
        moment = datetime(2025, 1, 1, tzinfo=UTC) + timedelta(days=365 * number / runs)
        run = {"run": uuid.uuid4().hex, "measured_at": moment.isoformat(timespec="milliseconds")}
        run["environment"] = real[0]["environment"] | {"commit": uuid.uuid4().hex}
        for index, case in enumerate(suite.cases):
            shared = run | {"case": case_id(case), "params": case, "measurement": uuid.uuid4().hex}
            level = 1.2 if index % 10 == 0 and number > runs // 2 else 1
            for row in real:
                median_s = row["median_s"] * level * generator.normal(1, 0.02)
                rows.append(row | shared | bare | {"id": uuid.uuid4().hex, "median_s": median_s})
    store._append(real + rows[len(real) :])
    with store._writing() as db:  # in SQL: encoding each row's samples anew would take minutes
        names = ", ".join(SAMPLES)
        db.execute(f"UPDATE samples SET ({names}) = (SELECT {names} FROM samples WHERE rowid = 1)")
        db.execute("UPDATE results SET n = (SELECT n FROM results WHERE seq = 1)")
    return store


def show(what: str, job: Callable[[], object]) -> None:
    times_s = []
    for _ in range(REPEATS):
        start_s = time.perf_counter()
        job()
        times_s.append(time.perf_counter() - start_s)
    print(f"  {what:38} {statistics.median(times_s):6.3f} s (at most {max(times_s):.3f})")


def study(path: Path, count: int) -> None:
    cases = [{"n": 100 + index} for index in range(count)]
    suite = labkit.Suite("large", cases, lambda n: torch.randn(n), VARIANTS, max_time_s=0.1)
    store = filled(path, suite)
    print(f"{count:,} cases, {path.stat().st_size / 1e6:.0f} MB")
    command = [sys.executable, "-m", "labkit", "history", "--store", str(path)]
    show("labkit history, as a process", lambda: subprocess.check_output(command))
    page = [*command, "-o", str(path.with_suffix(".html"))]
    show("the same with -o", lambda: subprocess.check_output(page))
    show("the history widget", lambda: history_view.Browser(History(store), "time"))
    if count == 1000:
        lab = labkit.Lab(suite, store=store, headless=False)
        live = LiveBrowser(lab._board, suite)
        opened = lambda: labkit.Lab(suite, store=store, headless=False)._board  # noqa: E731
        show("opening the Lab", lambda: LiveBrowser(opened(), suite))
        show("the next page", lambda: live._pager._turn(1))
        show("a case's samples", lambda: live._select(case_id(cases[500])))
        show("the summary, after a rerun", lambda: (lab._board.add_cases([]), live._summarize()))


if __name__ == "__main__":
    for count in (1000, 10, 25_000):
        with tempfile.TemporaryDirectory() as folder:
            study(Path(folder, "large.sqlite"), count)
