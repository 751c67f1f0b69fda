"""A file as a grid of text. pandas parses it, and nothing here knows what the cells mean."""

import contextlib
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from labkit import text_files
from labkit.errors import InputError, one_line

_MAX_BYTES, _MAX_UNZIPPED_BYTES = 2**25, 2**28
_MAX_ROWS, _MAX_COLUMNS, _MAX_CELLS = 100_000, 1_000, 5_000_000
_DELIMITERS = "\t;|,"  # by preference: a comma is the likeliest to be something else


class Sheet(NamedTuple):
    cells: pd.DataFrame  # indexed by line number, without the blank lines and the rules
    delimiter: str = ""  # empty if the format has numbers of its own
    has_titles: bool = True  # otherwise the first line is the header
    name: str = ""  # in a workbook


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Iterator[Sheet]]:
    """The ways to read the file, the likeliest first. An InputError inside gets the file's name."""
    with text_files.whole(path, _MAX_BYTES) as content:
        yield _sheets(content)


def of_frame(table: pd.DataFrame) -> Sheet:
    _check_size(*table.shape)
    if any(table.index.names) or not table.index.equals(pd.RangeIndex(len(table))):
        table = table.reset_index(allow_duplicates=True)
    header = [" ".join(map(str, each)) if type(each) is tuple else each for each in table]
    rows = pd.DataFrame([header, *table.astype(object).to_numpy().tolist()], dtype=object)
    return Sheet(_as_text(rows), has_titles=False)


def _sheets(content: bytes) -> Iterator[Sheet]:
    try:
        if content.startswith(b"PK\3\4"):
            yield from _of_workbook(io.BytesIO(content))
        elif content.startswith(b"PAR1"):
            from pyarrow import parquet  # here, since every command that has results imports this

            facts = parquet.read_metadata(io.BytesIO(content))
            _check_size(facts.num_rows, facts.num_columns)
            yield of_frame(pd.read_parquet(io.BytesIO(content)))
        elif re.match(r'\s*(\{\s*["}]|\[\s*[\[{\]])', text := text_files.decoded(content)):
            yield from map(of_frame, _of_json(text))
        elif "\0" in text.rstrip("\0"):
            raise InputError("it is neither text, nor .xlsx, nor Parquet")
        else:
            yield from _of_delimited(text)
    except InputError:
        raise
    except RecursionError:
        raise InputError("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise InputError(f"it is not valid JSON: {error}") from None
    except Exception as error:  # each parser has errors of its own
        raise InputError(f"it is not a valid table: {one_line(error)}") from None


def _of_delimited(text: str) -> Iterator[Sheet]:
    # Without the quoted cells, whose delimiters and line breaks are only text.
    rows = re.sub(r'(?<![^\n\t;|, ])"[^"]*(""[^"]*)*"', "", text).splitlines() or [""]

    def agreement(delimiter: str) -> int:
        return max(Counter(filter(None, (r.count(delimiter) for r in rows))).values(), default=0)

    for delimiter in sorted(filter(agreement, _DELIMITERS), key=agreement, reverse=True) or ",":
        width = max(row.count(delimiter) for row in rows) + 1
        _check_size(len(rows) - rows.count("") - 1, width, rows.count(""))
        # pandas takes the number of columns from the first line, which may be a short title.
        table = pd.read_csv(
            io.StringIO(f"{delimiter * width}\n{text}"), sep=delimiter, header=None, dtype=object,
            na_filter=False, skip_blank_lines=False, skipinitialspace=True,
        )  # fmt: skip
        yield Sheet(_as_text(table), delimiter)


def _of_workbook(file: io.BytesIO) -> Iterator[Sheet]:
    if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > _MAX_UNZIPPED_BYTES:
        raise InputError(f"it is larger than the limit of {_MAX_UNZIPPED_BYTES >> 20} MiB unpacked")
    workbook = pd.ExcelFile(file, "openpyxl", engine_kwargs={"read_only": False})
    for page in workbook.book.worksheets:
        _check_size(page.max_row - 1, page.max_column)
        table = pd.read_excel(workbook, page.title, header=None, dtype=object, na_filter=False)
        # A cell that is merged downwards, as pandas writes an index, holds for each of its rows.
        for left, top, _, bottom in (each.bounds for each in page.merged_cells.ranges):
            table.iloc[top:bottom, left - 1 : left] = page.cell(top, left).value
        yield Sheet(_as_text(table.set_axis(table.index + 1)), name=page.title)


def _of_json(text: str) -> list[pd.DataFrame]:
    """JSON Lines, records (also under keys), rows, or any `orient` of pandas' `to_json`."""
    is_lines = re.match(r"\s*\{.*\}\s*\n\s*\{", text)
    value = (
        [*map(json.loads, filter(str.strip, text.split("\n")))] if is_lines else json.loads(text)
    )
    if isinstance(value, list):
        return [_of_list(value)]
    if {"columns", "data"} <= set(value):
        return [pd.DataFrame(value["data"], value.get("index"), value["columns"], object)]
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    if tables := {key: _of_list(item) for key, item in lists.items() if type(item[0]) is dict}:
        said = {key: item for key, item in value.items() if isinstance(item, str)}
        table = pd.concat(tables).reset_index(1, drop=True)
        return [table.assign(**{key: said[key] for key in said if key not in table})]
    columns = {key: pd.Series(item, dtype=object) for key, item in value.items()}
    keys = {str(key) for column in columns.values() for key in column.index}
    _check_size(*sorted([len(keys), len(columns)], reverse=True))
    table = pd.DataFrame(columns)  # the axis whose keys are numbers is the rows
    if all(map(str.isdecimal, keys)):
        return [table]
    return [table.T] if all(map(str.isdecimal, columns)) else [table.T, table]


def _of_list(rows: list[Any]) -> pd.DataFrame:
    if rows and isinstance(rows[0], list):
        return pd.DataFrame(rows[1:], columns=rows[0], dtype=object)
    _check_size(len(rows), len({key for row in rows for key in row}))
    table = pd.json_normalize(rows, sep=" ", max_level=1)
    return table.rename(columns=lambda key: re.sub(r"^(param(eter)?s|case|stats) ", "", key))


def _as_text(table: pd.DataFrame) -> pd.DataFrame:
    def text(value: Any) -> str:
        if isinstance(value, pd.Timedelta):
            return f"{value.value} ns"
        if pd.api.types.is_list_like(value) and not isinstance(value, dict):
            return str(pd.Series(value).tolist())
        return "" if pd.isna(value) else str(value).strip().encode(errors="replace").decode()

    table = table.map(text).astype(object)
    return table.loc[[bool("".join(row).strip("-–—=:")) for row in table.to_numpy()]]


def _check_size(rows: int, columns: int, blank_rows: int = 0) -> None:
    if rows > _MAX_ROWS or columns > _MAX_COLUMNS or (rows + blank_rows) * columns > _MAX_CELLS:
        limits = f"{_MAX_ROWS:,} rows, {_MAX_COLUMNS:,} columns or {_MAX_CELLS:,} cells"
        raise InputError(f"it is larger than the limit of {limits}")
