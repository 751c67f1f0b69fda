"""Times and headings as people write them: "1.234,5 µs", "Before (ms)", "after_us"."""

import math
import numbers
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

from labkit._errors import InputError
from labkit._text import quoted

_PREFIXES = {
    1e-9: ("n", "nano"),
    1e-6: ("u", "μ", "micro"),
    1e-3: ("m", "milli"),
    1.0: ("",),
}
UNITS_S = {
    prefix + word: scale
    for scale, prefixes in _PREFIXES.items()
    for prefix in prefixes
    for word in ("s", "sec", "secs", "second", "seconds")
} | {"min": 60.0}

_LONGEST_CELL = 80
_GROUPING = r"[\s_'’]"
_NUMBER = rf"[-+]?(?:\d(?:[\d.,]|{_GROUPING}(?=\d{{3}}))*|[.,]\d+)(?:e[-+]?\d+)?"
_TIME = re.compile(
    rf"[~≈']?\s*({_NUMBER})\s*([a-zμ]*)\.?\s*(?:(?:±|\+/?-)\s*{_NUMBER}\s*%?\s*([a-zμ]*))?"
)
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # a fraction, or thousands
_FAILURE = re.compile(r"[^\d]*|#.*|.*(error|fail|oom|memory|timeout|timed out|crash).*", re.S)


class Time(NamedTuple):
    value: float
    unit_s: float | None


def folded(text: object) -> str:
    return unicodedata.normalize("NFKC", str(text)).casefold().strip()


def words(heading: object) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=(?:Ms|Us|Ns|Time)$)", " ", str(heading))
    return re.findall(r"[^\W_]+", folded(spaced))


def unit_in(heading: object) -> float | None:
    """A heading's last unit. "s" alone is a name, and "min" there is a minimum."""
    found = words(heading)
    units = [word for word in found if word in UNITS_S and word != "min"]
    return UNITS_S[units[-1]] if units and found != ["s"] else None


def is_time(cell: Any, *, with_unit: bool = False) -> bool:
    if isinstance(cell, numbers.Real | list):
        return not with_unit and not isinstance(cell, bool)
    match = _match(cell)
    unit = match and (match[2] or match[3] or "")
    return unit in UNITS_S or (unit == "" and not with_unit)


class Reader:
    """Reads a table's times, once it has seen them all, and so knows its decimal mark."""

    def __init__(self, cells: Iterable[Any], delimiter: str, decimal: str | None) -> None:
        found = [match[1] for cell in cells if (match := _match(cell))]
        marks = {mark for text in found if (mark := _decimal_mark(text))}
        self.note = ""
        self._forced = decimal is not None
        self._decimal = decimal or (marks.pop() if len(marks) == 1 else None)
        either = [text for text in found if _EITHER.fullmatch(text)]
        if self._decimal is None and either and not marks:
            used = {text[-4] for text in either}
            if used == {"."} and delimiter in ("", ",", "|"):
                self._decimal = "."
            elif len(used) == 1 and len(either) == len(found):  # the ratios hold either way
                self._decimal = used.pop() if delimiter in (";", "\t") else "."
                self.note = (
                    f"{quoted(either[0])} was read as {self._number(either[0]):g}. The ratios "
                    "hold either way; --decimal sets the mark."
                )

    def time(self, cell: Any) -> Time | None:
        """None for a cell that says there is no time, such as "OOM" or "n/a"."""
        if isinstance(cell, numbers.Real) and not isinstance(cell, bool):
            try:
                return Time(float(cell), None)
            except OverflowError:
                return Time(math.inf, None)
        match = _match(cell)
        if match and is_time(cell):
            return Time(self._number(match[1]), UNITS_S.get(match[2] or match[3]))
        if _FAILURE.fullmatch(folded(cell)[: 10 * _LONGEST_CELL]):
            return None
        raise InputError(f"{quoted(cell)} is not a time, such as 12.5 or 12.5 ms")

    def _number(self, text: str) -> float:
        own = _decimal_mark(text)
        if not own and self._decimal is None and _EITHER.fullmatch(text):
            raise InputError(
                f"{quoted(text)} is ambiguous: its {text[-4]!r} may be a decimal mark or part the "
                "thousands. Say which with --decimal . or --decimal ,"
            )
        decimal = (self._decimal if self._forced else own or self._decimal) or "."
        whole, _, fraction = text.partition(decimal)
        grouping = r"[.,\s_'’]"
        if not re.fullmatch(rf"[-+]?(\d*|\d{{1,3}}({grouping}\d{{3}})+)(e[-+]?\d+)?", whole):
            raise InputError(f"{quoted(text)} is not a number with the decimal mark {decimal!r}")
        try:
            return float(re.sub(grouping, "", whole) + (f".{fraction}" if fraction else ""))
        except ValueError:
            raise InputError(f"{quoted(text)} is not a number") from None


def _match(cell: Any) -> re.Match[str] | None:
    if not isinstance(cell, str) or len(cell) > _LONGEST_CELL:
        return None
    return _TIME.fullmatch(folded(cell).replace("−", "-"))


def _decimal_mark(text: str) -> str:
    """Empty unless this number alone tells."""
    marks = re.findall("[.,]", text)
    if not marks or _EITHER.fullmatch(text):
        return ""
    if marks.count(marks[-1]) > 1:  # it parts the thousands, so the other is the mark
        return "," if marks[-1] == "." else "."
    return marks[-1]
