"""A store's results as CSV, for spreadsheets, or as Parquet, which holds the samples too.

`restored` reads those back, and whatever else pandas saved of the results.
"""

import ast
import contextlib
import json
import math
import re
from pathlib import Path

import pandas as pd

from labkit import text_files
from labkit.errors import InputError
from labkit.results import result_rows
from labkit.results.compare import export
from labkit.results.compare.verdict import with_speedups
from labkit.results.importers.tables.layout import MOST_TITLE_LINES
from labkit.results.importers.tables.quantities import decimal_mark, number, split
from labkit.results.importers.tables.sheet_reader import Sheet
from labkit.results.store.database import StoreFile, suite_filter

OWN_COLUMNS = {"measurement", "case", "variant", "status", "median_s"}


def dump(store: StoreFile, path: Path, suite: str | None) -> int:
    kind = path.suffix.lower()
    if kind not in (".csv", ".parquet"):
        raise InputError(f"an export is a .csv or a .parquet file, not {path}")
    if path.exists() and store.path.exists() and path.samefile(store.path):
        raise InputError(f"{path} is the store itself")
    if not (rows := store._select(*suite_filter(suite))):
        of_suite = "" if suite is None else f" of {suite!r}"
        raise InputError(f"{store.path} has no results{of_suite}")
    table = with_speedups(result_rows.frame(rows))
    # Their keys differ from row to row, and a column has one type.
    nested = "params", *result_rows.OPTIONAL, "environment"
    texts = {name: table[name].map(_as_json) for name in nested}
    table = table.assign(**texts, commit=[row["environment"].get("commit") or "" for row in rows])
    if kind == ".parquet":
        with text_files.replacing(path) as partial:
            table.to_parquet(partial, engine="pyarrow", index=False)
    else:
        text_files.write(
            path, ["\ufeff", _as_csv(table)]
        )  # without the mark, Excel garbles µ and ×
    return len(table)


def restored(sheet: Sheet, mark: str | None) -> pd.DataFrame | None:
    """With the types that the results had before they were saved. None if it is another table."""
    tops = sheet.cells[:MOST_TITLE_LINES].to_numpy()
    if (at := next((at for at, top in enumerate(tops) if set(top) >= OWN_COLUMNS), None)) is None:
        return None
    table = sheet.cells[at + 1 :].set_axis(tops[at], axis=1)
    table = table.loc[:, ~table.columns.duplicated()]
    table = table[~table["variant"].isin(["", "variant"])]
    point = mark or decimal_mark(table["median_s"], sheet.delimiter) or "."

    def typed(name: str, cell: str) -> object:
        if name in result_rows.NUMBERS or name in result_rows.RATES:
            return number(found[0], point) if (found := split(cell)) else math.nan
        if name in ("params", *result_rows.OPTIONAL, "samples_s", "rounds"):
            for parse in (json.loads, ast.literal_eval):  # an export's JSON, or pandas' repr
                with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                    return parse(cell)
        return re.sub(r"^'(?=\s*[=+\-@])", "", cell)  # which kept it from being a formula

    return pd.DataFrame({name: [typed(name, cell) for cell in table[name]] for name in table})


def _as_csv(table: pd.DataFrame) -> str:
    """Without the samples, which overflow a spreadsheet's cell."""
    table = table.drop(columns=list(result_rows.SAMPLES)).assign(
        warnings=table["warnings"].map(_as_json)
    )
    return export.as_csv(table.to_dict("records"))


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
