"""A case is a dict of JSON values. Here are its id, its label, and how one is typed."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from labkit.errors import InputError

Case = dict[str, Any]
_MOST_GRID_CASES = 100_000

_MAX_TYPED_CHARS = 1000
_WORD = re.compile(r"[A-Za-z_][\w./-]*")
_SETTING = re.compile(r"""([A-Za-z_]\w*)\s*=\s*("[^"]*"|'[^']*'|[^\s,;]+)""")
_BETWEEN_SIZES = re.compile(r"[\s,;xX×*()\[\]]+")


def checked(case: object) -> Case:
    """A copy of `case`, if it survives being stored."""
    if not isinstance(case, Mapping) or not all(isinstance(key, str) for key in case):
        raise InputError(f"a case is a dict with string keys, not {case!r}")
    for key, value in case.items():
        try:
            json.dumps(value, allow_nan=False, sort_keys=True)
        except (TypeError, ValueError, RecursionError):
            raise InputError(
                f"a case holds JSON values, but {key!r} is {value!r}: "
                "name it with a string, and build it in inputs"
            ) from None
    return dict(case)


def is_axis(value: object) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def grid(axes: Mapping[str, Any]) -> list[Case]:
    """Every combination, with the last axis changing fastest. A single value holds for all."""
    lists = {name: values if is_axis(values) else [values] for name, values in axes.items()}
    if empty := [name for name, values in lists.items() if not len(values)]:
        raise InputError(f"the grid of cases has no value for {empty[0]!r}")
    if (count := math.prod(map(len, lists.values()))) > _MOST_GRID_CASES:
        raise InputError(f"the grid has {count:,} cases, and the limit is {_MOST_GRID_CASES:,}")
    plain = (values.tolist() if hasattr(values, "tolist") else values for values in lists.values())
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*plain)]


def case_id(case: Case) -> str:
    """Such as `dtype=bf16,k=512,m=16`. Stored results depend on this never changing."""
    return ",".join(f"{_token(key)}={_token(case[key])}" for key in sorted(case)) or "default"


def label(case: Case) -> str:
    """Such as `16×512×16 · bf16`: the leading integers make a shape."""
    sizes = _size_keys(case)
    shape = ["×".join(str(case[key]) for key in sizes)] if len(sizes) > 1 else []
    others = [
        value if isinstance(value, str) else f"{key}={_token(value)}"
        for key, value in case.items()
        if not shape or key not in sizes
    ]
    return " · ".join(shape + others) or "default"


def shape_hint(case: Case) -> str:
    keys = _size_keys(case)
    return "×".join(keys if len(keys) > 1 else _shape_keys(case)[:1] or keys)


def parse(text: str, like: Case) -> Case:
    """`like`, with its sizes from "64x128" and any other value from "name=value"."""
    if len(text) > _MAX_TYPED_CHARS:
        raise InputError(f"a shape has at most {_MAX_TYPED_CHARS} characters")
    settings = {name: _value(value) for name, value in _SETTING.findall(text)}
    sizes = [size for size in _BETWEEN_SIZES.split(_SETTING.sub(" ", text)) if size]
    keys = _size_keys(like)
    whole = all(size.isdecimal() and int(size) > 0 for size in sizes)
    if whole and len(sizes) > 1 >= len(keys) and (shapes := _shape_keys(like)):
        return checked({**like, shapes[0]: "x".join(sizes), **settings})
    if not whole or (len(sizes) != len(keys) if sizes else not settings):
        example = "x".join(str(like[key]) for key in keys)
        hint = shape_hint(like)
        example = like[hint] if hint in _shape_keys(like) else example
        shape = f"{hint} in positive whole numbers, such as {example}, or " if hint else ""
        raise InputError(f"cannot read {text.strip()!r}: give {shape}name=value")
    return checked({**like, **dict(zip(keys, map(int, sizes), strict=False)), **settings})


def _size_keys(case: Case) -> list[str]:
    keys = []
    for key, value in case.items():
        if type(value) is int:
            keys.append(key)
        elif keys:
            break
    return keys


def _shape_keys(case: Case) -> list[str]:
    return [key for key, value in case.items() if re.fullmatch(r"\d+(x\d+)+", str(value))]


def _token(value: object) -> str:
    """JSON, except that a plain word needs no quotes; so "1" and 1 still differ."""
    if isinstance(value, str) and _WORD.fullmatch(value) and value not in ("true", "false", "null"):
        return value
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def _value(text: str) -> object:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text.strip("'")
