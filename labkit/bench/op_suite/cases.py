"""A call as a case of JSON values, and from a case the op's arguments again.

A tensor is its shape, such as `weight="64x3x7x7"`. Where it is not contiguous, of the case's
`dtype` and on the suite's device, keys such as `weight_order` or `weight_dtype` say so.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor

from labkit import devices
from labkit.bench.op_suite.calls import (
    Call,
    Overload,
    TensorLike,
    can_be_made_up,
    kind_of,
    parameters,
)
from labkit.errors import InputError
from labkit.results.cases import Case

Kept = dict[str, list[Tensor | None]]  # the contents that were captured, by argument

_SCALAR = "scalar"  # the shape of a tensor with no axes
_EXTRAS = ("dtype", "order", "strides", "device")
_NAMED = {"ScalarType": torch.dtype, "MemoryFormat": torch.memory_format, "Layout": torch.layout}
_SHORT_NAMES: dict[object, str] = {dtype: name for name, dtype in devices.DTYPES.items()}
_RIGHT_FACTORS = ("mat2", "batch2", "vec")
_LARGEST_INTEGER = 8  # that is made up: small enough for a shift or a power


def tensors_in(value: object) -> list[TensorLike]:
    items = value if isinstance(value, list) else [value]
    return [each for each in items if isinstance(each, TensorLike)]


def case_of(call: Call) -> tuple[Case, Kept]:
    tensors = [each for value in call.arguments.values() for each in tensors_in(value)]
    usual = max(tensors, key=lambda each: math.prod(each.shape)).dtype if tensors else None
    shapes, others, kept = Case(), Case(), Kept()
    for name, value in call.arguments.items():
        if not tensors_in(value):
            others[name] = _plain(value)
            continue
        items = value if isinstance(value, list) else [value]
        fields = [{} if each is None else _fields(each, usual) for each in items]
        for key in ("shape", *_EXTRAS):
            if any(found := [each.get(key) for each in fields]):
                into, key = (shapes, name) if key == "shape" else (others, f"{name}_{key}")
                into[key] = found if isinstance(value, list) else found[0]
        kept[name] = [each and each.data for each in items]
    return shapes | ({_dtype_key(call.op): _plain(usual)} if tensors else {}) | others, kept


def arguments_of(
    op: Overload, case: Case, kept: Kept, device: torch.device, *, positive: bool = False
) -> dict[str, Any]:
    """Those that the case names. Made-up numbers are normal, or else `positive`."""

    def tensor(name: str, index: int, fields: dict[str, Any]) -> Tensor | None:
        if fields["shape"] is None:
            return None
        shape = _shape(name, fields["shape"])
        dtype = _named(name, torch.dtype, fields["dtype"] or case.get(_dtype_key(op)))
        where = torch.device("cpu") if fields["device"] == "cpu" else device
        strides = fields["strides"] or _strides(shape, fields["order"])
        count = 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
        memory = _made_up(count if math.prod(shape) else 0, dtype, where, positive)
        if dtype.is_floating_point and dtype.itemsize > 1:  # float8 has too little range
            memory /= math.sqrt(_terms(name, shape) or 1)
        made = memory.as_strided(shape, strides)
        if not can_be_made_up(op, dtype) and where.type != "meta":
            if name not in kept:
                raise InputError(f"{name} cannot be made up, so only the model's own cases run")
            # An axis that repeats its memory takes only one write.
            once = tuple(slice(None) if stride else slice(1) for stride in strides)
            made[once] = kept[name][index][once]  # type: ignore[index]
        return made

    known = parameters(op)
    extras = {f"{name}_{key}" for name in known for key in _EXTRAS}
    if unknown := case.keys() - known.keys() - extras - {_dtype_key(op)}:
        raise InputError(f"{op.name()} has no argument {min(unknown)!r}: it has {', '.join(known)}")
    arguments: dict[str, Any] = {}
    for name in filter(case.__contains__, known):
        kind = kind_of(known[name])
        fields = {"shape": case[name]} | {key: case.get(f"{name}_{key}") for key in _EXTRAS}
        if kind == "Tensor":
            arguments[name] = tensor(name, 0, fields)
        elif "Tensor" in kind:
            arguments[name] = [
                tensor(name, index, {key: each and each[index] for key, each in fields.items()})
                for index in range(len(case[name]))
            ]
        else:
            arguments[name] = _value(name, kind, case[name], device)
    return arguments


def _dtype_key(op: Overload) -> str:
    """An op such as `softmax` has a `dtype` of its own."""
    return "tensor_dtype" if "dtype" in parameters(op) else "dtype"


def _fields(tensor: TensorLike, usual: torch.dtype | None) -> dict[str, Any]:
    shape, fields = tensor.shape, {}
    order = sorted(range(len(shape)), key=lambda axis: -tensor.strides[axis])

    def lies_as(strides: list[int]) -> bool:
        pairs = zip(shape, strides, tensor.strides, strict=True)
        return all(side <= 1 or one == other for side, one, other in pairs)

    channels_last = [0, *range(2, len(shape)), 1] if len(shape) in (4, 5) else None
    # A 1×1 kernel lies alike either way, but PyTorch picks its layout by the strides of 1s too.
    if list(tensor.strides) == _strides(shape, channels_last) != _strides(shape, None):
        fields = {"order": channels_last}
    elif not lies_as(_strides(shape, None)):
        is_dense = lies_as(_strides(shape, order))
        fields = {"order": order} if is_dense else {"strides": list(tensor.strides)}
    return fields | {
        "shape": "x".join(map(str, shape)) or _SCALAR,
        "dtype": None if tensor.dtype == usual else _plain(tensor.dtype),
        "device": "cpu" if tensor.on_host else None,
    }


def _strides(shape: tuple[int, ...], order: list[int] | None) -> list[int]:
    """Of dense memory whose axes lie in this order, the outermost first."""
    order = order or list(range(len(shape)))
    return list(torch.empty_permuted(shape, order, device="meta").stride())


def _shape(name: str, text: object) -> tuple[int, ...]:
    if text != _SCALAR and not re.fullmatch(r"\d+(x\d+)*", str(text)):
        raise InputError(f"{name} is a shape, such as 8x64, not {text!r}")
    return () if text == _SCALAR else tuple(map(int, str(text).split("x")))


def _terms(name: str, shape: tuple[int, ...]) -> int:
    """How many products of this tensor's an output sums, if it is a layer's weights.

    They are scaled as a model's are. Beside a sum of thousands of normal numbers a missing bias
    is within bf16's tolerance, and a recurrent layer magnifies every rounding.
    """
    if name in _RIGHT_FACTORS:
        return math.prod(shape[-2:][:1])
    return math.prod(shape[1:]) if "weight" in name or name == "params" else 1


def _made_up(count: int, dtype: torch.dtype, device: torch.device, positive: bool) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        drawn = dtype if dtype.itemsize > 1 else torch.float16  # float8 has no generator
        numbers = torch.empty(count, dtype=drawn, device=device)
        return (numbers.uniform_(0.1, 0.9) if positive else numbers.normal_()).to(dtype)
    least, most = (0, 1) if dtype == torch.bool else (1, _LARGEST_INTEGER)
    return torch.randint(least, most + 1, (count,), dtype=dtype, device=device)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, tuple(_NAMED.values())):
        return _SHORT_NAMES.get(value) or str(value).removeprefix("torch.")
    if isinstance(value, torch.device):
        return value.type
    is_beyond_json = isinstance(value, float) and not math.isfinite(value)
    return str(value) if is_beyond_json else value


def _value(name: str, kind: str, value: Any, device: torch.device) -> Any:
    if not isinstance(value, str) or kind == "str":
        return value
    if kind == "Device":
        return torch.device("cpu") if value == "cpu" else device
    return _named(name, _NAMED[kind], value) if kind in _NAMED else float(value)


def _named(name: str, kind: type, text: object) -> Any:
    found = devices.DTYPES.get(str(text)) or vars(torch).get(str(text))
    if not isinstance(found, kind):
        raise InputError(f"{text!r} is no {kind.__name__} of PyTorch's, as {name} needs")
    return found
