"""Anyone's table of times or rates as pairs of results."""

import re
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from labkit.errors import InputError
from labkit.results.compare.verdict import Pair
from labkit.results.importers.tables import cell_values, column_roles, measurements
from labkit.results.importers.tables.column_roles import Column
from labkit.results.importers.tables.layout import NamesNotFound, column_named, locate, short_list
from labkit.results.importers.tables.measurements import Measurement
from labkit.results.importers.tables.quantities import normalized, samples
from labkit.results.importers.tables.sheet_reader import Sheet
from labkit.results.result_rows import Row
from labkit.text_files import quoted

_SETTING = re.compile(r'\b([A-Za-z_]\w{0,40})=("[^"]{0,200}"|\[[^\]]{0,200}\]|[^\s,;/\]]+)')
KINDS = {"lower": "time", "higher": "rate"}  # by which is better


class Options(NamedTuple):
    """What settles a table that has two readings."""

    time: str | None
    decimal: str | None
    better: str | None
    sheet: str | None
    parameters: Sequence[str]
    ignore: Sequence[str]


class ParsedTable(NamedTuple):
    pairs: list[Pair]
    method: str  # how the table was read, in words
    warnings: Sequence[str] = ()


def read(sheets: Iterable[Sheet], names: Sequence[str], options: Options) -> ParsedTable:
    readings, failures = {}, []
    for sheet in sheets:
        if options.sheet is None or normalized(options.sheet) == normalized(sheet.name):
            try:
                readings[sheet.name] = _read(sheet, names, options)
            except InputError as error:
                if sheet.name and not isinstance(error, NamesNotFound):
                    raise InputError(f"sheet {quoted(sheet.name)}: {error}") from None
                failures.append(error)
        if "" in readings:
            break
    if len(readings) > 1:
        raise InputError(
            f"the sheets {short_list(readings)} all have both names: choose with --sheet"
        )
    if not readings:
        failures.append(NamesNotFound(f"it has no sheet {quoted(options.sheet)}"))
        raise min(failures, key=lambda error: isinstance(error, NamesNotFound))
    return readings.popitem()[1]


def settings_in(name: str) -> Row:
    """From a case's name, such as "dtype=bf16,n=64"."""
    return {key: _typed(value.strip('"')) for key, value in _SETTING.findall(name)}


def _read(sheet: Sheet, names: Sequence[str], options: Options) -> ParsedTable:
    header, body, titles, _, is_wide = layout = locate(sheet, names, options.time, options.ignore)
    given = {column_named(header, name) for name in options.parameters}
    ignored = {column_named(header, name) for name in options.ignore}
    rows, taken = measurements.measurements(layout, names, options.time, given | ignored)
    rows, warnings = measurements.comparable(rows, [at for at in body if at not in taken])

    columns = column_roles.columns(header, rows, (taken | ignored) - given)
    columns = [c for c in columns if c.at in given or not c.is_index]
    counters = [c for c in columns if c.counts_repeats and c.at not in given]
    if is_wide:
        keys = [c for c in column_roles.labels(columns, rows) if c not in counters]
    else:
        facts = measurements.fact_columns(header, rows).values()
        keys = column_roles.parameters(
            [c for c in columns if c not in counters], rows, given, facts
        )
    for column in columns:
        rows[column.at] = column.cells
    rows = rows.assign(cell=rows["cell"].map(samples)).explode("cell")
    records, unit = cell_values.with_values(rows, sheet.delimiter, options.decimal)
    marks = ".," if sheet.delimiter in (";", "\t") else ","
    if not options.decimal and rows["cell"].str.fullmatch(rf"[1-9]\d?\d?[{marks}]\d{{3}}").all():
        warnings.append("The ratios hold with either decimal mark. For the values, give --decimal.")
    kind = KINDS.get(str(options.better)) or unit.kind or cell_values.kind_in(titles)
    if kind == "size":
        raise InputError(f"{unit.name} is no time or rate: give --better lower or --better higher")

    cases: dict[object, tuple[list[Measurement], list[Measurement]]] = defaultdict(lambda: ([], []))
    for row in records:
        key = ("" if is_wide else row["unit"].base, *(row[c.at] for c in keys))
        sides = cases[row["line"] if is_wide and not (counters or ignored) else key]
        sides[row["side"]].append(row)
    varying = [c for c in keys if len(c.values) > 1]
    pairs = [
        _pair(*each, kind, varying or keys, columns if is_wide else keys) for each in cases.values()
    ]
    method = _method(rows["heading"].unique(), kind, varying, [c for c in columns if c not in keys])
    if not any(pair.old and pair.new for pair in pairs):
        raise InputError(f"no case has both sides. {method} --ignore leaves a column out")
    if 0 < len(repeated := [pair.name for pair in pairs if pair.old.get("n", 1) > 1]) < len(pairs):
        warnings.append(
            f"Only some cases repeat, and count by their median: {short_list(repeated)}."
        )
    return ParsedTable(pairs, method, warnings)


def _pair(
    above: list[Measurement],
    below: list[Measurement],
    kind: str,
    named: list[Column],
    settings: list[Column],
) -> Pair:
    first, old, new = (
        (above or below)[0],
        cell_values.result(above, kind),
        cell_values.result(below, kind),
    )
    if old.get("n") == new.get("n") == len({row["line"] for row in above + below}):
        old["measurement"] = new["measurement"] = uuid.uuid4().hex  # repeats that shared a line
    parts = []
    for heading, cell in ((c.heading, first[c.at]) for c in named if first[c.at]):
        # Words speak for themselves, and numbers need their heading.
        is_bare = heading.lower() in ("", "case") or not re.match(r"[(\[]*-?\.?\d", cell)
        parts.append(cell if is_bare else f"{heading}={cell}")
    name = " · ".join(parts) or f"line {first['line']}"
    params = {c.heading or "case": _typed(first[c.at]) for c in settings if first[c.at]}
    params = settings_in(" ".join(map(str, params.values()))) | params
    return Pair({"case": name}, name, params, old, new)


def _method(measured: Iterable[str], kind: str, keys: list[Column], others: list[Column]) -> str:
    direction = "rates: higher" if kind == "rate" else "times: lower"
    parts = [f"Read {short_list(measured)} as {direction} is better."]
    if not kind:
        parts.append("No unit says so; for rates, give --better higher.")
    for what, columns in (("Parameters", keys), ("Not parameters", others)):
        if headings := short_list(column.heading for column in columns):
            parts.append(f"{what}: {headings}.")
    return " ".join(parts)


def _typed(cell: str) -> int | str:
    return int(cell) if re.fullmatch(r"[0-9]{1,18}", cell) else cell
