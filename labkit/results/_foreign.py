"""Anyone's table of timings as pairs of results.

A wide table has a column for each variant. A long one has a column that names the variant.
"""

import collections
import math
import re
import statistics
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from labkit._errors import InputError
from labkit._text import quoted
from labkit.results import _columns
from labkit.results._cases import Case
from labkit.results._cells import UNITS_S, Reader, folded, is_time, unit_in, words
from labkit.results._columns import Layout
from labkit.results._rows import Row
from labkit.results._sheet import Line, Sheet, check_size
from labkit.results._verdict import Pair

_LEAST_SAMPLES = 3  # fewer are more likely a line pasted twice
_SANE_S = 1e-30, 1e30  # so that no ratio or sum overflows
_SETTING = re.compile(r'\b([A-Za-z_]\w{0,40})=("[^"]{0,200}"|\[[^\]]{0,200}\]|[^\s,;/\]]+)')
_NUMERIC = re.compile(r"[(\[]*-?\.?\d")
_TOTALS = re.compile(
    r"(grand |sub|overall )?(totals?|sum|mean|average|avg|median|overall|summe|gesamt|mittelwert"
    r"|(geo|geometric |arithmetic )[ -]?mean)( speed-?up)?:?"
)
_GOOD = {"", "ok", "pass", "passed", "success", "successful", "done", "true", "yes", "completed"}
_FACTS = {
    "device": {"device", "gpu", "card", "hardware"},
    "clock": {"clock", "mhz", "freq", "frequency"},
    "floor": {"floor", "roofline"},
    "status": {"status"},
    "unit": {"unit", "units"},
    "bytes": {"bytes"},
}
_FACT_FILLERS = {"name", "model", "sm", "gpu", "core", "time", "moved", "total", *UNITS_S}
_INDEX_NAMES = ("", "#", "index", "id", "unnamed: 0", "no", "no.", "nr", "row")
_OWN_COLUMNS = ("case", "variant", "median_s", "suite", "status", "device", "floor_s")


class _Entry(NamedTuple):
    """One side's cell in one line."""

    line: Line
    side: int
    column: int
    facts: dict[str, int]  # the columns that hold its device, clock and so on


def pairs(
    sheets: Iterable[Sheet], baseline: str, candidate: str, time: str | None, decimal: str | None
) -> tuple[list[Pair], list[str]]:
    """Also gives warnings about the reading."""
    sheet, layout = _located(sheets, baseline, candidate)
    header = layout.header
    # A row of labkit's own has many results beside the time, and a rerun replaces it.
    own = {"measurement", "case", "variant", "median_s"} <= set(header)
    if own:
        header = [text if text in _OWN_COLUMNS else "note" for text in header]
        layout = layout._replace(header=header)
    if layout.wide and time is not None:
        raise InputError("--time is for a long table, but here each side has its own column")
    times = layout.wide or (_columns.time_column(layout, time),) * 2
    lines, notes = _data_lines(layout, times)
    entries = _entries(layout, lines, times, (baseline, candidate))
    keys = _case_columns(layout, entries, times)

    repeats = not layout.wide or any(map(_columns.is_repeat, header))
    groups: dict[object, list[_Entry]] = collections.defaultdict(list)
    for entry in entries:
        key = tuple(_plain(entry.line.cells[column]) for column in keys)
        groups[key if repeats else entry.line.place].append(entry)
    cells = [cell for entry in entries for cell in _samples(entry.line.cells[entry.column])]
    reading = _Reading(header, Reader(cells, sheet.delimiter, decimal))
    varying = [at for at in keys if len({_plain(e.line.cells[at]) for e in entries}) > 1]
    found = []
    for group in groups.values():
        line = group[0].line
        params = {
            header[at] or "case": _value(line.cells[at]) for at in keys if line.cells[at] != ""
        }
        name = _name(header, line, varying or keys) or line.place
        params = settings_in(" ".join(v for v in params.values() if isinstance(v, str))) | params
        sides = [[entry for entry in group if entry.side == side] for side in (0, 1)]
        rows = [reading.result(side[-1:] if own else side) for side in sides]
        if layout.wide and len(group) > 2 and all(row.get("n") == len(group) // 2 for row in rows):
            measurement = uuid.uuid4().hex  # repeats that share a line ran side by side
            rows = [row | {"measurement": measurement} for row in rows]
        found.append(Pair({"case": name}, name, params, rows[0], rows[1]))
    if not any(pair.old and pair.new for pair in found):
        columns = ", ".join(quoted(header[column]) for column in keys)
        raise InputError(f"no case has both sides. Cases are told apart by the columns {columns}")
    return found, [*notes, *reading.notes(), *_uneven_repeats(found)]


def parameters(headings: Sequence[Any], taken: Sequence[str]) -> list[Any]:
    return [name for name in headings if name not in taken and not _columns.is_result(str(name))]


def settings_in(name: str) -> Case:
    """From a case's name, such as "dtype=bf16,n=64"."""
    return {key: _value(value.strip('"')) for key, value in _SETTING.findall(name)}


def _located(sheets: Iterable[Sheet], baseline: str, candidate: str) -> tuple[Sheet, Layout]:
    failure = None
    for sheet in sheets:
        try:
            return sheet, _columns.with_units(_columns.locate(sheet, baseline, candidate))
        except _columns.Unnamed as error:
            failure = failure or error
    assert failure is not None
    raise failure


def _data_lines(layout: Layout, times: tuple[int, int]) -> tuple[list[Line], list[str]]:
    """Each as wide as the header. Comments, rules, repeated headers and totals are no cases."""
    width, lines, totals = len(layout.header), [], []
    check_size(len(layout.lines), width, len(layout.lines) * width)  # short lines are filled up
    top = [folded(text) for text in layout.header]
    for line in layout.lines:
        cells = (line.cells + [""] * width)[:width]
        texts = [folded(c) for at, c in enumerate(cells) if c != "" and at not in times]
        timed = any(is_time(cells[at]) for at in times)
        if cells[times[0]] != "" and folded(cells[times[0]]) == top[times[0]]:
            continue
        if not "".join(map(str, line.cells)).strip("-–—="):
            continue
        if not timed and (len(line.cells) == 1 or (texts and texts[0].startswith("#"))):
            continue
        if any(cell != "" for cell in line.cells[width:]):
            raise InputError(
                f"{line.place} has more cells than the header's {width}. If it has decimal commas "
                "or commas in names, quote them, or save it with semicolons"
            )
        labels = [text for text in texts if not is_time(text) and text not in ("-", "–", "all")]
        if texts and _TOTALS.fullmatch(texts[0]) and len(labels) <= 1 + (not layout.wide):
            totals.append(Line(line.place, cells))
        else:
            lines.append(Line(line.place, cells))
    # "sum" and "mean" are operators too. A total comes after the cases that it sums.
    order = {line.place: at for at, line in enumerate(layout.lines)}
    last = max((order[line.place] for line in lines if is_time(line.cells[times[0]])), default=1e9)
    lines += [line for line in totals if order[line.place] < last]
    notes = [
        f"Left out {line.place}, {quoted(next(c for c in line.cells if c != ''))}, as a summary."
        for line in totals
        if order[line.place] > last and any(is_time(line.cells[at]) for at in times)
    ]
    return sorted(lines, key=lambda line: order[line.place]), notes[:3]


def _entries(
    layout: Layout, lines: list[Line], times: tuple[int, int], names: tuple[str, str]
) -> list[_Entry]:
    facts = [_fact_columns(layout.header, name if layout.wide else "") for name in names]
    if layout.wide:
        return [_Entry(line, side, times[side], facts[side]) for line in lines for side in (0, 1)]
    exact = folded(layout.names[0]) == folded(layout.names[1])  # they differ only in letter case
    same = str if exact else folded
    return [
        _Entry(line, side, times[side], facts[side])
        for line in lines
        for side in (0, 1)
        if same(line.cells[layout.variant]) == same(layout.names[side])
    ]


def _fact_columns(header: list[str], side: str) -> dict[str, int]:
    """Such as `device`, or for the side "before" also `before_device`, which wins."""
    own, found = set(words(side)) - set(UNITS_S), {}
    for column, text in sorted(enumerate(header), key=lambda item: len(words(item[1]))):
        rest = set(words(text)) - own
        for fact, names in _FACTS.items():
            timed = fact != "floor" and (unit_in(text) or ("time" in rest and fact != "unit"))
            is_clock = fact == "device" and rest & _FACTS["clock"]
            if rest & names and rest <= names | _FACT_FILLERS and not timed and not is_clock:
                found[fact] = column
    return found


def _case_columns(layout: Layout, entries: list[_Entry], times: tuple[int, int]) -> list[int]:
    header = layout.header
    taken = {*times, *(() if layout.wide else [layout.variant])}
    if not entries:
        raise InputError("it has no rows of times")
    facts = {at: fact for entry in entries[:2] for fact, at in entry.facts.items()}

    def values(column: int, side: int | None = None) -> list[str]:
        return [_plain(e.line.cells[column]) for e in entries if side in (None, e.side)]

    def holds_cases(column: int) -> bool:
        text, cells = header[column], [entry.line.cells[column] for entry in entries]
        if facts.get(column, "device") not in ("device", "bytes") or _columns.is_repeat(text):
            return False
        if _columns.is_result(text) or all(is_time(c, with_unit=True) or c == "" for c in cells):
            return False
        counts = folded(text) in _INDEX_NAMES and all(map(str.isdecimal, values(column)))
        return not counts or len(set(values(column))) < len({e.line.place for e in entries})

    def count(columns: list[int]) -> int:
        return len(set(zip([e.side for e in entries], *map(values, columns), strict=True)))

    keys = [column for column in range(len(header)) if column not in taken and holds_cases(column)]
    for column in [] if layout.wide else keys[::-1]:
        # What differs between the sides, such as a commit, a device or another result, cannot
        # name the case. But it must not be all that tells two cases apart.
        old, new = (set(values(column, side)) for side in (0, 1))
        if 2 * len(old & new) <= min(len(old), len(new)):
            rest = [other for other in keys if other != column]
            if (rest or column in facts) and count(rest) == count(keys):
                keys = rest
    return keys


class _Reading:
    """Turns entries into results, and holds the table to one rule for its units."""

    def __init__(self, header: list[str], reader: Reader) -> None:
        self._header, self._reader = header, reader
        self._first: dict[bool, str] = {}  # the first time with a unit, and the first without

    def result(self, entries: list[_Entry]) -> Row:
        if not entries:
            return {}
        cells, facts = entries[0].line.cells, entries[0].facts
        row: Row = {"device": cells[facts["device"]]} if "device" in facts else {}
        samples, failure = [], ""
        for entry in entries:
            status = entry.line.cells[facts["status"]] if "status" in facts else ""
            for cell in _samples(entry.line.cells[entry.column]):
                time_s = self._seconds(entry, entry.column, cell)
                if folded(status) not in _GOOD or time_s is None:
                    failure = quoted(cell if folded(status) in _GOOD else status)
                else:
                    samples.append(time_s if _SANE_S[0] < time_s < _SANE_S[1] else math.nan)
        if failure == quoted("") and not samples:
            return {}
        if failure and failure != quoted(""):
            return row | {"status": failure, "median_s": math.nan}
        sound = samples and not any(map(math.isnan, samples))
        row |= {"median_s": statistics.median(samples) if sound else math.nan, "n": len(samples)}
        if sound and len(samples) >= _LEAST_SAMPLES and len(set(samples)) > 1:
            row |= {"samples_s": samples, "rounds": list(range(len(samples)))}
        return row | {"has_unit": True in self._first} | self._facts(entries[0])

    def notes(self) -> list[str]:
        return [self._reader.note] if self._reader.note else []

    def _facts(self, entry: _Entry) -> Row:
        row: Row = {}
        for fact in ("floor", "clock", "bytes"):
            if fact not in entry.facts:
                continue
            cell = entry.line.cells[entry.facts[fact]]
            cell = re.sub(r"(?i)\s*[mg]hz$", "", cell) if isinstance(cell, str) else cell
            try:
                number = self._reader.time(cell)
            except InputError:  # it would only have served a warning
                continue
            if number is None:
                continue
            if fact == "floor":
                unit_s = number.unit_s or unit_in(self._header[entry.facts[fact]])
                unit_s = unit_s or self._unit_s(entry, entry.column) or 1.0
                row["floor_s"] = number.value * unit_s
            elif fact == "clock":
                row |= {"clocks": [number.value], "clock_unit": "MHz"}
            else:
                row["bytes"] = number.value
        return row

    def _seconds(self, entry: _Entry, column: int, cell: Any) -> float | None:
        place = f"{entry.line.place}, column {quoted(self._header[column])}"
        try:
            if (time := self._reader.time(cell)) is None:
                return None
            unit_s = time.unit_s or self._unit_s(entry, column)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if time.value > 0:
            self._first.setdefault(unit_s is not None, f"{quoted(cell)} in {place}")
        if len(self._first) > 1:
            raise InputError(
                f"the unit of {self._first[False]} is ambiguous, since {self._first[True]} has "
                "one: put a unit in its header, such as (ms)"
            )
        return time.value * (unit_s or 1.0)

    def _unit_s(self, entry: _Entry, column: int) -> float | None:
        unit = folded(entry.line.cells[entry.facts["unit"]]) if "unit" in entry.facts else ""
        if unit and unit not in UNITS_S:
            raise InputError(f"{quoted(unit)} is not a unit of time, such as ns, us, ms or s")
        return UNITS_S.get(unit) or unit_in(self._header[column])


def _samples(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _value(cell: Any) -> Any:
    if isinstance(cell, str):
        return int(cell) if cell.isascii() and cell.isdecimal() and len(cell) < 19 else cell
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _plain(cell: Any) -> str:
    return folded(_value(cell))


def _name(header: list[str], line: Line, columns: list[int]) -> str:
    """Words speak for themselves, and numbers need their heading."""
    values = [(header[at], _value(line.cells[at])) for at in columns if line.cells[at] != ""]
    return " · ".join(
        f"{key}={value}"
        if key and _NUMERIC.match(str(value)) and key.lower() != "case"
        else str(value)
        for key, value in values
    )


def _uneven_repeats(found: list[Pair]) -> list[str]:
    counts = {pair.name: max(pair.old.get("n", 0), pair.new.get("n", 0)) for pair in found}
    repeated = [name for name, count in counts.items() if count > 1]
    if not repeated or 1 not in counts.values():
        return []
    names = "; ".join(repeated[:4]) + "; …" * (len(repeated) > 4)
    return [f"Only some cases appear more than once, and each counts by its median: {names}."]
