"""`labkit.interpolate`: PyTorch's arguments, and which calls stay with PyTorch."""

import contextlib
import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from labkit.ops.interpolate.axes import RANKS, TAPS, has_channels_last
from labkit.ops.interpolate.op import is_eager, is_inside_compile, resize, run
from labkit.ops.interpolate.resize_plan import MOST_PLANS, Plan, cached_plan
from labkit.ops.transforms import is_transformed

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_LONGEST_SIDE = 2**62
_SEQUENCES = (list, tuple)
_PLANS: dict[tuple[Any, ...], Plan | None] = {}  # by the arguments as they were given


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize a tensor. This is a drop-in replacement for `torch.nn.functional.interpolate`.

    It is faster for large tensors on a GPU. Its backward pass is deterministic, sums in at least
    fp32, and is the exact transpose of its forward pass on every device.

    PyTorch's own kernel runs the forward pass wherever it is faster, as on a CPU and for small
    tensors. The mode "area", antialiasing and integer tensors go to PyTorch in both directions.

    Args:
        input: A tensor of shape `[batch, channels, ...]`, with one to three spatial dimensions.
        size: The output's spatial size, as one integer or one for each spatial dimension. Give
            either this or `scale_factor`, and leave the other as None.
        scale_factor: The multiplier for the spatial size, as one number or one for each spatial
            dimension.
        mode: "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear" or "area".
        align_corners: For the linear and cubic modes, True aligns the centres of the corner pixels
            of the input and the output. False or None aligns their outer edges.
        recompute_scale_factor: If True, `scale_factor` only sets the output's size, and the
            interpolation uses the ratio of the two sizes. False or None uses `scale_factor` as it
            is given.
        antialias: Whether to filter the input when downsampling, in the modes "bilinear" and
            "bicubic".

    Returns:
        The resized tensor, with the dtype and memory layout that PyTorch would give it.

    Example:
        >>> x = torch.randn(1, 3, 32, 32)
        >>> labkit.interpolate(x, scale_factor=2, mode="bicubic").shape
        torch.Size([1, 3, 64, 64])
    """
    # PyTorch's whole call takes under 10 µs, which leaves time for little more than one look-up.
    overridden = has_torch_function_unary(input)
    if not overridden and not antialias and is_eager(input):
        given = scale_factor if size is None else size
        if isinstance(given, _SEQUENCES):
            given = (*given, *map(type, given))
        key = (  # with types, since 2.0 equals 2 but is an error as a size
            input.shape, input.stride(), input.dtype, input.device, given, mode, align_corners,
            recompute_scale_factor, type(size), type(scale_factor), type(align_corners),
        )  # fmt: skip
        try:
            plan = _PLANS[key]
        except (KeyError, TypeError):
            options = (size, scale_factor, mode, align_corners, recompute_scale_factor)
            plan = plan_call(input.shape, input.stride(), input.dtype, input.device, *options)
            _remember(key, given, plan)
        if plan is None:
            return F.interpolate(
                input, size, scale_factor, mode, align_corners, recompute_scale_factor
            )
        needs_gradient = (input.requires_grad and torch.is_grad_enabled()) or is_transformed()
        if plan.backward_falls_back() if needs_gradient else not plan.runs_triton():
            return plan.pytorch_kernel(input, *plan.pytorch_arguments)
        if not _is_autocast(input):
            return run(input, plan)
    arguments = (input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    if overridden:
        return handle_torch_function(interpolate, (input,), *arguments)
    if _is_functionalizing() if torch.compiler.is_dynamo_compiling() else is_inside_compile():
        return _uncompiled(*arguments)
    target = None
    if not antialias and _knows_our_operator(input):
        target = _target(input.shape, input.dtype, *arguments[1:-1])
    if target is None:  # wrong arguments too, so that the errors are PyTorch's own
        return F.interpolate(*arguments)
    x = input.float() if _is_autocast(input) else input
    last = has_channels_last(x.shape, x.stride())
    return resize(x, *target, mode, bool(align_corners), last, False)


def plan_call(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None = None,
    recompute: bool | None = None,
) -> Plan | None:
    """The plan of an eager call. None if the call is left to `F.interpolate`."""
    target = _target(shape, dtype, size, scale_factor, mode, align_corners, recompute)
    if target is None:
        return None
    last = has_channels_last(shape, strides)
    return cached_plan(
        shape, strides, dtype, device, *target, mode, bool(align_corners), last, False
    )


def _remember(key: tuple[Any, ...], given: Any, plan: Plan | None) -> None:
    values = given if isinstance(given, tuple) else (given,)
    if any(isinstance(value, Tensor) for value in values):
        return  # it may hold another number next time
    if len(_PLANS) >= MOST_PLANS:
        _PLANS.clear()
    with contextlib.suppress(TypeError):  # an argument that cannot be hashed
        _PLANS[key] = plan


def _is_functionalizing() -> bool:
    """torch.compile fails on any graph that it starts inside `torch.func.functionalize`. It never
    starts one at `F.interpolate`, so it must not start one here."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() == torch._C._functorch.TransformType.Functionalize for level in levels)


# What `torch.compiler.assume_constant_result` does, without the second that its import takes.
_is_functionalizing._dynamo_marked_constant = True  # type: ignore[attr-defined]
_uncompiled = torch._disable_dynamo(interpolate)


def _is_autocast(x: Tensor) -> bool:
    """Whether PyTorch's own would now compute in fp32."""
    return x.dtype.itemsize < 4 and (
        (x.is_cuda and torch.is_autocast_enabled("cuda"))
        or (x.is_xpu and torch.is_autocast_enabled("xpu"))
    )


def _knows_our_operator(x: object) -> bool:
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        return False
    # A distributed or quantized tensor knows only PyTorch's operators, and so does TorchScript.
    return torch.compiler.is_compiling() or (
        type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and not torch.jit.is_tracing()
    )


def _target(
    shape: torch.Size,
    dtype: torch.dtype,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute: bool | None,
) -> tuple[tuple[int, ...], tuple[float, ...] | None] | None:
    """The result's sides, and the scales if they count. None if the arguments are wrong, or are
    ones that labkit has no kernel for."""
    if dtype not in _DTYPES or not isinstance(mode, str) or len(shape) not in RANKS.get(mode, ()):
        return None
    if align_corners is not None and not (TAPS[mode] > 1 and isinstance(align_corners, bool)):
        return None
    if not all(side > 0 for side in shape):
        return None
    if (size is None) == (scale_factor is None) or (recompute and size is not None):
        return None
    sides, given = shape[2:], scale_factor if size is None else size
    values = given if isinstance(given, _SEQUENCES) else [given] * len(sides)
    values = [v.item() if isinstance(v, Tensor) and v.numel() == 1 else v for v in values]
    if len(values) != len(sides) or not all(_is_number(v, whole=size is not None) for v in values):
        return None
    if size is not None:
        return tuple(torch.sym_int(value) for value in values), None
    scales = [float(value) for value in values]
    factors = values if recompute else scales  # a NumPy float32 then multiplies as one
    outputs = [torch.sym_int(side * factor) for side, factor in zip(sides, factors, strict=True)]
    if not all(0 < side < _LONGEST_SIDE for side in outputs):
        return None
    return tuple(outputs), None if recompute else tuple(scales)


def _is_number(value: Any, *, whole: bool) -> bool:
    kinds = (int, torch.SymInt, numbers.Integral) if whole else (float, int, numbers.Real)
    return isinstance(value, kinds) and not isinstance(value, bool) and 0 < value < _LONGEST_SIDE  # type: ignore[operator]
