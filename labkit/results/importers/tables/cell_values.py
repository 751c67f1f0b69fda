"""The measured cells as numbers, in one unit, and then as results."""

import math
import re
import statistics
from collections.abc import Sequence

import pandas as pd

from labkit.errors import InputError
from labkit.results.importers.tables.column_roles import LEAST_SAMPLES
from labkit.results.importers.tables.measurements import FAILED, PASSED, Measurement
from labkit.results.importers.tables.quantities import (
    Unit,
    decimal_mark,
    number,
    split,
    unit_in,
    units_in,
)
from labkit.results.result_rows import Row
from labkit.text_files import quoted

_SANE = 1e-30, 1e30  # so that no ratio or sum overflows


def kind_in(titles: str) -> str:
    """What the titles say is measured. The "3 TB/s" of a card is about something else."""
    plain = re.sub(r"(?i)\b\d[\d.,]* ?[^\s,;)]+|speed.?up", " ", titles)
    units = [unit for unit in units_in(plain) if unit.kind != "size"]
    if "rate" not in (kinds := {unit.kind for unit in units}):
        return "".join(kinds)
    if len(kinds) == 1 and (any(unit.name for unit in units) or "better" in plain.lower()):
        return "rate"
    raise InputError(
        f"the title {quoted(titles)} is ambiguous, and the values name no unit. Give --better "
        "lower for times, or --better higher for rates"
    )


def with_values(
    rows: pd.DataFrame, delimiter: str, mark: str | None
) -> tuple[list[Measurement], Unit]:
    """Adds `value`, which is NaN for a failure. Also gives one of the units."""

    def place(row: Measurement) -> str:
        return f"line {row['line']}, column {quoted(row['heading'])}: {quoted(row['cell'])}"

    records, written = rows.to_dict("records"), dict[tuple[int, Unit], str]()
    if (mark := mark or decimal_mark(rows["cell"], delimiter)) is None:
        row = next(row for row in records if re.search(r"\d[.,]\d", row["cell"]))
        raise InputError(f"{place(row)} is ambiguous. Give its mark: --decimal . or --decimal ,")
    for row in records:
        row["value"], row["unit"] = _in_unit(row["cell"], mark, row["unit"])
        if row["value"] > 0 and (row["side"], row["unit"]) not in written:
            written[row["side"], row["unit"]] = f"{place(row)} has {row['unit'].name or 'none'}"
        is_garbled = math.isnan(row["value"]) and re.search(r"\d", row["cell"])
        if is_garbled and not FAILED.match(row["cell"]):  # as "OOM at 80 GB" does
            raise InputError(f"{place(row)} is not a time or a rate, such as 12{mark}5 ms")
        headed = unit_in(row["floor_heading"]) if row["floor"] else Unit()
        row["floor"] = _in_unit(row["floor"], mark, headed if headed.name else row["unit"])[0]
        for fact in ("clock", "bytes"):
            row[fact] = _in_unit(row[fact].lower().removesuffix("mhz").strip(), mark, Unit())[0]
    kinds = {(unit.kind, bool(unit.name)): text for (_, unit), text in written.items()}
    old, new = ({unit.base for side, unit in written if side == each} for each in (0, 1))
    if len(kinds) > 1 or (old and new and not old & new):
        first, *_, last = (kinds if len(kinds) > 1 else written).values()
        raise InputError(f"the unit is ambiguous ({first}; {last}). Give both sides one unit")
    return records, next((unit for _, unit in written), Unit())


def result(rows: Sequence[Measurement], kind: str) -> Row:
    """One side of one case, from its repeats."""
    if not (rows := [row for row in rows if row["cell"]]):
        return {}
    first, values = rows[0], [row["value"] for row in rows]
    unit, median = first["unit"], statistics.median(values)
    has_unit = kind == unit.kind == "time" and bool(unit.name)
    found = {"device": first["device"], "has_unit": has_unit, "median_s": math.nan}
    failures = [row["status"] for row in rows if not PASSED.fullmatch(row["status"])]
    if failures := failures + [row["cell"] for row in rows if math.isnan(row["value"])]:
        return found | {"status": quoted(failures[0])}
    if not all(_SANE[0] < value < _SANE[1] for value in values):
        return found
    found |= {"n": len(values), "clocks": [first["clock"]], "clock_unit": "MHz"}
    if kind == "rate":  # the time of one unit of work, so that ratios come out as for times
        found |= {"rate": median, "rate_text": f"{median / unit.scale:.4g} {unit.name}".strip()}
        median, values = 1 / median, [1 / value for value in values]
    else:
        figures = {"floor_s": first["floor"], "bytes": first["bytes"]}
        found |= {name: figure for name, figure in figures.items() if figure > 0}
    if len(values) >= LEAST_SAMPLES and len(set(values)) > 1:
        found |= {"samples_s": values, "rounds": list(range(len(values)))}
    return found | {"median_s": median}


def _in_unit(cell: str, mark: str, unit: Unit) -> tuple[float, Unit]:
    """In seconds or per second, by the cell's own unit if it has one."""
    if not cell or not (found := split(cell)):
        return math.nan, unit
    unit = found[1] if found[1].name else unit
    return number(found[0], mark) * unit.scale, unit
