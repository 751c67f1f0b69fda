"""Which line of anyone's table is its header, and what each column holds."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from labkit._errors import InputError
from labkit._text import quoted
from labkit.results._cells import UNITS_S, folded, is_time, unit_in, words
from labkit.results._sheet import Line, Sheet

_MOST_TITLE_LINES = 50
_MOST_LISTED = 12
# By preference, where a long table has several.
_TIME_WORDS = (
    {"samples", "times", "timings"},
    {"median", "p50", "med"},
    {"mean", "avg", "average"},
    {"time", "latency", "duration", "runtime", "elapsed", "timing", "value"},
)
_FILLERS = set[str]().union(*_TIME_WORDS, UNITS_S, {"in", "per", "call", "iter"}) - {"min"}
_RATE = re.compile(
    r"(flop|op|it|iter|item|b|byte|token|tok|img|image|sample)s?[/_ ](per.)?s(ec)?\b"
)
_RATE_WORDS = {"throughput", "fps", "qps", "bandwidth", "gbps", "flops", "gflops", "tflops"}
_RATIO_WORDS = {"speedup", "speed", "ratio", "gain", "improvement", "change", "delta", "diff"}
_SPREAD_WORDS = {"std", "stdev", "stddev", "sd", "var", "variance", "cv", "iqr", "mad", "noise"}
_OTHER_RESULTS = {
    "min", "max", "low", "high", "error", "err", "memory", "mem", "peak", "verdict", "reason",
    "note", "notes", "comment", "comments", "date", "timestamp", "commit", "floor", "roofline",
    "status", "unit", "units", "clock", "clocks", "mhz", "warnings", "measurement", "rounds",
}  # fmt: skip
_REPEAT_WORDS = {"run", "repeat", "rep", "repetition", "trial", "round", "iteration", "sample"}
_RESULTS = set[str]().union(*_TIME_WORDS, _RATE_WORDS, _RATIO_WORDS, _SPREAD_WORDS, _OTHER_RESULTS)


class Unnamed(InputError):
    """The two names are nowhere in this reading of the file."""


class Layout(NamedTuple):
    header: list[str]
    lines: list[Line]  # below it
    # In a wide table, each side's column. In a long one, the column of names, and each side's name.
    wide: tuple[int, int] | None = None
    variant: int = 0
    names: tuple[str, str] = ("", "")


def locate(sheet: Sheet, baseline: str, candidate: str) -> Layout:
    lines = sheet.lines
    for at, line in enumerate(lines[:_MOST_TITLE_LINES]):
        header = list(map(str, line.cells))
        old, new = (find(header, name) for name in (baseline, candidate))
        if old is not None and new is not None and _holds_times(lines[at + 1 :], old):
            if old == new:
                raise InputError(f"the baseline and the candidate are both {quoted(header[old])}")
            for column in (old, new):
                _refuse_rate(header[column])
            return Layout(header, lines[at + 1 :], wide=(old, new))

    values: dict[int, dict[str, int]] = collections.defaultdict(dict)  # and where each is first
    for at, line in enumerate(lines):
        for column, cell in enumerate(line.cells):
            values[column].setdefault(str(cell), at)
    for column, seen in values.items():
        names = [_among(seen, name) for name in (baseline, candidate)]
        if names[0] is not None and names[1] is not None:
            first = min(seen[names[0]], seen[names[1]])
            at = _header_above(lines, first, column)
            header = list(map(str, lines[at].cells))
            return Layout(header, lines[at + 1 :], variant=column, names=(names[0], names[1]))
    raise Unnamed(_what_there_is(lines, values, baseline, candidate))


def with_units(layout: Layout) -> Layout:
    """A row of units beneath the header belongs to it."""
    cells = [folded(cell).strip("()[]") for cell in layout.lines[0].cells]
    if any(map(is_time, cells)) or not any(cell in UNITS_S for cell in cells):
        return layout
    header = [
        f"{text} ({unit})" if unit in UNITS_S and not unit_in(text) else text
        for text, unit in zip(layout.header, cells + [""] * len(layout.header), strict=False)
    ]
    return layout._replace(header=header, lines=layout.lines[1:])


def find(header: Sequence[str], name: str) -> int | None:
    """The column that `name` means, as "before" means "Before (µs)"."""

    def bare(text: str, dropped: Iterable[str]) -> object:
        return [word for word in words(text) if word not in dropped] or text

    for key in (str, folded, words, lambda t: bare(t, UNITS_S), lambda t: bare(t, _FILLERS)):
        wanted = key(str(name))
        found = [at for at, text in enumerate(header) if wanted and key(text) == wanted]
        if len(found) > 1:
            listing = _listed(header[at] for at in found)
            raise InputError(f"{quoted(name)} is ambiguous: it fits the columns {listing}")
        if found:
            return found[0]
    return None


def time_column(layout: Layout, name: str | None) -> int:
    """Of a long table."""
    header, fix = layout.header, "name it with --time"
    if name is not None:
        if (column := find(header, name)) is None:
            raise InputError(f"there is no column {quoted(name)}; there are {_listed(header)}")
        _refuse_rate(header[column])
        return column
    ranks = {}
    for column, text in enumerate(header):
        found = set(words(text))
        if column == layout.variant or _is_rate(text) or not _holds_times(layout.lines, column):
            continue
        if found & (_RATIO_WORDS | _SPREAD_WORDS | _OTHER_RESULTS - {"min", "clock"}):
            continue
        lists = any(isinstance(cell, list) for cell in _cells(layout.lines, column))
        timed = unit_in(text) or any(
            is_time(c, with_unit=True) for c in _cells(layout.lines, column)
        )
        fits = [rank for rank, kind in enumerate(_TIME_WORDS) if found & kind]
        fits = [rank for rank in fits if rank or lists or "samples" not in found]
        if fits or timed:
            ranks[column] = min(fits, default=len(_TIME_WORDS) + ("min" in found))
    best = [column for column, rank in ranks.items() if rank == min(ranks.values())]
    if not best:
        raise InputError(
            f"the table has no column 'median_s' or other column of times among "
            f"{_listed(header)}: {fix}"
        )
    if len(best) > 1:
        listing = _listed(header[column] for column in best)
        raise InputError(f"the column of times is ambiguous among {listing}: {fix}")
    return best[0]


def is_result(heading: str) -> bool:
    """Whether a column holds what was measured, and not what the case was."""
    found = words(heading)
    return bool(unit_in(heading) or _is_rate(heading) or _RESULTS & set(found) or "%" in heading)


def is_repeat(heading: str) -> bool:
    found = set(words(heading))
    return bool(found & _REPEAT_WORDS) and found <= _REPEAT_WORDS | {"id", "no", "number", "index"}


def _is_rate(heading: str) -> bool:
    return bool(_RATE.search(folded(heading)) or _RATE_WORDS & set(words(heading)))


def _refuse_rate(heading: str) -> None:
    if _is_rate(heading) or "speedup" in "".join(words(heading)):
        raise InputError(
            f"{quoted(heading)} is a rate or a ratio, where more is better: give times"
        )


def _cells(lines: Sequence[Line], column: int) -> Iterable[Any]:
    return (line.cells[column] for line in lines if column < len(line.cells))


def _holds_times(lines: Sequence[Line], column: int) -> bool:
    return any(map(is_time, _cells(lines, column)))


def _among(values: Iterable[str], name: str) -> str | None:
    if str(name) in values:
        return str(name)
    wanted = folded(name)
    return next((value for value in values if wanted and folded(value) == wanted), None)


def _header_above(lines: Sequence[Line], first: int, column: int) -> int:
    """The first line that is as full as a row of data, and is not one."""
    filled = [at for at, cell in enumerate(lines[first].cells) if cell != ""]
    for at, line in enumerate(lines[: min(first, _MOST_TITLE_LINES)]):
        named = {place for place, cell in enumerate(line.cells) if cell != ""}
        if set(filled) - named <= {0} and len(named) > 1 and not all(
            is_time(cell) for place, cell in enumerate(line.cells) if place in named - {column}
        ) and not (at + 1 < first and _is_title(line, lines[at + 1])):  # fmt: skip
            return at
    raise InputError(f"no header above {lines[first].place} names all of its columns")


def _is_title(line: Line, below: Line) -> bool:
    """A full line is still a title if a fuller or equal line of plain words follows it."""
    texts = [cell for cell in below.cells if cell != ""]
    wordy = not any(map(is_time, texts)) and any(is_result(str(cell)) for cell in texts)
    return wordy and len(texts) >= sum(cell != "" for cell in line.cells)


def _what_there_is(
    lines: Sequence[Line], values: dict[int, dict[str, int]], baseline: str, candidate: str
) -> str:
    if not lines:
        return "it has no rows"
    header = max(lines[:_MOST_TITLE_LINES], key=lambda line: sum(cell != "" for cell in line.cells))
    headings = list(map(str, header.cells))
    missing = [name for name in (baseline, candidate) if find(headings, name) is None]
    if not missing:
        return f"the column {quoted(baseline)} holds no times"
    for seen in values.values():
        absent = [name for name in missing if _among(seen, name) is None]
        if len(absent) == 1 < len(missing):
            others = _listed(value for value in seen if value not in headings)
            return f"it has no variant {quoted(absent[0])}; it has {others}"
    names = " or ".join(map(quoted, missing))
    return f"it has no column or variant {names}; its columns are {_listed(headings)}"


def _listed(names: Iterable[str]) -> str:
    texts = [quoted(name) for name in names if name]
    return ", ".join(texts[:_MOST_LISTED]) + ", …" * (len(texts) > _MOST_LISTED)
