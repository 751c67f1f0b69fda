"""A suite's cases on a pool of workers, each of which builds the suite itself."""

import functools
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from labkit.bench.definition import Definition
from labkit.bench.fleet.worker_pool import WorkerPool
from labkit.bench.runner import Station
from labkit.bench.sweep import Outline, outline_of
from labkit.results import environment
from labkit.results.cases import Case, case_id
from labkit.results.result_rows import Row
from labkit.results.store import run_index

_Task = tuple[Case, str]  # with the id of its run


class _SuiteWorker:
    def __init__(self, recipe: Callable[[], Definition]) -> None:
        self._station = Station(recipe())
        self.summary = outline_of(self._station.suite)
        self._part = functools.cache(run_index.part_of)  # each worker has its own part of a run
        self.device = self._station.suite._device
        self.identity: object = self.summary.name, tuple(self.summary.code_hashes)

    def do(self, task: _Task) -> list[Row]:
        case, run = task
        return self._signed(self._station.rows(case, self._part(run)))

    def give_up(self, task: _Task, reason: str) -> list[Row]:
        case, run = task
        reason += " on this case; --isolate finds the variant"
        outcomes = {
            name: {"status": "error", "reason": reason} for name in self.summary.code_hashes
        }
        return self._signed(self._station.rows_of(outcomes, case, self._part(run)))

    def extended(self, table: pd.DataFrame) -> pd.DataFrame | None:
        """None for the results of another kind of device."""
        is_own = self.summary.device == table["device"].iloc[0]
        return self._station.suite._extended(table) if is_own else None

    def _signed(self, rows: list[Row]) -> list[Row]:
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("HIP_VISIBLE_DEVICES")
        on_gpu = gpu and self.device.type == "cuda"
        self._station.environment["worker"] = platform.node() + f" GPU {gpu}" * bool(on_gpu)
        return rows


class Fleet:
    """`recipe` builds the suite on each worker, so that it picks that worker's device."""

    place = "ray"

    def __init__(
        self,
        ray: Any,
        recipe: Callable[[], Definition],
        folder: Path | None,
        say: Callable[[str], None],
    ) -> None:
        self._pool = WorkerPool(ray, functools.partial(_SuiteWorker, recipe), say)
        self._commit = environment.revision(folder)  # a worker has the files, but no repository
        self.folder = folder
        self.outline: Outline = self._pool.summary

    def measure(self, cases: Sequence[Case], run: str) -> Iterator[list[Row]]:
        tasks = ((case, run[: run_index.ID_CHARS]) for case in cases)
        for _, rows in self._pool.map(tasks, lambda task: case_id(task[0])):
            yield [row | {"environment": row["environment"] | self._commit} for row in rows]

    def extended(self, table: pd.DataFrame) -> pd.DataFrame:
        answers = self._pool.ask("extended", table)
        return next((answer for answer in answers if answer is not None), table)
