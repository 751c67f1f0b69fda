"""An op's calls, described well enough to make them again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Overload = torch._ops.OpOverload


class Unknown(Exception):
    """Why a call cannot be made again from what is known of it."""


class TensorLike(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    on_host: bool = False  # whether it stays on the CPU, wherever the op runs
    data: Tensor | None = None  # only if it cannot be made up


class Call(NamedTuple):
    op: Overload
    arguments: dict[str, Any]  # those that differ from their defaults, in the schema's order
    repeats: int
    time_us: float  # of all the repeats


def parameters(op: Overload) -> dict[str, Any]:
    """By name. The first is "input", as in `torch`'s own functions, where a schema says "self"."""
    return {"input" if each.name == "self" else each.name: each for each in op._schema.arguments}


def kind_of(parameter: Any) -> str:
    """Such as "Tensor", "List[int]" or "ScalarType", whether or not it may be None."""
    kind = str(parameter.real_type)
    return kind[len("Optional[") : -1] if kind.startswith("Optional[") else kind


def without_defaults(op: Overload, arguments: dict[str, Any]) -> dict[str, Any]:
    def is_default(parameter: Any, value: object) -> bool:
        return parameter.has_default_value() and value == parameter.default_value

    given = ((name, each) for name, each in parameters(op).items() if name in arguments)
    return {name: arguments[name] for name, each in given if not is_default(each, arguments[name])}


def can_be_made_up(op: Overload, dtype: torch.dtype) -> bool:
    """Integers and booleans may be indices, lengths or masks, unless the op is pointwise."""
    return dtype.is_floating_point or dtype.is_complex or torch.Tag.pointwise in op.tags
