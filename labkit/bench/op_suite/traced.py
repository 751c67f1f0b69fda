"""A call from what Kineto wrote of it: shapes, dtypes, strides, and numbers as text."""

from typing import Any

import torch

from labkit.bench.op_suite.calls import (
    Call,
    Overload,
    TensorLike,
    Unknown,
    can_be_made_up,
    kind_of,
    parameters,
    without_defaults,
)
from labkit.profiles.ops import OpCalls

# By their names in C++, in the order of c10's ScalarType, whose numbers a trace also holds.
_DTYPES = {
    "unsigned char": torch.uint8, "signed char": torch.int8, "short int": torch.int16,
    "int": torch.int32, "long int": torch.int64, "c10::Half": torch.float16,
    "float": torch.float32, "double": torch.float64, "c10::complex<c10::Half>": torch.complex32,
    "c10::complex<float>": torch.complex64, "c10::complex<double>": torch.complex128,
    "bool": torch.bool, "c10::qint8": None, "c10::quint8": None, "c10::qint32": None,
    "c10::BFloat16": torch.bfloat16,
}  # fmt: skip
_NUMBERED: dict[str, list[Any]] = {
    "ScalarType": list(_DTYPES.values()),
    "Layout": [torch.strided],
    "MemoryFormat": [
        torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d,
    ],
}  # fmt: skip
_DTYPES |= {"long": torch.int64, "short": torch.int16}  # as clang spells them
_DTYPES |= {"c10::Float8_e4m3fn": torch.float8_e4m3fn, "c10::Float8_e5m2": torch.float8_e5m2}
_LONGEST_LIST = 30  # of tensors whose shapes Kineto writes
_NUMBERS = {"int", "SymInt", "float", "bool", "number"}
_PYTHON_NUMBERS = torch.float64, torch.int64  # `x * 0.5` makes a tensor of one, on the CPU


def traced_call(overloads: list[Overload], calls: OpCalls, weight: str) -> Call:
    if not calls.dtypes:
        raise Unknown("the trace does not have its arguments")
    if (op := next((op for op in overloads if fits(op, calls)), None)) is None:
        raise Unknown("this version of PyTorch has no overload that takes the trace's arguments")
    arguments = {
        name: _argument(op, name, kind_of(parameter), calls, index)
        for index, (name, parameter) in enumerate(parameters(op).items())
    }
    return Call(op, without_defaults(op, arguments), calls.calls, calls.total[weight])


def may_be(call: Call, calls: OpCalls) -> bool:
    """Whether a captured call agrees with all that the trace says of these."""
    if not fits(call.op, calls):
        return False
    for index, (name, parameter) in enumerate(parameters(call.op).items()):
        value, shape = call.arguments.get(name, parameter.default_value), calls.shapes[index]
        if isinstance(value, TensorLike):
            strides = calls.strides[index] if calls.strides else value.strides
            is_same = value[:3] == (shape, _DTYPES.get(calls.dtypes[index]), strides)
        elif calls.dtypes[index] == "TensorList":
            written = value if len(value) <= _LONGEST_LIST else []
            strides = tuple(each.strides for each in written)
            is_same = shape == tuple(each.shape for each in written) and (
                not calls.strides or calls.strides[index] == strides
            )
        else:
            try:
                is_same = value == _argument(call.op, name, kind_of(parameter), calls, index)
            except Unknown:
                is_same = not shape
        if not is_same:
            return False
    return True


def fits(op: Overload, calls: OpCalls) -> bool:
    def takes(parameter: Any, written: str) -> bool:
        kind = kind_of(parameter)
        if written == "Scalar":
            return kind in _NUMBERS or kind in _NUMBERED
        if written in ("ScalarList", "TensorList", "GenericList"):
            return kind.startswith("List[") and ("Tensor" in kind) == (written == "TensorList")
        if written:
            return kind == "Tensor"
        # Nothing is written for None, a string, a device, or a list that may hold None.
        is_optional = str(parameter.real_type).startswith("Optional[")
        return is_optional or kind not in (*_NUMBERS, "List[int]", "List[SymInt]", "Tensor")

    every = op._schema.arguments
    return len(every) == len(calls.dtypes) and all(map(takes, every, calls.dtypes))


def _argument(op: Overload, name: str, kind: str, calls: OpCalls, index: int) -> Any:
    written = calls.dtypes[index]
    if kind == "Tensor":
        strides = calls.strides[index] if calls.strides else None
        return _tensor(op, name, written, calls.shapes[index], strides) if written else None
    if "Tensor" in kind:
        raise Unknown(f"a trace does not describe the tensors in the list {name}")
    if kind in ("str", "Device"):
        raise Unknown(f"a trace does not hold the value of {name}")
    if not written:
        return None
    text = calls.concrete[index] if calls.concrete else ""
    try:
        if kind.startswith("List["):
            if not text.startswith("["):
                raise ValueError
            return [_number(each) for each in text[1:-1].split(",") if each]
        return _NUMBERED[kind][int(text)] if kind in _NUMBERED else _number(text)
    except (ValueError, IndexError):
        raise Unknown(f"the trace does not hold the value of {name}") from None


def _tensor(op: Overload, name: str, written: str, shape: Any, strides: Any) -> TensorLike:
    if (dtype := _DTYPES.get(written)) is None:
        raise Unknown(f"{name} is of the type {written}, which labkit cannot make up")
    if not can_be_made_up(op, dtype):
        raise Unknown(
            f"{name} holds {str(dtype).removeprefix('torch.')} values, such as indices or a mask, "
            "which cannot be made up from a shape"
        )
    try:
        contiguous = torch.empty(shape, device="meta").stride()
        strides = torch.empty_strided(shape, strides or contiguous, device="meta").stride()
    except (TypeError, RuntimeError):
        raise Unknown(f"the trace has no valid shape for {name}") from None
    return TensorLike(tuple(shape), dtype, strides, not shape and dtype in _PYTHON_NUMBERS)


def _number(text: str) -> float:
    text = text.strip()
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("-").isdecimal() else float(text)
