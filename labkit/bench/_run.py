"""A run measures cases one at a time, and records each before it starts the next."""

import functools
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

from labkit.bench._code_hash import code_hash
from labkit.bench._definition import Definition
from labkit.bench._trial import profile_trial, run_trial
from labkit.results import _environment, _rows
from labkit.results._cases import Case, case_id
from labkit.results._rows import Row
from labkit.results._store import Store
from labkit.results._verdict import with_speedups


class Run:
    def __init__(self, suite: Definition, store: Store) -> None:
        store._append([])  # fail now if it cannot be written, not after the first case
        self._suite, self._store = suite, store
        self._id = uuid.uuid4().hex

    @functools.cached_property
    def _environment(self) -> dict[str, Any]:
        """First asked for after a case, which has imported all that the suite uses."""
        return _environment.describe(self._suite._device)

    def measure(self, case: Case, between: Callable[[], None] = lambda: None) -> list[Row]:
        """`between` is called often, and may raise a BaseException to drop the case."""
        suite = self._suite
        outcomes = run_trial(suite, case, between)
        shared = {
            "run": self._id,
            "measurement": uuid.uuid4().hex,
            "measured_at": _rows.now(),
            "suite": suite.name,
            "case": case_id(case),
            "params": case,
            "baseline": suite.baseline,
            "metric": suite._metric if suite._device.type == "cuda" else "wall",
            "note": suite._note,
            "device": self._environment["device"],
            "environment": self._environment,
        }
        rows = [
            {**outcomes[name], **shared}
            | {"id": uuid.uuid4().hex, "variant": name, "code_hash": code_hash(fn)}
            for name, fn in suite.variants.items()
        ]
        self._store._append(rows)
        return rows

    def profile(self, rows: Iterable[Row], between: Callable[[], None] = lambda: None) -> list[str]:
        """Profile those of one case's results that were timed, and store each with its result.

        Gives the reason for each that failed.
        """
        suite, failures = self._suite, []
        timed = {row["variant"]: row for row in rows if row["n"]}
        if not timed:
            return []
        case = next(iter(timed.values()))["params"]
        for name, outcome in profile_trial(suite, case, list(timed), between).items():
            if isinstance(outcome, str):
                failures.append(f"Could not profile {name}: {outcome}")
            else:
                self._store._append_profile(timed[name]["id"], outcome, self._environment)
        return failures


def table(rows: Iterable[Row]) -> pd.DataFrame:
    """As `Store.results` would give these rows."""
    return with_speedups(_rows.frame(rows))
