"""Where the two sides are in a sheet: its header, its titles, and its rows of data."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from labkit.errors import InputError
from labkit.results.importers.tables.quantities import (
    as_unit,
    is_number,
    normalized,
    unit_in,
    without_units,
    words,
)
from labkit.results.importers.tables.sheet_reader import Sheet
from labkit.text_files import quoted

MOST_TITLE_LINES = 50
# Statistics of one quantity, by preference, and other words that do not name a quantity.
STATISTICS = ({"median", "med", "p50", "50"}, {"mean", "avg", "average"})
FILLERS = {"value", "samples", "in", "per", "call", "iter"}.union(*STATISTICS)
_MOST_LISTED = 12


class NamesNotFound(InputError):
    """The two names are nowhere in this reading of the file."""


class Layout(NamedTuple):
    header: list[str]  # with any row of units
    body: pd.DataFrame  # its last column has no heading, and holds the title over each row
    titles: str
    columns: list[int]  # a wide table's two sides, or those of a long one that have both names
    is_wide: bool


def locate(sheet: Sheet, names: Sequence[str], time: str | None, ignore: Sequence[str]) -> Layout:
    cells = sheet.cells
    if cells.empty:
        raise NamesNotFound("it is empty: it has no rows")
    tops = cells.iloc[: MOST_TITLE_LINES if sheet.has_titles else 1].to_numpy().tolist()
    wanted = set(map(normalized, names))
    found = [wanted & set(map(normalized, set(cells[at]))) for at in cells]
    columns = [at for at, each in enumerate(found) if each == wanted]
    for at, top in enumerate(tops):
        if any(map(is_number, names)) and any(_heads(above, top) for above in tops[:at]):
            break  # names such as 1 and 2 turn up in any row of data
        wide = [column for name in names if (column := find(top, name)) is not None]
        if len(set(wide)) == 2 and any(map(is_number, cells.iloc[at + 1 :, wide[0]])):
            # A long table may have parameters a and b, and a wide one a column of winners.
            rivals = set(columns) - {*wide, *(find(top, name) for name in ignore)}
            if not rivals or unit_in(top[wide[0]]).name:
                return _below(sheet, at, wide, is_wide=True)
            if time or any(unit_in(text).kind in ("time", "rate") for text in top):
                break
            raise InputError(
                "the names are ambiguous: they are columns, and also in "
                f"{quoted(top[min(rivals)])}. Give --ignore for that, or --time for the times"
            )

    if not columns:
        top = max(tops, key=lambda line: sum(map(bool, line)))
        missing = [name for name in names if find(top, name) is None]
        if len(missing) > 1 and any(found):
            at = found.index(max(found, key=len))
            absent, others = quoted(*wanted - found[at]), cells[at][cells[at] != top[at]].unique()
            raise NamesNotFound(f"it has no variant {absent}; it has {short_list(others)}")
        if not (which := " or ".join(map(quoted, missing))):
            raise NamesNotFound(f"the column {quoted(names[0])} holds no numbers of its own")
        raise NamesNotFound(
            f"it has no column or variant {which}; its columns are {short_list(top)}"
        )

    # The header is the nearest full line above that is neither data nor units.
    rows = cells.iloc[cells[columns[0]].map(normalized).isin(wanted).argmax() :]
    above = tops[: len(cells) - len(rows)]
    if not (full := [at for at, top in enumerate(above) if _heads(top, rows.iloc[0].tolist())]):
        raise InputError(f"no header above line {rows.index[0]} names all of its columns")

    def is_data(line: list[str]) -> bool:
        others = rows[(rows != line).any(axis=1)]
        return any(map(is_number, line)) or ((others == line) & (others != "")).any(axis=None)

    headers = [at for at in full if not is_data(tops[at])] or full[:1]
    has_units = len(headers) > 1 and _is_units(tops[headers[-1]])
    return _below(sheet, headers[-2 if has_units else -1], columns, is_wide=False)


def find(header: Sequence[str], name: str) -> int | None:
    """The column that `name` means, as "before" means "Before (µs)"."""
    spellings: list[tuple[Any, Callable[[str], Any]]] = [
        (name, str),
        (normalized(name), normalized),
        (
            normalized(name),
            lambda text: re.sub(r"\s*([(\[][^(\[]*|/\s*.?s)$", "", normalized(text)),
        ),
        (words(name), words),
        (words(name), without_units),
        (words(name), lambda text: [word for word in without_units(text) if word not in FILLERS]),
    ]
    for wanted, spelt in spellings:
        if len(found := [at for at, text in enumerate(header) if spelt(text) == wanted]) > 1:
            listing = short_list(header[at] for at in found)
            raise InputError(f"{quoted(name)} is ambiguous among {listing}: give a whole heading")
        if found and wanted:
            return found[0]
    return None


def column_named(header: Sequence[str], name: str) -> int:
    if (column := find(header, name)) is None:
        raise InputError(f"there is no column {quoted(name)}; there are {short_list(header)}")
    return column


def short_list(names: Iterable[str]) -> str:
    texts = [quoted(name) for name in names if name]
    return ", ".join(texts[:_MOST_LISTED]) + (", …" if len(texts) > _MOST_LISTED else "")


def _heads(line: list[str], row: list[str]) -> bool:
    """Whether it has a heading over each cell of the row. A leading index needs none."""
    named = [at for at, cell in enumerate(line) if cell]
    return len(named) > 1 and all(line[at] or not row[at] for at in range(named[0], len(row)))


def _is_units(line: list[str]) -> bool:
    return not any(map(is_number, line)) and any(map(as_unit, line))


def _below(sheet: Sheet, at: int, columns: list[int], *, is_wide: bool) -> Layout:
    titles, top, body = sheet.cells.iloc[:at], sheet.cells.iloc[at], sheet.cells.iloc[at + 1 :]
    header = top.tolist()[: max(top[top != ""].index) + 1]
    if sheet.has_titles and _is_units(units := body.iloc[0].tolist()):
        body = body.iloc[1:]
        for column, unit in enumerate(map(unit_in, units[: len(header)])):
            if unit.name:
                header[column] += f" ({unit.name})"
    body = body[(body[columns] != top[columns]).any(axis=1)]  # the header may come again
    # A title between the rows is a line of one cell, or a comment.
    is_alone = ((body != "").sum(axis=1) == 1) & (body[columns] == "").all(axis=1)
    is_title = (is_alone | body[0].str.match("# |```")) & sheet.has_titles
    between = ["".join(row) for row in body[is_title].to_numpy()]
    section = pd.Series(between, body.index[is_title], object).reindex(body.index).ffill()
    body = body[~is_title]
    if (beyond := (body.iloc[:, len(header) :] != "").any(axis=1)).any():
        raise InputError(
            f"line {beyond.idxmax()} has more cells than the header's {len(header)}. If it has "
            "decimal commas or commas in names, quote them, or save it with semicolons"
        )
    body = body.iloc[:, : len(header)].copy()
    body[len(header)] = section.where(section.notna(), "")
    text = " ".join(filter(None, [sheet.name, *titles.to_numpy().ravel(), *between]))
    return Layout([*header, ""], body, text, columns, is_wide)
