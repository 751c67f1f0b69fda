"""Copy the host's weights into the layout and precision that the ops want.

Whatever is folded is folded wide, and rounded once. Biases and norms stay in fp32.
"""

import torch
from torch import Tensor

from labkit.decode._steps import (
    Attention,
    Cast,
    Conv,
    FoldedAttention,
    Linear,
    Norm,
    Residual,
    Step,
    Steps,
    ToImage,
    Upsample,
)


def pack(steps: Steps, dtype: torch.dtype, first_dtype: torch.dtype | None = None) -> Steps:
    """The same steps, sharing no memory with the host. `first_dtype` holds until an upsampling."""
    packed: list[Step] = []
    current = first_dtype or dtype
    for step in steps:
        if isinstance(step, Upsample) and current != dtype:
            packed.append(Cast(current := dtype))
        packed.append(_pack(step, current))
    return tuple(packed)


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
            return Upsample(_conv(conv, conv.weight.dtype))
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
    weight = conv.weight.to(dtype, memory_format=torch.channels_last, copy=True)
    return Conv(weight, _wide(conv.bias))


def _norm(norm: Norm) -> Norm:
    return norm._replace(weight=_wide(norm.weight), bias=_wide(norm.bias))


def _wide(vector: Tensor) -> Tensor:
    return vector.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
