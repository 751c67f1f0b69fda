"""The cases that would fill an empty size range, and how long they are likely to take."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from labkit import units
from labkit.bench.definition import Definition
from labkit.bench.op_suite.suite import OpSuite
from labkit.errors import FAILURES
from labkit.results.cases import Case, label
from labkit.results.compare.case_size import cases_to_fill, kind_of, range_of, size_of
from labkit.results.formatting import plural
from labkit.ui.lab.board import Board

_LEAST_CALLS = 10  # of a slow variant: to check it, warm it, time three rounds and check it again


class Offer(NamedTuple):
    cases: list[Case]
    text: str


def offer(board: Board, suite: Definition, wanted: str) -> Offer | None:
    """Cases that are listed but not yet measured come before new ones."""
    every = [entry.case for entry in board.entries.values()]
    listed = [case for case in every if range_of(size_of(case).elements) == wanted]
    # A model's op is judged at the model's shapes. Scaled, its tensors may not even fit together.
    cases = listed if listed or isinstance(suite, OpSuite) else cases_to_fill(every, wanted)
    if not cases:
        return None
    largest = label(max(cases, key=lambda case: size_of(case).elements))
    what = largest if len(cases) == 1 else f"{plural(len(cases), 'case')}, up to {largest}"
    time = units.roughly(_likely_s(board, suite, cases))
    return Offer(cases, f"{'Run' if listed else 'Add'} {what} ({wanted}, {time})")


def _likely_s(board: Board, suite: Definition, cases: Sequence[Case]) -> float:
    """Scaled from the largest measured case of the same kind, or else of any."""
    measured = [e for e in board.entries.values() if board.timed(e) and size_of(e.case).sides]
    measured.sort(key=lambda entry: size_of(entry.case).elements)
    by_kind = {kind_of(entry.case): entry for entry in measured}
    total_s = 0.0
    for case in cases:
        like = by_kind.get(kind_of(case), measured[-1])
        factor = _growth(suite, like.case, case)
        for row in board.timed(like):
            call_s = row["wall_s"] if units.known(row["wall_s"]) else row["median_s"]
            total_s += max(suite._settings.max_time_s, _LEAST_CALLS * factor * call_s)
            # Such as compiling, which does not grow with the size.
            total_s += row["first_call_s"] if units.known(row["first_call_s"]) else 0
    return total_s


def _growth(suite: Definition, old: Case, new: Case) -> float:
    """By the work, if the suite tells it: a matmul's grows faster than its tensors do."""
    if suite._work is not None:
        with contextlib.suppress(*FAILURES):
            amounts = zip(suite._work(**old)[:2], suite._work(**new)[:2], strict=True)
            return max(after / before for before, after in amounts if before)
    return size_of(new).elements / size_of(old).elements
