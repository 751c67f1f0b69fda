"""Attention with ReLU in place of softmax. All keys and values then sum to one small matrix.

A pixel's channels are, for each head in turn, its query, key and value. The sums are in fp32, as
[batch, heads, width, width + 1]: each key channel times the value, and last times 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops import strips

MOST_RUNS = 32  # of pixels, each with sums of its own. With 16 heads they fill a large GPU
_KERNEL_WIDTHS = (16, 32, 64)


def sums(x: Tensor, width: int) -> Tensor:
    if has_kernels(x.device, width):
        from labkit.ops.kernels import linear_heads

        return linear_heads.sums(x, width, MOST_RUNS)
    total = x.new_zeros(len(x), x.shape[3] // (3 * width), width, width + 1, dtype=torch.float32)
    for strip in strips.of_pixels(x):
        _, keys, values = _heads(strip, width)
        total += keys.float().relu().mT @ F.pad(values.float(), (0, 1), value=1)
    return total


def attend(x: Tensor, sums: Tensor, eps: float, out: Tensor) -> Tensor:
    width = sums.shape[2]
    if has_kernels(x.device, width):
        from labkit.ops.kernels import linear_heads

        linear_heads.attend(x, sums, eps, out)
        return out
    parts = strips.of_pixels(x)
    targets = out.view(len(x), -1, out.shape[3] // width, width).split(parts[0].shape[1], 1)
    for strip, into in zip(parts, targets, strict=True):
        mixed = _heads(strip, width)[0].float().relu() @ sums
        into.copy_((mixed[..., :-1] / (mixed[..., -1:] + eps)).transpose(1, 2))
    return out


def has_kernels(device: torch.device, width: int) -> bool:
    return width in _KERNEL_WIDTHS and devices.runs_triton(device)


def _heads(pixels: Tensor, width: int) -> tuple[Tensor, ...]:
    """Queries, keys and values, each [batch, heads, pixels, width]."""
    return pixels.unflatten(2, (-1, 3, width)).transpose(1, 2).unbind(3)
