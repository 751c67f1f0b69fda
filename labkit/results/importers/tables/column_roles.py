"""What each column is for, told from how its values fall on the two sides.

A parameter takes the same values on both sides. What was measured does not.
"""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from labkit.errors import InputError
from labkit.results.importers.tables.layout import FILLERS, STATISTICS, short_list
from labkit.results.importers.tables.quantities import (
    is_number,
    normalized,
    split,
    unit_in,
    without_units,
)
from labkit.text_files import quoted

LEAST_SAMPLES = 3
INDEX = re.compile(r"(?i)|#|index|unnamed: \d+|level_\d+")  # the headings of pandas' row numbers
_COUNTER = re.compile(r"(?i)(run|repeat|rep|repetition|trial|round|iteration|sample)(.?(id|no))?")
_SPREAD = re.compile(r"std|stdev|stddev|sd|var|variance|cv|iqr|mad|err|error")
_EXTREME = re.compile(r"min|max|low|high|p?\d\d")
# A fraction of three digits or more, or a date. People seldom choose one as a parameter.
_PRECISE = re.compile(r"-?(?=[0.,]*[1-9]([.,]?\d){2})\d*[.,]\d+(e.?\d+)?|\d{4}-\d\d-\d\d.*")
_WHOLE = r"^([0-9]+)[.,](0{1,2}|0{4,})$"  # 2.0 is 2, but 2.000 may be two thousand
_BY_CHANCE = 0.25  # this share of rounded measurements may be on both sides


class Column:
    """One column in the rows that are compared."""

    def __init__(self, at: int, heading: str, rows: pd.DataFrame) -> None:
        self.at, self.heading, side = at, heading, rows["side"]
        cells = rows[at].str.replace(_WHOLE, r"\1", regex=True)
        # "Add" on one side is the "add" of the other. Spellings that both sides have stay apart.
        old, new = (set(cells[side == each]) for each in (0, 1))
        spelling = {normalized(cell): cell for cell in [*sorted(new), *sorted(old & new)]}
        odd = {cell: spelling.get(normalized(cell), cell) for cell in old ^ new}
        self.cells = cells.map(lambda cell: odd.get(cell, cell))
        self.values = values = set(self.cells)
        old, new = (set(self.cells[side == each]) for each in (0, 1))
        self.shared = len(old & new) / max(1, min(len(old), len(new)))
        first = next(filter(is_number, self.cells), "")
        self.is_numeric = bool(first)
        own = (split(first) or ("", unit_in("")))[1]
        self.kind = (own.kind or unit_in(heading).kind) if self.is_numeric else ""
        self.is_precise = any(_PRECISE.fullmatch(value[:40]) for value in values)
        from_0, from_1 = (values == {str(n + k) for k in range(len(values))} for n in (0, 1))
        # Row numbers begin again after `pd.concat`, and have gaps after a filter.
        is_unique = len(values) == rows["line"].nunique() and "".join(values).isdecimal()
        self.is_index = bool(INDEX.fullmatch(heading)) and (from_0 or is_unique)
        is_count = (from_0 or from_1) and len(values) >= LEAST_SAMPLES
        self.counts_repeats = bool(_COUNTER.fullmatch(heading)) and is_count
        # Sums of these tell rows apart, so leaving a column out is one subtraction.
        self.hashes = pd.util.hash_array(self.cells.to_numpy(object), hash_key=f"{at:016}")


def columns(header: list[str], rows: pd.DataFrame, taken: Collection[int]) -> list[Column]:
    return [Column(at, text, rows) for at, text in enumerate(header) if at not in taken]


def measured(columns: Sequence[Column]) -> Column:
    """Of a long table."""

    def rank(column: Column) -> list[bool]:
        said = set(without_units(column.heading))
        return [column.cells.iloc[0][:1] == "[", *(bool(said & each) for each in STATISTICS)]

    def without(pattern: re.Pattern[str], found: list[Column]) -> list[Column]:
        return [c for c in found if not any(map(pattern.fullmatch, _quantity(c)))] or found

    numeric = [c for c in columns if c.is_numeric and c.kind != "size" and not c.is_index]
    found = without(_SPREAD, [c for c in numeric if c.kind or c.shared <= 0.5 or not _quantity(c)])
    differing = [c for c in found if c.shared <= 0.5 or (c.kind and c.shared < 1)]
    times, rates = ([c for c in differing if c.kind == kind] for kind in ("time", "rate"))
    found = without(_EXTREME, times or rates or found)  # both sides may have the very same times
    best = [c for c in found if not _quantity(c)] or found  # "time" before "compile time"
    if len(set(map(_quantity, best))) == 1:
        best = [c for c in best if rank(c) == max(map(rank, best))]
    if len(best) == 1 and (best[0].shared <= 0.5 or len(found) == 1):
        return best[0]
    cause = "the column of times is ambiguous" if found else "it has no column of times"
    among = short_list(column.heading for column in found or columns)
    raise InputError(f"{cause} among {among}: name it with --time")


def parameters(
    columns: Sequence[Column], rows: pd.DataFrame, given: Collection[int], facts: Collection[int]
) -> list[Column]:
    """Of a long table. `given` are parameters for certain, and `facts` describe a measurement."""

    def is_result(c: Column) -> bool:
        """Repeats of a case may differ in it."""
        is_reading = (c.is_precise or c.kind in ("time", "rate")) and c.shared <= _BY_CHANCE
        return is_reading or (c.at in facts and c.is_numeric and not c.kind and c.shared < 1)

    columns, side = [c for c in columns if c.at in given or not is_result(c)], rows["side"]
    order = sorted(columns, key=lambda c: (not INDEX.fullmatch(c.heading), c.shared, -c.at))
    spare = _spare(columns, [c for c in order if c.at not in given], side)
    found = [c for c in columns if c not in spare]
    doubtful = [c for c in found if c.at not in given and _is_apart(c)]
    # A spare column is a parameter too if it agrees between the two sides of every case.
    cases = sum((c.hashes for c in found), np.zeros(len(rows), np.uint64))
    found += [c for c in spare if len(pd.unique(cases + c.hashes)) == len(pd.unique(cases))]
    for c in spare:
        is_remark = INDEX.fullmatch(c.heading) or "" in c.values or c.at in facts
        # With no parameter at all, one that comes before the times could be the only one.
        is_own = _is_apart(c) and (any(p.heading for p in found) or c.at > rows["at"].iloc[0])
        # A unit alone does not make a result of it: `size_mb` and `timeout_ms` are parameters.
        is_reading = (c.is_precise or c.kind) and (_is_apart(c) or not c.is_numeric)
        if not (c in found or is_remark or is_own or is_reading or _is_statistic(c)):
            doubtful.append(c)
    if doubtful:
        name = quoted(doubtful[0].heading)
        raise InputError(
            f"the column {name} is ambiguous, since the two sides have other values in it. If it "
            f"tells cases apart, give --parameter {name}; if not, --ignore {name}"
        )
    return sorted(found, key=lambda c: c.at)


def labels(columns: Sequence[Column], rows: pd.DataFrame) -> list[Column]:
    """Of a wide table, whose rows are its cases: the columns that are not just more results."""
    results = [c for c in columns if c.is_precise or c.kind or not c.heading]
    if not any(c.counts_repeats for c in columns):
        results = [c for c in columns if c.is_numeric and c.at > rows["at"].min()] + results
    spare = _spare(columns, list(dict.fromkeys(results[::-1])), rows["side"])
    return [c for c in columns if c not in spare]


def _quantity(column: Column) -> tuple[str, ...]:
    """Such as ("gpu",) for "gpu_median_ms". Empty for the plain time."""
    return tuple(word for word in without_units(column.heading) if word not in FILLERS)


def _is_statistic(column: Column) -> bool:
    """Such as "mean" or "std_ms", whose rounded values are often on both sides."""
    said = without_units(column.heading)
    known = (
        word in FILLERS or _SPREAD.fullmatch(word) or _EXTREME.fullmatch(word) for word in said
    )
    return bool((column.is_precise or column.kind) and said and all(known))


def _is_apart(column: Column) -> bool:
    return column.shared < 0.5 if column.is_numeric else not column.shared


def _spare(columns: Sequence[Column], tried: Sequence[Column], side: pd.Series) -> list[Column]:
    """Those that can be left out, one after another, before two rows of a side look alike."""
    rows, spare = sum(c.hashes for c in columns) + side.to_numpy("uint64"), []
    for column in tried:
        if len(pd.unique(rows - column.hashes)) == len(pd.unique(rows)):
            rows = rows - column.hashes
            spare.append(column)
    return spare
