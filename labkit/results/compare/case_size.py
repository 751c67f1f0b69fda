"""How large a case is, told from its parameters' names; and the same case at another size."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from labkit.errors import positive_whole
from labkit.results.cases import Case, case_id

RANGES = ("under 100k", "100k–5M", "over 5M")

_SMALL_ELEMENTS, _LARGE_ELEMENTS = 100_000, 5_000_000
TYPICAL_ELEMENTS = dict(zip(RANGES, (30_000, 1_000_000, 10_000_000), strict=True))
_ROUNDING = 0.1
_KEPT_MULTIPLE = 16  # a side that a VAE or a tile divides stays so

_COUNTS = ("elements", "numel", "nelements", "numelements", "elementcount", "elems", "nelem")
_BATCHES = ("batch", "batchsize", "bs", "b", "n")
_CHANNELS = ("channels", "c", "inputs", "outputs", "inchannels", "outchannels", "hidden", "dim")
_SIDES = ("width", "height", "depth", "length", "w", "h", "d", "l", "rows", "cols", "seqlen")
_NO_TENSOR = re.compile("kernel|filter|stride|pad|dilat|block|tile|scale|grid|window")
_SHAPE = re.compile(r"[(\[]\s*\d+(\s*[,;x×]\s*\d+)*,?\s*[)\]]|\d+(\s*[x×*]\s*\d+)+", re.I)
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,\s_'’]\d{3})+")
_SCALED = re.compile(r"(\d+(?:[.,]\d+)?(?:e\+?\d{1,2})?) ?([kmg]?)", re.I)
_LONGEST_CELL = 100


class Size(NamedTuple):
    elements: float = math.nan
    source: str = ""  # how it was worked out, in words
    sides: tuple[str, ...] = ()  # the parameters to scale for another size
    counted: bool = False  # whether the table says so itself


def size_of(params: Case, column: str | None = None) -> Size:
    """Of the case's largest tensor. `column` names a count or a shape, and overrides any guess."""
    if column is not None:
        value = params.get(column)
        sides = [float(side) for side in _shape(value)] or [_whole(value) or math.nan]
        return Size(float(math.prod(sides)), column, (column,), counted=True)
    names = {_plain(key): key for key in params}
    whole = {name: count for name, key in names.items() if (count := _whole(params[key]))}

    def among(choices: Iterable[str]) -> list[str]:
        return [name for name in choices if name in whole]

    def size(factors: list[str], scaled: list[str]) -> Size:
        keys = tuple(names[name] for name in scaled)
        source = " × ".join(names[name] for name in factors)
        return Size(math.prod(float(whole[name]) for name in factors), source, keys)

    if found := among(_COUNTS)[:1]:
        return size(found, found)._replace(counted=True)
    if len(found := among("mkn")) == 3:
        return size(sorted(found, key=whole.__getitem__)[1:], found)._replace(
            source="the largest matrix of " + ", ".join(names[name] for name in found)
        )
    outer = among(_BATCHES)[:1] + sorted(among(_CHANNELS), key=whole.__getitem__)[-1:]
    shapes = {
        key: shape
        for name, key in names.items()
        if not _NO_TENSOR.search(name) and (shape := _shape(params[key]))
    }
    if shapes:
        largest = max(shapes.values(), key=math.prod)
        rest = size(outer if len(largest) <= 3 else [], [])  # four sides are the whole tensor
        source = ("the larger of " if len(shapes) > 1 else "") + " and ".join(shapes)
        source = " × ".join(filter(None, [rest.source, source]))
        return Size(rest.elements * math.prod(map(float, largest)), source, tuple(shapes))
    if found := among(_SIDES):
        return size(outer + found + among(["frames"]), found)
    found = among(["size", "n"])[:1]
    return size(found, found) if found else Size()


def range_of(elements: float) -> str:
    """Empty if the size is unknown."""
    if math.isnan(elements):
        return ""
    return RANGES[(elements >= _SMALL_ELEMENTS) + (elements > _LARGE_ELEMENTS)]


def is_about(word: str, elements: float) -> bool:
    """Whether a round count, such as "50M", names this size."""
    return word[-1:].lower() in tuple("kmg") and abs(_whole(word) / elements - 1) <= _ROUNDING


def require_positive_sizes(case: Case, like: Case) -> None:
    """Only of what is known to be a size: `dim=-1` and `padding=0` are fair."""
    batches = [key for key in case if _plain(key) in ("batch", "batchsize")]
    for key in (*size_of(like).sides, *batches):
        if type(like.get(key, 1)) is int:
            positive_whole(key, case[key])


def kind_of(case: Case) -> str:
    """What is the same for cases that differ only in size."""
    sides = size_of(case).sides
    return case_id({key: value for key, value in case.items() if key not in sides})


def cases_to_fill(cases: Iterable[Case], wanted: str) -> list[Case]:
    """Cases in the range `wanted`: one for each setting of the parameters that are not sides."""
    target, nearest = TYPICAL_ELEMENTS[wanted], dict[str, tuple[float, Case, Size]]()
    for case in cases:
        if (size := size_of(case)).sides:
            kind, distance = kind_of(case), abs(math.log(size.elements / target))
            if kind not in nearest or distance < nearest[kind][0]:
                nearest[kind] = distance, case, size
    found = []
    for _, case, size in nearest.values():
        power = math.log2(size_of(_scaled(case, size, 2)).elements / size.elements)
        scaled = _scaled(case, size, (target / size.elements) ** (1 / power))
        if range_of(size_of(scaled).elements) == wanted:
            found.append(scaled)
    return found


def _scaled(case: Case, size: Size, factor: float) -> Case:
    def side(length: int) -> int:
        multiple = math.gcd(length, _KEPT_MULTIPLE)
        return multiple * max(1, round(length * factor / multiple))

    def scaled(value: Any) -> Any:
        if not (shape := _shape(value)):
            return side(_whole(value))
        kept = 2 if len(shape) > 2 else 0  # batch and channels
        shape[kept:] = map(side, shape[kept:])
        return "x".join(map(str, shape)) if isinstance(value, str) else shape

    return case | {key: scaled(case[key]) for key in size.sides}


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _whole(value: object) -> int:
    """A positive count, such as 4096, "1,000,000", "1e6" or "30k"; or else 0."""
    text = str(value).strip()
    if isinstance(value, bool) or len(text) > 24:
        return 0
    if _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    if not (match := _SCALED.fullmatch(text)):
        return 0
    count = float(match[1].replace(",", ".")) * 1000 ** " kmg".index(match[2].lower() or " ")
    return round(count) if count < 1e18 and abs(count - round(count)) < 1e-6 else 0


def _shape(value: object) -> list[int]:
    text = str(value).strip().removeprefix("torch.Size(").replace("])", "]")
    if len(text) > _LONGEST_CELL or not _SHAPE.fullmatch(text):
        return []
    sides = [int(side) for side in re.findall(r"\d+", text)]
    return sides if all(sides) else []
