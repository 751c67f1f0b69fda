"""PyTorch's own kernels for a resize, called without `F.interpolate`'s checks of the arguments."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.ops.interpolate.axes import TAPS, Resize, dense

_FIRST_NORMAL_BITS = 2**23


def forward_call(resize: Resize, device_type: str) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    """The function, and its arguments after the tensor."""
    scales = resize.scales_on(device_type) or None
    size = None if scales else resize.outputs
    return getattr(torch._C._nn, _name(resize)), (size, *_alignment(resize), scales)


def backward(grad: Tensor, resize: Resize) -> Tensor:
    """What PyTorch's autograd would give, which is not always the transpose."""
    kernel = getattr(torch.ops.aten, f"{_name(resize)}_backward").default
    shape, scales = (*grad.shape[:2], *resize.inputs), resize.scales_on(grad.device.type)
    return kernel(grad, resize.outputs, shape, *_alignment(resize), *scales)


def chosen_inputs(
    resize: Resize, place: int, channels: int, dtype: torch.dtype, device: torch.device
) -> np.ndarray:
    """The input that each output copies along one axis, asked of the forward itself. PyTorch has
    several kernels for nearest, which round and take shortcuts differently, and picks one by size,
    layout, and whether there are four channels."""
    # Bit patterns, since fp32 counts only to 2^24.
    bits = torch.int64 if dtype == torch.float64 else torch.int32
    first = _FIRST_NORMAL_BITS << 29 if dtype == torch.float64 else _FIRST_NORMAL_BITS
    ramp = torch.arange(first, first + resize.inputs[place], dtype=bits, device=device).view(dtype)
    ramp = ramp.view(-1, *[1] * (len(resize.inputs) - place - 1))
    kernel, arguments = forward_call(resize, device.type)
    resized = kernel(dense(ramp.expand(1, channels, *resize.inputs), last=resize.last), *arguments)
    chosen = resized[0, 0].movedim(place, 0)
    while chosen.ndim > 1:
        chosen = chosen[:, 0]
    return chosen.view(bits).cpu().numpy().astype(np.int64) - first


def _name(resize: Resize) -> str:
    stem = f"upsample_{resize.mode.replace('-', '_')}{len(resize.inputs)}d"
    return f"_{stem}" if resize.mode == "nearest-exact" else stem


def _alignment(resize: Resize) -> tuple[bool, ...]:
    return (resize.align_corners,) if TAPS[resize.mode] > 1 else ()
