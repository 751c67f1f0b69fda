"""Matmuls on each pixel of [batch, height, width, channels]."""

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
