"""A run from the command line. It is measured here or by a fleet, and can be taken up again."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pandas as pd

from labkit import devices
from labkit.bench.definition import Definition
from labkit.bench.runner import Run
from labkit.bench.settings import settings_of
from labkit.bench.source.code_hash import code_hash
from labkit.errors import InputError
from labkit.results import comparability, environment
from labkit.results.cases import Case, case_id
from labkit.results.result_rows import FAILED, Row
from labkit.results.store import run_index
from labkit.results.store.store import Store


class Outline(NamedTuple):
    """What a process that has no such device, and so cannot build the suite, needs to know."""

    name: str
    cases: list[Case]
    baseline: str
    code_hashes: dict[str, str]  # by variant
    settings: dict[str, Any]
    device: str
    on_gpu: bool


def outline_of(suite: Definition) -> Outline:
    hashes = {name: code_hash(fn) for name, fn in suite.variants.items()}
    settings = settings_of(suite) | {"max_time_s": suite._settings.max_time_s, "note": suite._note}
    where = devices.name(suite._device), suite._device.type == "cuda"
    return Outline(suite.name, suite.cases, suite.baseline, hashes, settings, *where)


def select_cases(outline: Outline, ids: list[str]) -> list[Case]:
    known = {case_id(case): case for case in outline.cases}
    for wanted in ids:
        if wanted not in known:
            raise InputError(f"{outline.name} has no case {wanted!r}; it has {'  '.join(known)}")
    return [known[wanted] for wanted in dict.fromkeys(ids or known)]


class Workers(Protocol):
    outline: Outline
    place: str  # a sweep resumes only in the same one
    folder: Path | None  # whose commit the results record

    def measure(self, cases: Sequence[Case], run: str) -> Iterator[list[Row]]:
        """Each case's rows, once, in any order."""

    def extended(self, table: pd.DataFrame) -> pd.DataFrame:
        """One device's results, with the suite's own columns."""


class Here:
    def __init__(self, run: Run, announce: Callable[[Case], None]) -> None:
        self._run, self._announce = run, announce
        self.outline = outline_of(run.suite)
        self.place, self.folder = self.outline.device, run.suite._folder

    def measure(self, cases: Sequence[Case], run: str) -> Iterator[list[Row]]:
        for case in cases:
            self._announce(case)
            yield self._run.rows(case, run)

    def extended(self, table: pd.DataFrame) -> pd.DataFrame:
        return self._run.suite._extended(table)


class Sweep:
    """Only this process writes, and a row's id follows from its place in the sweep. So no case is
    recorded twice, even if two commands resume the same sweep.
    """

    def __init__(self, store: Store, workers: Workers, cases: list[Case], *, resume: bool) -> None:
        self._store, self._workers, self._cases = store, workers, cases
        known = workers.outline._replace(cases=cases, device=workers.place)
        fingerprint = run_index.derived_id(known, environment.commit(workers.folder))
        earlier = run_index.interrupted(store, fingerprint, len(cases)) if resume else None
        self.why_afresh = self._why_afresh() if resume and not earlier else ""
        self.id, rows = earlier or (run_index.begin(store, fingerprint), [])
        # What resumes it may have another driver or torch, and so gets an environment of its own.
        self._run = run_index.part_of(self.id) if earlier else self.id
        self._measured: dict[str, list[Row]] = {}
        for row in rows:
            self._measured.setdefault(row["case"], []).append(row)

    @property
    def measured(self) -> list[list[Row]]:
        """Each finished case's latest rows, in the suite's order."""
        return [self._measured[key] for key in map(case_id, self._cases) if key in self._measured]

    @property
    def finished(self) -> int:
        return len(self._measured)

    def measure(self, cases: Sequence[Case] | None = None, attempt: int = 0) -> Iterator[list[Row]]:
        """By default, those that are left. Each is recorded before it is given."""
        if cases is None:
            cases = [case for case in self._cases if case_id(case) not in self._measured]
        for rows in self._workers.measure(cases, self._run):
            for row in rows:
                row["measurement"] = run_index.derived_id(self.id, row["case"], attempt)
                row["id"] = run_index.derived_id(row["measurement"], row["variant"])
            self._store._record(rows)
            # To be right on a second try does not make a variant right.
            earlier = self._measured.get(rows[0]["case"], [])
            failed = {row["variant"]: row for row in earlier if row["status"] in FAILED}
            self._measured[rows[0]["case"]] = [failed.get(row["variant"], row) for row in rows]
            yield rows

    def _why_afresh(self) -> str:
        """Why the last run, if it was interrupted, is not taken up."""
        outline = self._workers.outline
        rows = run_index.latest_sweep(self._store, outline.name)
        if not rows or not {row["case"] for row in rows} < set(map(case_id, self._cases)):
            return ""
        reasons = (
            comparability.why_outdated(
                row, outline.code_hashes.get(row["variant"], ""), outline.settings
            )
            for row in rows
        )
        return next(filter(None, reasons), "")
