"""Copies of [batch, height, width, channels] that compute nothing."""

import math

import torch
from torch import Tensor


def copy_pixels(out: Tensor, x: Tensor) -> Tensor:
    """`out.copy_(x)`, 16 bytes at a time. A GPU would copy strided tensors number by number."""
    if out.is_cuda and x.dtype == out.dtype and _has_wide_pixels(x) and _has_wide_pixels(out):
        out.view(torch.complex128).copy_(x.view(torch.complex128))
        return out
    return out.copy_(x)


def pad(out: Tensor, x: Tensor, top: int, left: int, mode: str) -> Tensor:
    """Fill `out` with `x` at that corner, and around it as a convolution's `padding_mode` says."""
    copy_pixels(out[:, top : top + x.shape[1], left : left + x.shape[2]], x)
    for axis, before in ((1, top), (2, left)):
        size = x.shape[axis]
        for index in (*range(before), *range(before + size, out.shape[axis])):
            if mode == "zeros":
                out.select(axis, index).zero_()
            else:
                source = before + _source(index - before, size, mode)
                copy_pixels(out.select(axis, index), out.select(axis, source))
    return out


def _source(index: int, size: int, mode: str) -> int:
    if mode == "circular":
        return index % size
    edge = min(max(index, 0), size - 1)
    return edge if mode == "replicate" else 2 * edge - index


def _has_wide_pixels(x: Tensor) -> bool:
    *strides, last = x.stride()
    return last == 1 and math.gcd(x.shape[-1], x.storage_offset(), *strides) * x.itemsize % 16 == 0
