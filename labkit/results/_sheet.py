"""A CSV, TSV or JSON file as rows of cells. Nothing here knows what the cells mean."""

import collections
import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from labkit import _text
from labkit._errors import InputError

_MAX_BYTES = 2**25
_MAX_ROWS, _MAX_COLUMNS, _MAX_CELLS = 100_000, 1_000, 5_000_000
_DELIMITERS = "\t;|,"  # by preference: a comma is the likeliest to be something else
_SAMPLED_ROWS = 100
_RULE = re.compile(r":?-+:?")  # under a Markdown table's header
_NOT_UTF8 = re.compile(r"\\x([89a-f][0-9a-f])")
_MAX_WRAPPERS = 3


class Line(NamedTuple):
    place: str  # such as "line 3"
    cells: list[Any]  # text, or from JSON also numbers and lists. An empty cell is "".


class Sheet(NamedTuple):
    lines: list[Line]  # without the blank ones
    delimiter: str = ","


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Iterable[Sheet]]:
    """The ways to read the file, the likeliest first. An InputError inside gets the file's name."""
    with _text.reading(path, _MAX_BYTES) as (stream, _, cut_off):
        if cut_off:
            raise InputError("the archive is cut off")
        # Excel's plain CSV is in the Windows code page, and "µs" or "×" then matter.
        text = _NOT_UTF8.sub(
            lambda m: bytes.fromhex(m[1]).decode("cp1252", "replace"), stream.read()
        )
        text = text.replace("\ufeff", "").rstrip("\0\x1a")
        is_json = re.match(r'\s*(\{\s*["}]|\[\s*[\[{\]])', text) or path.suffix.lower() == ".json"
        yield [_of_json(text)] if is_json else _delimited(text)


def of_frame(table: pd.DataFrame) -> Sheet:
    if not isinstance(table.index, pd.RangeIndex) and not pd.api.types.is_integer_dtype(
        table.index
    ):
        table = table.reset_index(allow_duplicates=True)
    return _of_rows([list(map(str, table.columns)), *table.astype(object).to_numpy().tolist()])


def _delimited(text: str) -> Iterator[Sheet]:
    def agreement(delimiter: str) -> int:
        with contextlib.suppress(InputError):
            lines = itertools.islice(_split(text, delimiter), _SAMPLED_ROWS)
            widths = collections.Counter(len(line.cells) for line in lines if len(line.cells) > 1)
            return max(widths.values(), default=0)
        return 0

    present = [delimiter for delimiter in _DELIMITERS if delimiter in text] or [","]
    for delimiter in sorted(present, key=agreement, reverse=True):
        yield Sheet(_bounded(_split(text, delimiter)), delimiter)


def _split(text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row[: _MAX_COLUMNS + 1]]
            if any(cells) and not (
                delimiter == "|" and all(map(_RULE.fullmatch, filter(None, cells)))
            ):
                yield Line(f"line {reader.line_num}", cells)
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}; is a quote left open?") from None


def _bounded(lines: Iterable[Line]) -> list[Line]:
    kept, cells = [], 0
    for line in lines:
        kept.append(line)
        cells += len(line.cells)
        check_size(len(kept) - 1, len(line.cells), cells)
    return kept


def check_size(rows: int, columns: int, cells: int) -> None:
    if rows > _MAX_ROWS or columns > _MAX_COLUMNS or cells > _MAX_CELLS:
        limits = f"{_MAX_ROWS:,} rows, {_MAX_COLUMNS:,} columns or {_MAX_CELLS:,} cells"
        raise InputError(f"it is larger than the limit of {limits}")


def _of_json(text: str) -> Sheet:
    decoder, values, at = json.JSONDecoder(), [], 0
    try:
        while match := re.compile(r"\S").search(text, at):  # several values are JSON Lines
            value, at = decoder.raw_decode(text, match.start())
            values.append(value)
            check_size(len(values), 0, 0)
        return _of_rows(_json_rows(values[0] if len(values) == 1 else values))
    except json.JSONDecodeError as error:
        raise InputError(f"it is not valid JSON: {error}") from None
    except RecursionError:
        raise InputError("its JSON is nested too deeply") from None
    except InputError:
        raise
    except ValueError:
        raise InputError("its JSON has a number of too many digits") from None


def _json_rows(value: Any, wrappers: int = 0) -> list[list[Any]]:
    """A header and rows, from records, columns, rows, or any of those under a key."""

    def all_are(kind: type, items: Iterable[Any]) -> bool:
        return bool(value) and all(isinstance(item, kind) for item in items)

    if isinstance(value, list) and all_are(list, value):
        return value
    if isinstance(value, list) and all_are(dict, value):
        records = [_flat(record) for record in value]
        header = list(dict.fromkeys(key for record in records for key in record))
        check_size(len(records), len(header), len(records) * len(header))
        return [header, *([record.get(key) for key in header] for record in records)]
    if isinstance(value, dict):
        if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
            return _json_rows([value["columns"], *value["data"]])
        tables = [key for key, item in value.items() if _is_table(item)]
        if len(tables) == 1 and wrappers < _MAX_WRAPPERS:
            return _json_rows(value[tables[0]], wrappers + 1)
        if len(tables) > 1:  # a list of records for each variant
            return _json_rows([{"variant": k, **row} for k in tables for row in value[k]])
        if all_are(list, value.values()):
            height = max(map(len, value.values()))
            check_size(height, len(value), height * len(value))
            return [list(value), *map(list, itertools.zip_longest(*value.values()))]
        if all_are(dict, value.values()):
            inner = list(dict.fromkeys(key for item in value.values() for key in item))
            check_size(max(len(value), len(inner)), 0, len(value) * len(inner))
            return [["", *inner], *([key, *map(item.get, inner)] for key, item in value.items())]
        if value and not wrappers:
            return _json_rows([value])
    raise InputError("its JSON holds no table: give a list of objects, or an object of columns")


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in record.items():
        if not isinstance(value, dict):
            flat[key] = value
            continue
        prefix = "" if key.lower() in ("params", "parameters", "case", "stats") else f"{key} "
        flat |= {prefix + name: item for name, item in value.items() if not isinstance(item, dict)}
    return flat


def _of_rows(rows: list[list[Any]]) -> Sheet:
    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return value.strip().encode(errors="backslashreplace").decode()
        if isinstance(value, pd.Timedelta):
            return f"{value.value} ns"
        return "" if pd.api.types.is_scalar(value) and pd.isna(value) else value

    lines = _bounded(Line(f"row {at}", list(map(cell, row))) for at, row in enumerate(rows))
    return Sheet([line for line in lines if any(not _is_empty(each) for each in line.cells)], "")


def _is_empty(cell: Any) -> bool:
    return isinstance(cell, str) and not cell
