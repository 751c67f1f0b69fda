"""Cases from a table of shapes: a column for each parameter of `inputs`, and a row a case."""

import ast
import inspect
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from labkit._errors import InputError
from labkit._text import KEYWORDS, quoted
from labkit.results import _sheet
from labkit.results._cases import Case, case_id, checked
from labkit.results._cells import words
from labkit.results._sheet import Line, Sheet

_MAX_TITLE_LINES = 20
_MAX_CELL_CHARS = 1000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_SPACED = re.compile(r"[-+]?\d{1,3}([\s_'’]\d{3})+")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+")
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]|#{3,}")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)


class _Parameters:
    def __init__(self, inputs: Callable[..., Any]) -> None:
        try:
            every = list(inspect.signature(inputs).parameters.values())
        except ValueError:  # a builtin
            every = [inspect.Parameter("any", inspect.Parameter.VAR_KEYWORD)]
        named = [
            each for each in every if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        ]
        self.names = [each.name for each in named]
        self.required = [each.name for each in named if each.default is each.empty]
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in every)

    def named_by(self, heading: object) -> str | None:
        """So "Batch size" is `batch_size`."""
        if heading in self.names:
            return str(heading)
        spelt = "".join(words(heading))
        found = [name for name in self.names if "".join(words(name)) == spelt]
        return found[0] if len(found) == 1 else str(heading) if self.takes_any and spelt else None


def read_cases(path: Path, inputs: Callable[..., Any]) -> list[Case]:
    """A repeated row counts once: a model's layers often share a shape."""
    parameters, first_error = _Parameters(inputs), None
    with _sheet.reading(path) as sheets:
        for sheet in sheets:
            try:
                start = _header(sheet.lines, parameters)
            except InputError as error:
                first_error = first_error or error
                continue
            return _cases(sheet, start, parameters, path)
        assert first_error is not None
        raise first_error


def _header(lines: list[Line], parameters: _Parameters) -> int:
    """The first of the lines that name the most parameters."""

    def merit(line: Line) -> tuple[int, int]:
        names = [parameters.named_by(cell) for cell in line.cells]
        return len(set(names) & set(parameters.names)), sum(name is not None for name in names)

    if not lines:
        raise InputError("it is empty")
    start = max(range(min(len(lines), _MAX_TITLE_LINES)), key=lambda at: merit(lines[at]))
    names = {parameters.named_by(cell) for cell in lines[start].cells} - {None}
    if (missing := [name for name in parameters.required if name not in names]) or not names:
        wanted = ", ".join(missing or parameters.names) or "anything that inputs takes"
        found = quoted(", ".join(map(str, lines[start].cells)))
        raise InputError(f"no column is named {wanted}; {lines[start].place} has {found}")
    return start


def _cases(sheet: Sheet, start: int, parameters: _Parameters, path: Path) -> list[Case]:
    header = sheet.lines[start].cells
    names = [parameters.named_by(cell) for cell in header]
    if twice := [name for at, name in enumerate(names) if name and name in names[:at]]:
        raise InputError(f"two columns are named {twice[0]}")
    if unused := [str(cell) for cell, name in zip(header, names, strict=True) if cell and not name]:
        left_out = ", ".join(map(quoted, unused))
        warnings.warn(f"{path}: inputs takes no {left_out}, so that is left out", stacklevel=5)
    by_id: dict[str, Case] = {}
    for place, cells in sheet.lines[start + 1 :]:
        if cells == header or _is_remark(cells):
            continue
        try:
            if any(cell != "" for cell in cells[len(header) :]):
                raise InputError("it has more cells than the header; put a list in quotes")
            given = zip(names, cells, strict=False)
            case = {
                name: _value(cell, sheet.delimiter) for name, cell in given if name and cell != ""
            }
            if missing := [name for name in parameters.required if name not in case]:
                raise InputError(f"it has no {missing[0]}")
            by_id.setdefault(case_id(case := checked(case)), case)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    if not by_id:
        raise InputError("it has a header but no cases")
    return list(by_id.values())


def _is_remark(cells: list[Any]) -> bool:
    """A comment or a Markdown fence. A name such as "#1" starts a case."""
    first, is_alone = str(cells[0]), all(cell == "" for cell in cells[1:])
    if _SPREADSHEET_ERROR.fullmatch(first):
        return False
    return first.startswith("# ") or (is_alone and first.startswith(("#", "```")))


def _value(cell: Any, delimiter: str) -> object:
    if not isinstance(cell, str) or not delimiter or len(cell) > _MAX_CELL_CHARS:
        return cell  # JSON has types of its own
    if cell.casefold() in KEYWORDS:
        return KEYWORDS[cell.casefold()]
    if cell.startswith(("[", "(", "{")):
        return _nested(cell)
    if _SPREADSHEET_ERROR.fullmatch(cell):
        raise InputError(f"{cell} is a spreadsheet's error, not a value")
    text = unicodedata.normalize("NFKC", cell).replace("−", "-")
    if _SPACED.fullmatch(text):
        return int(re.sub(r"[^-\d]", "", text))
    if _GROUPED.fullmatch(text) and not (delimiter != ";" and _NUMBER.fullmatch(text)):
        plain = re.sub("[.,]", "", text)
        raise InputError(
            f"{quoted(cell)} is ambiguous: write thousands as {plain}, a list in brackets, "
            "or a fraction with another number of decimals"
        )
    if _DECIMAL_COMMA.fullmatch(text):
        if delimiter == ",":
            raise InputError(
                f"{quoted(cell)} is ambiguous: write {text.replace(',', '.')} or [{text}]"
            )
        text = text.replace(",", ".")
    if not _NUMBER.fullmatch(text):
        return cell
    if text.lstrip("+-").isdecimal():
        return int(text)
    # A spreadsheet saves 2.0 as 2, and pandas 2 as 2.0. A case must keep its id through both.
    return int(number) if math.isfinite(number := float(text)) and number.is_integer() else number


def _nested(text: str) -> object:
    for parse in (json.loads, ast.literal_eval):
        try:
            return json.loads(json.dumps(parse(text)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    if sum(map(text.count, "[({")) > sum(map(text.count, "])}")):
        raise InputError(f"{quoted(text)} is not closed; put a list in quotes")
    return text
