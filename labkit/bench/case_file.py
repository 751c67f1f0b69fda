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

from labkit.errors import InputError
from labkit.notices import LabkitWarning
from labkit.results.cases import Case, case_id, checked
from labkit.results.importers.tables import sheet_reader
from labkit.results.importers.tables.column_roles import INDEX
from labkit.results.importers.tables.layout import MOST_TITLE_LINES
from labkit.results.importers.tables.measurements import TOTAL
from labkit.results.importers.tables.quantities import is_number, normalized, words
from labkit.results.importers.tables.sheet_reader import Sheet
from labkit.text_files import KEYWORDS, quoted

_MAX_CELL_CHARS = 1000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_SPACED = re.compile(r"[-+]?\d{1,3}([\s_'’]\d{3})+")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+")
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]|#{3,}")
# As people type them, and as spreadsheets in German and French save them.
_SWITCHES = {
    **dict.fromkeys(["true", "yes", "on", "wahr", "vrai"], True),
    **dict.fromkeys(["false", "no", "off", "falsch", "faux"], False),
}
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
        self.texts = [
            each.name
            for each in named
            if type(each.default) is str or each.annotation in (str, "str")
        ]
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in every)

    def named_by(self, heading: str) -> str | None:
        """So "Batch size" is `batch_size`."""
        if heading in self.names:
            return heading
        spelt = "".join(words(heading))
        found = [name for name in self.names if "".join(words(name)) == spelt]
        if len(found) == 1:
            return found[0]
        return heading if self.takes_any and spelt and not heading.startswith("Unnamed:") else None


def read_cases(path: Path, inputs: Callable[..., Any]) -> list[Case]:
    """A repeated row counts once: a model's layers often share a shape."""
    parameters, errors = _Parameters(inputs), []
    with sheet_reader.reading(path) as sheets:
        for sheet in sheets:
            try:
                start = _header(sheet, parameters)
            except InputError as error:
                errors.append(error)
            else:
                return _cases(sheet, start, parameters, path)
        raise errors[0]


def _header(sheet: Sheet, parameters: _Parameters) -> int:
    """The first of the lines that name the most parameters, or else the widest line of words."""

    def merit(line: list[str]) -> tuple[int, bool, int]:
        known = set(map(parameters.named_by, line)) & set(parameters.names)
        return len(known), not any(map(is_number, line)), len(_trimmed(line))

    if not (tops := sheet.cells[: MOST_TITLE_LINES if sheet.has_titles else 1].values.tolist()):
        raise InputError("it is empty")
    top = max(tops, key=merit)
    names = set(map(parameters.named_by, top)) - {None}
    if (missing := [name for name in parameters.required if name not in names]) or not names:
        wanted = ", ".join(missing or parameters.names) or "anything that inputs takes"
        raise InputError(f"no column is named {wanted}; it has {quoted(', '.join(_trimmed(top)))}")
    return tops.index(top)


def _cases(sheet: Sheet, start: int, parameters: _Parameters, path: Path) -> list[Case]:
    top, body = sheet.cells.iloc[start].tolist(), sheet.cells[start + 1 :]
    names = [parameters.named_by(cell) for cell in _trimmed(top)]
    if twice := [name for at, name in enumerate(names) if name and name in names[:at]]:
        raise InputError(f"two columns are named {twice[0]}")
    unused = [cell for cell, name in zip(top, names, strict=False) if not name]
    if left_out := ", ".join(quoted(cell) for cell in unused if not INDEX.fullmatch(cell)):
        text = f"{path}: inputs takes no {left_out}, so that is left out"
        warnings.warn(text, LabkitWarning, stacklevel=5)
    lines = list(zip(body.index, body.values.tolist(), strict=True))
    lines = [(number, cells) for number, cells in lines if cells != top and not _is_remark(cells)]
    while len(lines) > 1 and _ends_in_total(lines):
        text = f"{path}: line {lines.pop()[0]} is left out, as a summary"
        warnings.warn(text, LabkitWarning, stacklevel=5)
    switches = [
        name not in parameters.texts and {normalized(c[at]) for _, c in lines} <= {"", *_SWITCHES}
        for at, name in enumerate(names)
    ]
    by_id: dict[str, Case] = {}
    for number, cells in lines:
        try:
            if any(cells[len(names) :]):
                raise InputError("it has more cells than the header; put a list in quotes")
            case = {
                name: _SWITCHES[normalized(cell)] if is_switch else _value(cell, sheet.delimiter)
                for name, cell, is_switch in zip(names, cells, switches, strict=False)
                if name and cell
            }
            if missing := [name for name in parameters.required if name not in case]:
                raise InputError(f"it has no {missing[0]}")
            by_id.setdefault(case_id(case := checked(case)), case)
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
    if not by_id:
        raise InputError("it has a header but no cases")
    return list(by_id.values())


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(at for at, cell in enumerate(cells) if cell) + 1]


def _ends_in_total(lines: list[tuple[int, list[str]]]) -> bool:
    """A word such as "average" may name a case too, unless it stands where cases have numbers."""
    (_, first), (_, last) = lines[0], lines[-1]
    at = next((at for at, cell in enumerate(last) if cell and not is_number(cell)), 0)
    if not TOTAL.fullmatch(label := normalized(last[at])):
        return False
    if is_number(first[at]) or not first[at]:
        return True
    return "total" in label and all(normalized(cells[at]) != label for _, cells in lines[:-1])


def _is_remark(cells: list[str]) -> bool:
    """A comment or a Markdown fence. A name such as "#1" starts a case."""
    is_alone = not any(cells[1:]) and not _SPREADSHEET_ERROR.fullmatch(cells[0])
    return cells[0].startswith("# ") or (is_alone and cells[0].startswith(("#", "```")))


def _value(cell: str, delimiter: str) -> object:
    if len(cell) > _MAX_CELL_CHARS:
        return cell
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
