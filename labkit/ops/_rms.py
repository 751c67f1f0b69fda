"""The end of a convolution in a network with RMS norms.

Such a norm sees one pixel only. So one pass adds the bias and the residual, and applies the next
norm and its SiLU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import _device
from labkit.ops._strips import of_pixels
from labkit.ops._sum import LEAST_SQUARES, Finish


def finish(y: Tensor, how: Finish, out: Tensor, *, silu: bool = True) -> Tensor:
    """`out` may be `y`. With a total and no gain, it is left alone."""
    if how.total is None and how.gain is None:
        how = how._replace(total=out)
    if _device.runs_triton(y.device):
        from labkit.ops import _rms_triton

        _rms_triton.finish(y, how, out, silu)
        return out
    totals = of_pixels(out if how.total is None else how.total)
    for strip, total, into in zip(of_pixels(y), totals, of_pixels(out), strict=True):
        wide = strip.to(torch.float32, copy=True)
        if how.bias is not None:
            wide += how.bias
        if how.adds:
            wide += total
        if how.total is not None:
            total.copy_(wide)
        if how.gain is not None:
            wide /= torch.linalg.vector_norm(wide, dim=-1, keepdim=True).clamp_(LEAST_SQUARES**0.5)
            wide *= how.gain
            into.copy_(F.silu(wide, inplace=True) if silu else wide)
        del wide
    return out
