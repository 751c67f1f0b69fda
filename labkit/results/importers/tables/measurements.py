"""A wide or a long table as one row for each measurement."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from labkit.errors import InputError
from labkit.results.importers.tables import column_roles
from labkit.results.importers.tables.layout import Layout, column_named, short_list
from labkit.results.importers.tables.quantities import (
    Unit,
    as_unit,
    is_number,
    normalized,
    split,
    unit_in,
    without_units,
    words,
)
from labkit.text_files import quoted

Measurement = dict[Any, Any]  # a row of `measurements`. The table's own columns go by number.

TOTAL = re.compile(
    r"(grand |sub|overall )?(totals?|average|overall|summe|gesamt|mittelwert"
    r"|(geo|geometric |arithmetic )[ -]?mean|(?P<also_an_op>sum|mean|avg|median))( speed-?up)?:?"
)
PASSED = re.compile(r"(?i)|ok|pass(ed)?|success(ful)?|done|true|yes|completed?|\[[0., ']*\]")
FAILED = re.compile(r"(?is)#|.*(error|fail|wrong|skip|oom|memory|timeout|timed out|crash)")
# The headings that feed the warnings, without a side's name.
_FACTS = {
    "device": r"(device|gpu|card|hardware)( name| model)?",
    "clock": r"(sm |gpu |core )?(clock|freq|frequency|mhz)( mhz)?",
    "floor": r"(floor|roofline)( time)?( .?s)?",
    "bytes": r"(total )?bytes( moved)?",
    "status": r"status|exit codes",
}
_HYPERFINE = {"command", "user", "system"}  # which writes seconds without saying so


def measurements(
    layout: Layout, names: Sequence[str], time: str | None, ruled_out: set[int]
) -> tuple[pd.DataFrame, set[int]]:
    """The table's columns, and `side`, `line`, `at`, `heading`, `cell`, `unit` and the facts.

    Also gives the columns that are used up by those.
    """
    header, body, measured = layout.header, layout.body, layout.columns
    taken = set(measured) if layout.is_wide else set(measured) - ruled_out or set(measured)
    if layout.is_wide and time is not None:
        raise InputError("--time is for a long table, but here each side has its own column")
    if not layout.is_wide and len(taken) > 1:
        both = short_list(header[at] for at in taken)
        raise InputError(f"the columns {both} all have both names: rule one out with --ignore")
    spelt, said = (
        str if normalized(names[0]) == normalized(names[1]) else normalized,
        body[min(taken)],
    )
    parts = [body if layout.is_wide else body[said.map(spelt) == spelt(name)] for name in names]
    rows = pd.concat(part.assign(side=side, line=part.index) for side, part in enumerate(parts))
    if time is not None:
        measured = [column_named(header, time)] * 2
    elif not layout.is_wide:
        measured = [
            column_roles.measured(column_roles.columns(header, rows, taken | ruled_out)).at
        ] * 2
    for side, at in enumerate(measured):
        own, part = names[side] * layout.is_wide, rows[rows["side"] == side]
        # A side's name is no unit, even if it is "vit_s". But its whole heading may be given.
        heading = re.sub(rf"(?i)^{re.escape(own)}(?=.)", "", header[at])
        headed = unit_in(f"s {heading}" if set(header) >= _HYPERFINE else heading)
        units, facts = _unit_columns(header, rows, headed), fact_columns(header, rows, own)
        taken |= {at, facts.get("status", at), *(u for u in units if all(map(as_unit, rows[u])))}
        in_rows = ([as_unit(cell) or unit_in(cell) for cell in row] for row in part[units].values)
        parts[side] = part.assign(
            at=at, heading=header[at], cell=part[at], floor_heading=header[facts.get("floor", at)],
            unit=pd.Series([_surest(each or [headed]) for each in in_rows], part.index, object),
            **{fact: part[facts[fact]] if fact in facts else "" for fact in _FACTS},
        )  # fmt: skip
    return pd.concat(parts).sort_index(kind="stable").reset_index(drop=True), taken


def comparable(rows: pd.DataFrame, labels: list[int]) -> tuple[pd.DataFrame, list[str]]:
    """Without closing totals, and without other quantities than times or, failing those, rates."""
    totals = _totals(rows, labels)
    warnings = [f"Left out the closing {quoted(label)}, as a summary." for label in totals.unique()]
    rows = rows.drop(totals.index)
    kinds = rows["unit"].map(lambda unit: unit.kind)
    kept = rows[kinds == ("time" if "time" in set(kinds) else "rate")]
    if kept["side"].nunique() == 2 and len(kept) < len(rows):
        warnings.append(f"Left out {len(rows) - len(kept)} values of another quantity.")
        rows = kept
    return rows.copy(), warnings


def fact_columns(header: list[str], rows: pd.DataFrame, side: str = "") -> dict[str, int]:
    """Such as `device`, or for the side "before" also `before_device`, which wins."""
    found = {}
    for at, heading in sorted(enumerate(header), key=lambda item: len(item[1])):
        text = " ".join(word for word in words(heading) if word not in without_units(side))
        for fact in (name for name, form in _FACTS.items() if re.fullmatch(form, text)):
            # A count of GPUs and an HTTP status are parameters.
            is_count = fact == "device" and any(map(split, rows[at]))
            is_outcome = any(PASSED.fullmatch(cell) or FAILED.match(cell) for cell in rows[at])
            if not is_count and (text != "status" or is_outcome):
                found[fact] = at
    return found


def _totals(rows: pd.DataFrame, labels: list[int]) -> pd.Series:
    """The closing rows' labels. "sum" and "mean" are ops too, so those must also add up."""
    words_in = (filter(lambda c: c and not is_number(c), row) for row in rows[labels].values)
    label = pd.Series([normalized(next(each, "")) for each in words_in], dtype=object)
    match = label.map(TOTAL.fullmatch)
    is_closing = match.notna()[::-1].cummin()[::-1] & match.isna().any()
    rough = rows["cell"].str.replace(",", ".").str.replace(r"[^\d.]|\.(?=.*\.)", "", regex=True)
    rough = pd.to_numeric(rough, errors="coerce")
    above = rough[~is_closing].groupby(rows["side"]).agg(["sum", "mean", "median"])
    ratios = above.reindex(rows["side"]).reset_index(drop=True).div(rough, axis=0)
    adds_up = ((ratios - 1).abs() < 0.01).any(axis=1)
    is_op = match.map(lambda m: bool(m and m["also_an_op"])) & ~adds_up
    return label[is_closing & ~label.isin(label[~is_closing | is_op])]


def _unit_columns(header: list[str], rows: pd.DataFrame, headed: Unit) -> list[int]:
    """Those that say what each row measures. A heading's own unit yields only to `unit`."""

    def says_unit(said: set[str], cells: set[str]) -> bool:
        if headed.name:
            is_alike = all((as_unit(cell) or Unit()).kind == headed.kind for cell in cells)
            return is_alike and said in ({"unit"}, {"units"})
        if said & {"unit", "units", "metric", "measure"}:
            return any(unit_in(cell).kind for cell in cells)
        return all(as_unit(cell) and unit_in(cell).kind != "size" for cell in cells)

    return [at for at, text in enumerate(header) if says_unit(set(words(text)), set(rows[at]))]


def _surest(units: list[Unit]) -> Unit:
    return max(units, key=lambda unit: (bool(unit.name), bool(unit.kind)))
