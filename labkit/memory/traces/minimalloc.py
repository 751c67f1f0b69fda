"""minimalloc's CSV: the columns `lower`, `upper` and `size`, and a row for each buffer."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import TextIO

from labkit.errors import InputError
from labkit.memory.planner import Buffer
from labkit.memory.traces.trace import Trace, check_count, check_size
from labkit.text_files import quoted

# With minimalloc's other names for them. An `end` is the last step of a life, not the one after.
_COLUMNS = (("lower", "start", "begin"), ("upper", "end"), ("size",))
_COMMENTS = ("#", "```")
_TOTALS = ("total", "total:", "totals", "grand total", "sum")
_HEADER_WITHIN_LINES = 50
_WHOLE = re.compile(r"([-+]?[0-9]{1,30})(?:[.,]0{1,2}|[.,]0{4,20})?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([,.' ’_])[0-9]{3}(\1[0-9]{3}){0,8}")
_SCIENTIFIC = re.compile(r"[-+]?[0-9]([.,][0-9]{1,30})?[eE][-+]?[0-9]{1,2}")


def read_minimalloc(stream: TextIO) -> Trace:
    header_line, delimiter, header = _find_header(stream)
    places = [at for names in _COLUMNS for at, name in enumerate(header) if name in names]
    if len(places) > len(_COLUMNS):
        raise InputError(f"it has a column twice, among {', '.join(header[at] for at in places)}")
    width = max(place for place, name in enumerate(header) if name) + 1
    buffers: list[Buffer] = []
    unused = [name for name in ("alignment", "gaps", "offset") if name in header]
    warnings = [f"The column {name} is not used." for name in unused]
    total_bytes = 0
    for number, row in _rows(stream, delimiter, header_line):
        if not any(row) or [cell.lower() for cell in row] == header:
            continue
        try:
            if len(row) <= max(places) or any(row[width:]):
                raise InputError(f"it has {len(row)} fields, and the header {width}")
            size_bytes = _whole("size", row[places[-1]])
            if size_bytes == total_bytes and any(cell.lower() in _TOTALS for cell in row):
                warnings.append(f"Line {number} is the total of those above, and is left out.")
                continue
            lower, upper = (_whole(header[at], row[at]) for at in places[:2])
            buffers.append(_checked(Buffer(lower, upper + ("end" in header), size_bytes)))
            total_bytes += size_bytes
        except InputError as error:
            if not row[0].startswith(_COMMENTS):  # only now, since an id may begin so too
                raise InputError(f"line {number}: {error}") from None
        check_count(len(buffers))
    return Trace(buffers, [0] * len(buffers), warnings=warnings)


def _find_header(stream: TextIO) -> tuple[int, str, list[str]]:
    """Spreadsheets put titles above it, and separate fields as their country does."""
    for number, line in enumerate(itertools.islice(stream, _HEADER_WITHIN_LINES), 1):
        for delimiter in ",;\t|":
            _, cells = next(_rows([line[:10_000]], delimiter, number - 1))
            header = [cell.lower() for cell in cells]
            if all(set(header) & set(names) for names in _COLUMNS):
                return number, delimiter, header
    raise InputError("it is neither a GPGMM capture nor a CSV with the columns lower, upper, size")


def _rows(
    lines: TextIO | list[str], delimiter: str, lines_before: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield lines_before + reader.line_num, [cell.strip() for cell in row]
    except csv.Error as error:
        raise InputError(f"line {lines_before + reader.line_num}: {error}") from None


def _whole(column: str, text: str) -> int:
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").removeprefix("'")
    if plain := _WHOLE.fullmatch(text):
        return int(plain[1])
    if grouped := _GROUPED.fullmatch(text):
        # Sizes and steps are whole, so 1,024 is no fraction. But 8.000 is 8 as well as 8000.
        if not grouped[2] and text.endswith(".000"):
            raise InputError(f"{column} is {quoted(text)}, which is ambiguous: write only digits")
        return int(text.replace(grouped[1], ""))
    if _SCIENTIFIC.fullmatch(text):
        value = Decimal(text.replace(",", "."))
        if value.as_tuple().exponent == 0:
            return int(value)
        raise InputError(f"{column} is {quoted(text)}, which may be rounded: write all its digits")
    raise InputError(f"{column} is {quoted(text)}, and not a whole number")


def _checked(buffer: Buffer) -> Buffer:
    if buffer.upper <= buffer.lower:
        raise InputError(f"the buffer ends at {buffer.upper}, not after its start, {buffer.lower}")
    check_size(buffer.size_bytes)
    return buffer
