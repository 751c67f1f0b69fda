"""The end of a convolution in a network with RMS norms.

Such a norm sees one pixel only. So one pass adds the bias and the residual, and applies the next
norm and its SiLU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops.epilogue import LEAST_SQUARES, Finish
from labkit.ops.strips import of_pixels


def finish(y: Tensor, how: Finish, out: Tensor, *, silu: bool = True) -> Tensor:
    """`out` may be `y`. With a total and no gain, it is left alone."""
    if how.total is None and how.gain is None:
        how = how._replace(total=out)
    if devices.runs_triton(y.device):
        from labkit.ops.kernels import rms_finish

        rms_finish.finish(y, how, out, silu)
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
