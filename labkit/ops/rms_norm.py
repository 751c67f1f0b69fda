"""The end of a convolution in a network with RMS norms.

Such a norm sees one pixel only. So one pass adds the bias and the residual, and applies the next
norm and its SiLU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops.epilogue import LEAST_SQUARES, Epilogue
from labkit.ops.strips import of_pixels


def finish(y: Tensor, epilogue: Epilogue, out: Tensor, *, silu: bool = True) -> Tensor:
    """`out` may be `y`. With a total and no gain, it is left alone."""
    if epilogue.total is None and epilogue.gain is None:
        epilogue = epilogue._replace(total=out)
    if devices.runs_triton(y.device):
        from labkit.ops.kernels import rms_finish

        rms_finish.finish(y, epilogue, out, silu)
        return out
    totals = of_pixels(out if epilogue.total is None else epilogue.total)
    for strip, total, into in zip(of_pixels(y), totals, of_pixels(out), strict=True):
        wide = strip.to(torch.float32, copy=True)
        if epilogue.bias is not None:
            wide += epilogue.bias
        if epilogue.adds:
            wide += total
        if epilogue.total is not None:
            total.copy_(wide)
        if epilogue.gain is not None:
            wide /= torch.linalg.vector_norm(wide, dim=-1, keepdim=True).clamp_(LEAST_SQUARES**0.5)
            wide *= epilogue.gain
            into.copy_(F.silu(wide, inplace=True) if silu else wide)
        del wide
    return out
