"""The operator `labkit::resize`. It is linear, so its derivative is itself, transposed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from labkit import _device
from labkit.ops.interpolate import _plain, _tiling
from labkit.ops.interpolate._axes import TAPS, Resize, dense

_MOST_PLANS = 4096


def resize(
    x: Tensor,
    sides: Sequence[int],
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool,
    last: bool,
    transposed: bool,
) -> Tensor:
    """`sides` are the result's. `scales` and `last` are always the forward's, as in `Resize`."""
    arguments = (x, sides, scales, mode, align_corners, last, transposed)
    if torch.compiler.is_compiling():
        return torch.ops.labkit.resize.default(*arguments)
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return _Transformable.apply(x, _Options(arguments[1:]))
    plain = type(x) is Tensor and torch._C._has_storage(x) and not x.is_meta
    watched = torch._C._len_torch_dispatch_stack() or (x.requires_grad and torch.is_grad_enabled())
    if watched or not plain:
        return torch.ops.labkit.resize.default(*arguments)
    return _run(*arguments)  # the dispatcher would double the time of a small call


def has_channels_last(x: Tensor) -> bool:
    """By PyTorch's rule, which knows no such layout for signals."""
    if x.ndim == 3:
        return x.shape[1] > 1 and x.stride(1) == 1 and x.stride(2) > 1
    shape, strides, reach = x.shape, x.stride(), 1
    for dim in (1, *range(x.ndim - 1, 1, -1)):
        if strides[dim] < reach:
            return False
        reach = strides[dim] * shape[dim]
    return strides[1] != reach and strides[0] >= reach


def _run(
    x: Tensor,
    sides: Sequence[int],
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool,
    last: bool,
    transposed: bool,
) -> Tensor:
    inputs, outputs = map(tuple, (sides, x.shape[2:]) if transposed else (x.shape[2:], sides))
    spec = Resize(inputs, outputs, tuple(scales) if scales else None, mode, align_corners, last)
    if x.dtype != torch.float64 and _device.runs_triton(x.device):
        return _launcher(spec, transposed, x.shape, x.stride(), x.dtype, x.device)(x)
    source_last = has_channels_last(x)
    result = _plain.transposed(x, spec, last=source_last) if transposed else _plain.forward(x, spec)
    strides = _result_strides(result.shape, source_last, transposed)
    if result.stride() == strides:
        return result.to(x.dtype)
    return x.new_empty_strided(result.shape, strides).copy_(result)


@functools.lru_cache(maxsize=_MOST_PLANS)
def _launcher(
    spec: Resize,
    transposed: bool,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Callable[[Tensor], Tensor]:
    """It holds no memory on the device, so it is safe on any stream and in any graph."""
    from labkit.ops.interpolate._resize_triton import _resize_kernel

    like = torch.empty_strided(shape, strides, device="meta")
    last = has_channels_last(like)
    is_dense = (like.movedim(1, -1) if last else like).is_contiguous()
    result_shape = (*shape[:2], *(spec.inputs if transposed else spec.outputs))
    result_strides = _result_strides(result_shape, last, transposed)
    layout = "first" if not last else "turn" if len(shape) == 3 and not transposed else "last"
    grid, arguments = _tiling.plan(
        shape[0], shape[1], spec.axes(device.type),
        taps=TAPS[spec.mode], transposed=transposed, layout=layout, dtype=dtype, device=device,
    )  # fmt: skip
    compiled = None

    def launch(x: Tensor) -> Tensor:
        nonlocal compiled
        source = x if is_dense else dense(x, last=last)
        if last and source.data_ptr() % _tiling.VECTOR_BYTES:
            source = source.clone()
        result = x.new_empty_strided(result_shape, result_strides)
        with _device.current(device):
            if compiled is not None:  # Triton's own lookup takes longer than the launch
                compiled(source, result, *arguments)
            else:
                kernel = _resize_kernel[grid](source, result, *arguments, num_warps=_tiling.WARPS)
                compiled = kernel[grid] if device.type == "cuda" else None
        return result

    return launch


def _result_strides(shape: Sequence[int], source_last: bool, transposed: bool) -> tuple[int, ...]:
    """The source's layout, except that a resized signal is contiguous, as PyTorch's is."""
    rank = len(shape)
    last = source_last and (transposed or rank > 3)
    strides, stride = [0] * rank, 1
    for dim in [1, *range(rank - 1, 1, -1), 0] if last else range(rank - 1, -1, -1):
        strides[dim], stride = stride, stride * shape[dim]
    return tuple(strides)


def _fake(x: Tensor, sides: Sequence[int], *options: Any) -> Tensor:
    shape = (*x.shape[:2], *sides)
    return x.new_empty_strided(shape, _result_strides(shape, has_channels_last(x), options[-1]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, *options, transposed = inputs
    ctx.opposite = (list(x.shape[2:]), *options, not transposed)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return resize(grad, *ctx.opposite), *[None] * len(ctx.opposite)


def _vmap(info: Any, dims: Sequence[Any], x: Tensor, *options: Any) -> tuple[Tensor, int]:
    x = x.movedim(dims[0], 0)
    return resize(x.flatten(0, 1), *options).unflatten(0, x.shape[:2]), 0


class _Options:
    """One opaque argument, which `torch.func` does not take apart."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values


class _Transformable(torch.autograd.Function):
    """For `torch.func` and forward-mode derivatives, which a registered operator cannot have."""

    @staticmethod
    def forward(x: Tensor, options: _Options) -> Tensor:
        return torch.ops.labkit.resize.default(x, *options.values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.options = inputs[1].values
        _remember(ctx, (inputs[0], *ctx.options), output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _backward(ctx, grad)[:2]

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return resize(tangent, *ctx.options)

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], x: Tensor, options: _Options) -> tuple[Tensor, int]:
        return _vmap(info, dims, x, *options.values)


_NAME = "labkit::resize"
torch.library.define(
    _NAME,
    "(Tensor x, SymInt[] sides, float[]? scales, str mode, bool align_corners, bool last, "
    "bool transposed) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
torch.library.impl(_NAME, "default", _run)
torch.library.register_fake(_NAME, _fake)
torch.library.register_autograd(_NAME, _backward, setup_context=_remember)
torch.library.register_vmap(_NAME, _vmap)
