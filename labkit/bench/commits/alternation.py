"""Two versions measured in turn, so that the machine's drift falls on both alike."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from labkit.bench.commits.version import Version
from labkit.results import result_rows
from labkit.results.cases import Case
from labkit.results.compare.gate import Gate
from labkit.results.result_rows import FAILED, TIMED, Row
from labkit.timing import noise, timer
from labkit.timing.result import Samples

_TURNS, _MOST_TURNS = 4, 12
TIME_SHARE = 1 / _TURNS  # of the suite's time for a variant, in one turn


def alternate(
    old: Version, new: Version, case: Case, run: str = "", percent: float = math.inf
) -> tuple[list[Row], list[Row]]:
    """The old rows and the new. Each turn is one round of a row.

    More turns are taken while a change of over `percent` may be noise.
    """
    sides = [old, new]
    turns: list[list[list[Row]]] = [[], []]
    for turn in range(_MOST_TURNS):
        for side in timer.round_order(range(len(sides)), turn):
            # What failed will fail again, and a crash or a hang is slow to repeat.
            if not turn or any(row["n"] for row in turns[side][-1]):
                turns[side].append(sides[side].rows(case, run))
        if turn + 1 >= _TURNS:
            before, after = ([_pooled(rows) for rows in zip(*each, strict=True)] for each in turns)
            # The commit's own file may give the suite another name.
            before = [row | {"suite": new.outline.name} for row in before]
            if not (_is_in_doubt(before, after, percent) or _is_in_doubt(after, before, percent)):
                break
    return before, after


def _is_in_doubt(before: list[Row], after: list[Row], percent: float) -> bool:
    return any(
        change.doubtful for change in map(Gate(before, percent, alternated=True).judge, after)
    )


class Alternation:
    """The work tree's rows, for a sweep. Those of the old version go to the gate."""

    def __init__(
        self, old: Version, new: Version, gate: Gate, announce: Callable[[Case], None]
    ) -> None:
        self._old, self._new, self._gate, self._announce = old, new, gate, announce
        self.outline, self.place = new.outline, new.outline.device
        self.folder: Path | None = new.folder

    def measure(self, cases: Sequence[Case], run: str) -> Iterator[list[Row]]:
        for case in cases:
            self._announce(case)
            before, after = alternate(self._old, self._new, case, run, self._gate.percent)
            self._gate.add(before)
            yield after
        # A whole process can be a little slow, so a second look is taken in new ones.
        self._old.close()
        self._new.close()

    def extended(self, table: pd.DataFrame) -> pd.DataFrame:
        return table


def _pooled(turns: Sequence[Row]) -> Row:
    """One variant's row from all its turns. Its worst status counts."""
    worst = min(
        turns, key=lambda row: (row["status"] not in FAILED, row["n"] > 0, row["status"] == "ok")
    )
    worst = worst | {name: turns[0][name] for name in ("measurement", "first_call_s")}
    if worst["status"] not in TIMED:
        return worst
    alike = [row for row in turns if row["metric"] == worst["metric"]]

    def joined(column: str) -> tuple[Any, ...]:
        return tuple(each for row in alike for each in row[column])

    samples = Samples(
        samples=joined("samples_s"),
        wall_samples=joined("wall_samples_s"),
        clocks=joined("clocks"),
        flags=joined("flags"),
        rounds=tuple(turn for turn, row in enumerate(alike) for _ in row["rounds"]),
    )
    pooled = worst | result_rows.sampled(samples)
    lasting = (
        text for row in alike for text in row["warnings"] if text not in _noise_warnings(row)
    )
    return pooled | {"warnings": [*dict.fromkeys(lasting), *_noise_warnings(pooled)]}


def _noise_warnings(row: Row) -> list[str]:
    return noise.warnings(row["samples_s"], row["rounds"], row["flags"])
