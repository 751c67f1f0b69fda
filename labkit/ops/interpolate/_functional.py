"""`labkit.interpolate`: PyTorch's arguments, and which calls stay with PyTorch."""

import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from labkit.ops.interpolate._axes import RANKS, TAPS
from labkit.ops.interpolate._op import has_channels_last, resize

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_LONGEST_SIDE = 2**62
_AUTOCAST_TO_FP32 = ("cuda", "xpu")  # the devices on which PyTorch's own does


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`torch.nn.functional.interpolate`, faster on a GPU. Its backward is deterministic, sums in
    fp32, and is the exact transpose of its forward on every device.

    Area, antialiasing and integer tensors go to PyTorch.
    """
    arguments = (input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    if has_torch_function_unary(input):
        return handle_torch_function(interpolate, (input,), *arguments)
    target = None
    if not antialias and _is_ours(input, mode, align_corners):
        target = _target(input.shape[2:], size, scale_factor, recompute_scale_factor)
    if target is None:  # wrong arguments too, so that the errors are PyTorch's own
        return F.interpolate(*arguments)
    kind = input.device.type
    if kind in _AUTOCAST_TO_FP32 and input.dtype.itemsize < 4 and torch.is_autocast_enabled(kind):
        input = input.float()
    return resize(input, *target, mode, bool(align_corners), has_channels_last(input), False)


def _is_ours(x: object, mode: object, align_corners: object) -> bool:
    if not isinstance(x, Tensor) or x.dtype not in _DTYPES or x.layout != torch.strided:
        return False
    # A distributed or quantized tensor knows only PyTorch's operators, and so does TorchScript.
    if not torch.compiler.is_compiling() and (
        type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ or torch.jit.is_tracing()
    ):
        return False
    return (
        isinstance(mode, str)
        and x.ndim in RANKS.get(mode, ())
        and x.numel() > 0
        and (align_corners is None or (TAPS[mode] > 1 and isinstance(align_corners, bool)))
    )


def _target(
    sides: tuple[int, ...], size: Any, scale_factor: Any, recompute: bool | None
) -> tuple[list[int], list[float] | None] | None:
    """The result's sides, and the scales if they count. None if the arguments are wrong."""
    if (size is None) == (scale_factor is None) or (recompute and size is not None):
        return None
    given = scale_factor if size is None else size
    values = given if isinstance(given, (list, tuple)) else [given] * len(sides)
    values = [v.item() if isinstance(v, Tensor) and v.numel() == 1 else v for v in values]
    if len(values) != len(sides) or not all(_is_number(v, whole=size is not None) for v in values):
        return None
    if size is not None:
        return [torch.sym_int(value) for value in values], None
    scales = [float(value) for value in values]
    factors = values if recompute else scales  # a NumPy float32 then multiplies as one
    outputs = [torch.sym_int(side * factor) for side, factor in zip(sides, factors, strict=True)]
    if not all(0 < side < _LONGEST_SIDE for side in outputs):
        return None
    return outputs, None if recompute else scales


def _is_number(value: Any, *, whole: bool) -> bool:
    kinds = (int, torch.SymInt, numbers.Integral) if whole else (float, int, numbers.Real)
    return isinstance(value, kinds) and not isinstance(value, bool) and 0 < value < _LONGEST_SIDE  # type: ignore[operator]
