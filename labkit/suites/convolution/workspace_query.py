"""What skipping saves in a workspace query, and how little of a whole call that is."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable

import pandas as pd
import torch

from labkit import devices
from labkit.errors import InputError
from labkit.ops.conv import find, select
from labkit.ops.conv.database import Database
from labkit.ops.conv.operands import Operands
from labkit.ops.conv.problem import Problem
from labkit.results import result_rows
from labkit.results.cases import Case, label
from labkit.results.compare.verdict import judge
from labkit.results.result_rows import Row
from labkit.suites.convolution.conv_cases import problem_of
from labkit.timing import timer
from labkit.timing.series import Series

_HOST = torch.device("cpu")  # a query is host work, whichever device it is about


def study(cases: Iterable[Case], device: torch.device, max_time_s: float) -> pd.DataFrame:
    """For each mode, a row for all shapes together and one for the quickest. Times are per shape.

    A whole call states the problem, asks without the skip, selects a solver, and runs it.
    """
    names = {problem_of(case, device): label(case) for case in cases}
    database, rows = Database(None), []
    with timer.QUIET:
        # Find first, so that Immediate has its winners.
        for mode in ("find", "immediate"):
            wholes_s = {problem: _whole_s(problem, database, mode) for problem in names}
            quickest = min(wholes_s, key=wholes_s.__getitem__)
            groups = {"all": list(names)}
            if len(names) > 1:
                groups[names[quickest]] = [quickest]
            for shapes, group in groups.items():
                row = _queries(group, database, mode, max_time_s)
                whole_s = sum(map(wholes_s.__getitem__, group)) / len(group)
                rows.append({"mode": mode, "shapes": shapes, **row, "whole_s": whole_s})
    table = pd.DataFrame(rows).sort_values(
        "mode", ascending=False, kind="stable", ignore_index=True
    )
    return table.assign(
        share=table["unskipped_s"] / table["whole_s"],
        saved=(table["unskipped_s"] - table["skipped_s"]) / table["whole_s"],
    )


def _queries(problems: list[Problem], database: Database, mode: str, max_time_s: float) -> Row:
    def ask(skip: bool) -> list[int]:
        return [select.workspace_bytes(problem, database, mode, skip=skip) for problem in problems]

    settings = timer.Settings(max_time_s=max_time_s)
    with timer.exclusive(_HOST) as probe:
        pair = [Series(functools.partial(ask, skip), probe) for skip in (False, True)]
        same = pair[0].first_output == pair[1].first_output
        for series in pair:
            series.warm(timer.resolve_filler(probe, settings), settings.cache)
        timings = timer.alternate(pair, probe, settings)
    unskipped, skipped = (
        {**result_rows.timed(timings[series]), "measurement": mode} for series in pair
    )
    return {
        "same_answers": same,
        "unskipped_s": unskipped["median_s"] / len(problems),
        "skipped_s": skipped["median_s"] / len(problems),
        **judge(unskipped, skipped)._asdict(),
    }


def _whole_s(problem: Problem, database: Database, mode: str) -> float:
    if mode == "find":  # seconds long, and made of repeats already, so it is timed once
        start_s = time.perf_counter()
        select.workspace_bytes(problem, database, mode, skip=False)
        found = find.find(problem, database)
        if found.winner is None:
            raise InputError(f"no solver could do {problem}: {found.rejected}")
        with devices.current(problem.device):
            Operands(problem).bind(found.winner)()
        devices.synchronize(problem.device)
        return time.perf_counter() - start_s

    convolve: Callable[[], object] = Operands(problem).bind(select.immediate(problem, database))

    def call() -> None:
        stated = dataclasses.replace(problem)
        select.workspace_bytes(stated, database, mode, skip=False)
        select.immediate(stated, database)
        convolve()

    return timer.alone(call, problem.device, timer.Settings(max_time_s=0.1), wall=True).median
