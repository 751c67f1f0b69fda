"""Copy the host's weights into the layout and precision that the ops want.

Whatever is folded is folded wide, and rounded once. Biases and norms stay in fp32.
"""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.decode._steps import (
    Attention,
    Cast,
    Conv,
    FoldedAttention,
    Fork,
    Linear,
    Norm,
    Residual,
    RmsNorm,
    Step,
    Steps,
    Stretch,
    ToFrames,
    ToImage,
    Upsample,
)

_AnyNorm = TypeVar("_AnyNorm", Norm, RmsNorm, Norm | RmsNorm)
_ALIGNED_CHANNELS = 8  # 16 bytes in half precision, which the fast kernels need of every pixel


def still(steps: Steps) -> Steps:
    """For clips of one frame, whose past is zeros: only the last tap in time is left."""

    def last(conv: Conv) -> Conv:
        return Conv(conv.weight[:, :, -1], conv.bias) if conv.weight.ndim == 5 else conv

    def flat(step: Step) -> Step:
        match step:
            case Conv():
                return last(step)
            case Residual():
                return step._replace(conv1=last(step.conv1), conv2=last(step.conv2))
            case ToFrames(_, Conv(weight, bias)):
                return step._replace(conv=Conv(weight[:, :, -1:], bias), taps=1)
        return step

    return tuple(flat(step) for step in steps if not isinstance(step, Stretch))


def pack(
    steps: Steps,
    dtype: torch.dtype,
    first_dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> Steps:
    """The same steps, sharing no memory with the host. `first_dtype` holds until an upsampling."""
    packed: list[Step] = []
    current = first_dtype or dtype
    for step in steps:
        if isinstance(step, Upsample) and current != dtype:
            packed.append(Cast(current := dtype))
        packed.append(_pack(step if device is None else _moved(step, device), current))
    return tuple(packed)


def _moved(node: Any, device: torch.device) -> Any:
    if isinstance(node, tuple):
        return type(node)(*(_moved(each, device) for each in node))
    return node.to(device) if isinstance(node, Tensor) else node


def _pack(step: Step, dtype: torch.dtype) -> Step:
    match step:
        case Conv():
            return _conv(step, dtype)
        case Residual(norm1, conv1, norm2, conv2, shortcut):
            shortcut = None if shortcut is None else _conv(shortcut, dtype)
            return Residual(
                _norm(norm1), _conv(conv1, dtype), _norm(norm2), _conv(conv2, dtype), shortcut
            )
        case Attention():
            return _fold_attention(step, dtype)
        case Upsample(conv):  # its solver folds it, and rounds then
            return step._replace(conv=_conv(conv, conv.weight.dtype))
        case Stretch(Conv() as conv):
            return Stretch(_conv(conv, dtype))
        case Fork():
            return step
        case ToFrames(norm, Conv(weight, bias)):
            # So few outputs leave a convolution bound by its reads, and this is a third of those.
            taps = weight.movedim(2, 0).flatten(0, 1)
            taps = F.pad(taps, (*[0] * 7, -len(taps) % _ALIGNED_CHANNELS))
            return step._replace(norm=_norm(norm), conv=_conv(Conv(taps, bias), dtype))
        case ToImage(norm, conv, wraps):
            return ToImage(_norm(norm), _conv(conv, dtype), wraps)
    raise AssertionError(f"{type(step).__name__} is packed already")


def _fold_attention(step: Attention, dtype: torch.dtype) -> FoldedAttention:
    """With one head, the key projection moves to the queries, and the value's to the output.

    The key's bias adds the same to all of a query's scores, which softmax ignores. The value's
    bias passes through whole, because the probabilities sum to one.
    """
    query, key, value, out = (Linear(*(tensor.float() for tensor in layer)) for layer in step[1:])
    to_keys = key.weight.T * key.weight.shape[0] ** -0.5
    return FoldedAttention(
        _norm(step.norm),
        Linear((to_keys @ query.weight).to(dtype), (to_keys @ query.bias).to(dtype)),
        Linear((out.weight @ value.weight).to(dtype), out.weight @ value.bias + out.bias),
    )


def _conv(conv: Conv, dtype: torch.dtype) -> Conv:
    """In the order that this device's usual solvers want, so that they need no second copy."""
    order: tuple[int, ...] = (0, 2, 3, 1)
    if conv.weight.ndim == 5:
        is_stacked = conv.weight.device.type != "cuda" or devices.is_rocm()
        order = (0, 3, 4, 2, 1) if is_stacked else (0, 2, 3, 4, 1)
    weight = torch.empty_permuted(conv.weight.shape, order, dtype=dtype, device=conv.weight.device)
    return Conv(weight.copy_(conv.weight), _wide(conv.bias))


def _norm(norm: _AnyNorm) -> _AnyNorm:
    if isinstance(norm, RmsNorm):
        return norm._replace(weight=_wide(norm.weight.flatten()).mul_(norm.scale), scale=1.0)
    return norm._replace(weight=_wide(norm.weight), bias=_wide(norm.bias))


def _wide(vector: Tensor) -> Tensor:
    return vector.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
