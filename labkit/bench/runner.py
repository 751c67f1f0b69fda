"""A run measures cases one at a time, and records each before it starts the next."""

import functools
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import pandas as pd

from labkit.bench.definition import Definition
from labkit.bench.isolation.child_process import Isolated
from labkit.bench.isolation.serialize import dumps_suite
from labkit.bench.settings import settings_of
from labkit.bench.source.code_hash import code_hash
from labkit.bench.trial import profile_trial, run_trial
from labkit.bench.variants.variant import Setting
from labkit.profiles.profile import Profile
from labkit.results import environment, result_rows
from labkit.results.cases import Case, case_id
from labkit.results.compare.verdict import with_speedups
from labkit.results.result_rows import Row
from labkit.results.store.store import Store


class Station:
    """One device, as one process sees it. It makes rows, and records nothing."""

    def __init__(self, suite: Definition) -> None:
        self.suite, self.settings = suite, settings_of(suite)
        self._isolated = Isolated(dumps_suite(suite), suite) if suite._isolate else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._isolated is not None:
            self._isolated.close()

    @functools.cached_property
    def environment(self) -> dict[str, Any]:
        """First asked for after a case, which has imported all that the suite uses."""
        return environment.describe(self.suite._device, self.suite._folder)

    def rows(self, case: Case, run: str, between: Callable[[], None] = lambda: None) -> list[Row]:
        """`between` is called often, and may raise a BaseException to drop the case."""
        if self._isolated is not None:
            return self.rows_of(self._isolated.run_trial(case, between), case, run)
        return self.rows_of(run_trial(self.suite, case, lambda _: between()), case, run)

    def rows_of(self, outcomes: dict[str, Row], case: Case, run: str) -> list[Row]:
        suite = self.suite
        shared = {
            "run": run,
            "measurement": uuid.uuid4().hex,
            "measured_at": result_rows.now(),
            "suite": suite.name,
            "case": case_id(case),
            "params": case,
            "baseline": suite.baseline,
            "note": suite._note,
            "device": self.environment["device"],
            "environment": self.environment,
        }
        return [
            {
                **result_rows.blank(),
                **outcomes[name],
                **shared,
                "id": uuid.uuid4().hex,
                "variant": name,
            }
            | {"code_hash": outcomes[name].get("code_hash") or code_hash(fn)}
            | {"metric": outcomes[name].get("metric") or self.settings.get("metric", "wall")}
            | {"settings": self.settings | outcomes[name].get("settings", {})}
            for name, fn in suite.variants.items()
        ]

    def profiles(
        self, case: Case, settings: Mapping[str, Setting], between: Callable[[], None]
    ) -> dict[str, Profile | str]:
        if self._isolated is not None:
            return self._isolated.profile_trial(case, settings, between)
        return profile_trial(self.suite, case, settings, lambda _: between())


class Run(Station):
    def __init__(self, suite: Definition, store: Store) -> None:
        super().__init__(suite)
        store._append([])  # fail now if it cannot be written, not after the first case
        self._store, self._id = store, uuid.uuid4().hex

    def measure(self, case: Case, between: Callable[[], None] = lambda: None) -> list[Row]:
        rows = self.rows(case, self._id, between)
        self._store._record(rows)
        return rows

    def profile(self, rows: Iterable[Row], between: Callable[[], None] = lambda: None) -> list[str]:
        """Profile those of one case's results that were timed, and store each with its result.

        Gives the reason for each that failed.
        """
        failures = []
        timed = {row["variant"]: row for row in rows if row["n"]}
        if not timed:
            return []
        case = next(iter(timed.values()))["params"]
        settings = {name: row["best_setting"] for name, row in timed.items()}
        for name, outcome in self.profiles(case, settings, between).items():
            if isinstance(outcome, str):
                failures.append(f"Could not profile {name}: {outcome}")
            else:
                self._store._append_profile(timed[name]["id"], outcome, self.environment)
        return failures


def table(rows: Iterable[Row]) -> pd.DataFrame:
    """As `Store.results` would give these rows."""
    return with_speedups(result_rows.frame(rows))
