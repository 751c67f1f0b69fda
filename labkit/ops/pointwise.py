"""Matmuls and affine maps on each pixel of [batch, height, width, channels]."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """`weight` is [out, in]."""
    if out is None:
        return F.linear(x, weight, bias)
    if bias is None:
        torch.mm(x.flatten(0, 2), weight.T, out=out.flatten(0, 2))
    else:
        torch.addmm(bias, x.flatten(0, 2), weight.T, out=out.flatten(0, 2))
    return out


def add_conv(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`out += conv(x, weight)` for a 1×1 weight: the matmul does the addition for nothing."""
    out.flatten(0, 2).addmm_(x.flatten(0, 2), weight.flatten(1).T)
    return out


def has_fused_passes(*tensors: Tensor | None) -> bool:
    """Whether PyTorch's norm kernels take these, reading half precision and computing in fp32."""
    return all(x is None or (_is_on_gpu(x) and x.is_contiguous()) for x in tensors)


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> Tensor:
    """`x * scale + shift` by fp32 vectors, rounded once. Only where `has_fused_passes` holds.

    BatchNorm's kernel is three times as fast as `addcmul`, which is slow on mixed dtypes.
    """
    pixels, into = (each.view(-1, len(scale)) for each in (x, out))
    torch.batch_norm_elemt(pixels, None, shift, torch.zeros_like(scale), scale, 0, out=into)
    return out


def add_bias(x: Tensor, bias: Tensor, out: Tensor) -> Tensor:
    return scale_and_shift(x, torch.ones_like(bias), bias, out)
