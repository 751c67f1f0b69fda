"""A store's results as CSV, for spreadsheets, or as Parquet, which holds the samples too."""

import json
from pathlib import Path

import pandas as pd

from labkit import _text
from labkit._errors import InputError
from labkit.results import _export, _rows
from labkit.results._file import StoreFile, of_suite
from labkit.results._verdict import with_speedups


def dump(store: StoreFile, path: Path, suite: str | None) -> int:
    kind = path.suffix.lower()
    if kind not in (".csv", ".parquet"):
        raise InputError(f"an export is a .csv or a .parquet file, not {path}")
    if path.exists() and store.path.exists() and path.samefile(store.path):
        raise InputError(f"{path} is the store itself")
    if not (rows := store._select(*of_suite(suite))):
        raise InputError(f"{store.path} has no results{f' of {suite!r}' * (suite is not None)}")
    table = with_speedups(_rows.frame(rows))
    # Their keys differ from row to row, and a column has one type.
    texts = {name: table[name].map(_as_json) for name in ("params", "settings", "environment")}
    table = table.assign(**texts, commit=[row["environment"].get("commit") or "" for row in rows])
    if kind == ".parquet":
        with _text.replacing(path) as partial:
            table.to_parquet(partial, engine="pyarrow", index=False)
    else:
        _text.write(path, ["\ufeff", _as_csv(table)])  # without the mark, Excel garbles µ and ×
    return len(table)


def _as_csv(table: pd.DataFrame) -> str:
    """Without the samples, which overflow a spreadsheet's cell."""
    table = table.drop(columns=list(_rows.SAMPLES)).assign(warnings=table["warnings"].map(_as_json))
    return _export.as_csv(table.to_dict("records"))


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
