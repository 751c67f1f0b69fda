"""Numbers and units as people write them: "1.234,5 µs", "Before (ms)", "after_us", "GB/s"."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

_TIME_WORDS = "times?|timings?|latency|duration|runtime|elapsed"
_SECOND = r"(?:n|nano|u|μ|micro|m|milli)?(?:seconds?|secs?|s)"
_SECONDS_BY_PREFIX = {"n": 1e-9, "u": 1e-6, "μ": 1e-6, "mic": 1e-6, "m": 1e-3, "s": 1.0}
_PER = r"(?:\s*/\s*|[\s_]per[\s_])"
_COUNTED = r"[kmgtpe]?(?:flop|op|i?b|byte)s?|it|tok|img|[^\W\d_]+s"
_RATE = (
    rf"(?:{_COUNTED}){_PER}(?:{_SECOND}|min)|[^\W\d_]+{_PER}s(?:ec(?:ond)?)?"
    r"|(?:[kmgt]i?b|[kmgt]?flop|it|tok|img|tokens|images|items)_s(?:ec)?"
    r"|[kmgtpe]?flops?|[kmgtp]ops|[kmgt]i?bps|[fiqrt]ps"
)
# Each stands as a word. The first two are units, and the next two only say what is measured.
_MENTION = re.compile(
    rf"(?<![^\W_])(?<!['’])(?:(?!(?:{_TIME_WORDS})\b)(?P<rate>{_RATE})|(?P<time>{_SECOND})"
    rf"|(?P<rate_word>throughput|bandwidth|speed.?up|(?:higher|more).is.better)"
    rf"|(?P<time_word>{_TIME_WORDS}|(?:lower|less).is.better)|(?P<size>[kmgt]i?b|bytes))(?![^\W_])",
    re.IGNORECASE,
)
_PREFIXED = re.compile(r"(?i)([kmgtpe]?)(i?)(flop|op|b)(?:s|ps|s?[/_]s(?:ec)?)?")

_LONGEST_CELL = 80
_GROUPING = r"[\s_'’]"
_NUMBER = rf"[-+]?(?:\d(?:[\d.,]|{_GROUPING}(?=\d{{3}}))*|[.,]\d+)(?:[eE][-+]?\d+)?"
_UNIT = r"(?:[^\W\d_][^\s±+]*)?"
_QUANTITY = re.compile(
    rf"[~≈']?\s*({_NUMBER})\s*({_UNIT})\s*(?:(?:±|\+/?-)\s*{_NUMBER}\s*%?\s*({_UNIT}))?"
)


class Unit(NamedTuple):
    kind: str = ""  # "time", "rate" or "size"
    name: str = ""  # as written. Empty if a word such as "latency" gave only the kind.
    scale: float = 1.0  # to seconds, or to `base` per second
    base: str = ""  # what a rate counts


def normalized(text: object) -> str:
    return unicodedata.normalize("NFKC", str(text)).casefold().strip().strip("`*")


def words(text: object) -> list[str]:
    return re.findall(r"[^\W_]+", normalized(_spaced(text)))


def units_in(text: object) -> list[Unit]:
    return list(map(_unit, _MENTION.finditer(_spaced(text))))


def unit_in(heading: object) -> Unit:
    """The last unit of time or rate. Failing that a size, or else what a word says is measured."""
    ranked = sorted(units_in(heading), key=lambda each: (bool(each.name), each.kind != "size"))
    return ranked[-1] if ranked else Unit()


def as_unit(cell: object) -> Unit | None:
    """If the cell is nothing but a unit."""
    text = _spaced(cell).strip("()[]. ")
    if text.lower() == "min":  # in a heading it would be a minimum
        return Unit("time", text, 60.0)
    return _unit(match) if (match := _MENTION.fullmatch(text)) and _unit(match).name else None


def without_units(heading: object) -> list[str]:
    return words(_MENTION.sub(" ", _spaced(heading)))


def split(cell: str) -> tuple[str, Unit] | None:
    """A number, still as written, and its unit. None if the cell is no number."""
    match = len(cell) <= _LONGEST_CELL and _QUANTITY.fullmatch(_spaced(cell).replace("−", "-"))
    if match and (unit := as_unit(name) if (name := match[2] or match[3]) else Unit()):
        return match[1], unit
    return None


def samples(cell: str) -> list[str]:
    return [each.strip(" '") for each in cell[1:-1].split(",")] if cell[:1] == "[" else [cell]


def is_number(cell: str) -> bool:
    return split(samples(cell)[0]) is not None


def number(text: str, mark: str) -> float:
    """NaN unless it is a number with this decimal mark."""
    thousands = rf"(?:{_GROUPING}|[{'.,'.replace(mark, '')}])"
    form = rf"(?i)[-+]?(\d*|[1-9]\d{{0,2}}({thousands}\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?"
    if not re.fullmatch(form, text):
        return math.nan
    return float(re.sub(thousands, "", text).replace(",", "."))


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The one that fits more of the numbers. None if 1,250 could be either, and it matters."""
    texts = {found[0] for found in map(split, set(cells)) if found}
    point, comma = ([number(text, mark) for text in texts] for mark in ".,")
    if excess := sum(map(math.isnan, point)) - sum(map(math.isnan, comma)):
        return "," if excess > 0 else "."
    ratios = {f"{a / b:.6g}" for a, b in zip(point, comma, strict=True) if 0 < b < math.inf}
    has_comma = any("," in text for text in texts)
    if delimiter in ("", ",", "|") and not has_comma:
        return "."
    return None if len(ratios) > 1 else "," if has_comma and delimiter in (";", "\t") else "."


def _spaced(text: object) -> str:
    """With a space in "timeMs", and one spelling of µ and of digits."""
    plain = unicodedata.normalize("NFKC", str(text))
    return re.sub(r"(?<=[a-z])(?=(?:Ms|Us|Ns|Time)$)", " ", plain)


def _unit(match: re.Match[str]) -> Unit:
    kind, _, is_word = str(match.lastgroup).partition("_")
    name = "" if is_word else match[0]
    if kind == "time" and name:
        scale = _SECONDS_BY_PREFIX.get(name[:3].lower()) or _SECONDS_BY_PREFIX[normalized(name)[0]]
        return Unit(kind, name, scale)
    if kind == "rate" and (parts := _PREFIXED.fullmatch(name)):
        scale = (1024.0 if parts[2] else 1e3) ** " kmgtpe".index(parts[1].lower() or " ")
        # "b" may be bits where "B" is bytes, so only that letter keeps its case.
        return Unit(kind, name, scale, parts[3] if len(parts[3]) == 1 else parts[3].lower())
    return Unit(kind, name, base=normalized(name))
