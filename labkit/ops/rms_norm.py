"""The end of a convolution in a network with RMS norms.

Such a norm sees one pixel only. So one pass adds the bias and the residual, and applies the next
norm and its activation.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops import pointwise
from labkit.ops.epilogue import LEAST_SQUARES, Epilogue
from labkit.ops.strips import of_pixels


def finish(y: Tensor, epilogue: Epilogue, out: Tensor) -> Tensor:
    """`out` may be `y`. With a total and no gain, it is left alone."""
    if epilogue.total is None and epilogue.gain is None:
        epilogue = epilogue._replace(total=out)
    if devices.runs_triton(y.device):
        from labkit.ops.kernels import rms_finish

        rms_finish.finish(y, epilogue, out)
        return out
    if pointwise.has_fused_passes(y, out, epilogue.total):
        _finish_in_passes(y, epilogue, out)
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
            function, normalizes, eps, shift = epilogue.activation
            if normalizes:
                length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
                wide /= length.hypot_(length.new_full((), eps**0.5)).clamp_(LEAST_SQUARES**0.5)
            wide *= epilogue.gain
            if shift is not None:
                wide += shift
            into.copy_(_activated(wide, function, wide))
        del wide
    return out


def _finish_in_passes(y: Tensor, epilogue: Epilogue, out: Tensor) -> None:
    """On a GPU without Triton. Each pass computes in fp32, and stores in the dtype of `y`."""
    bias, gain, total = epilogue.bias, epilogue.gain, epilogue.total
    channels, (function, normalizes, eps, shift) = y.shape[-1], epilogue.activation
    # As one item, so that each strip is contiguous.
    strips = (
        of_pixels(x.view(1, 1, -1, channels)) for x in (y, out if total is None else total, out)
    )
    if (
        gain is not None and normalizes
    ):  # this gives back the host's own weight, so the cast rounds nothing
        gain = torch.mul(gain, channels**-0.5, out=y.new_empty(channels))
    for strip, summed, into in zip(*strips, strict=True):
        if bias is not None:
            strip = pointwise.add_bias(
                strip, bias, torch.empty_like(strip) if epilogue.adds else summed
            )
        if epilogue.adds:
            strip = summed.add_(strip)
        elif bias is None and total is not None:
            summed.copy_(strip)
        if gain is None:
            continue
        if normalizes:
            strip = F.rms_norm(strip, [channels], gain, max(eps, LEAST_SQUARES) / channels)
        if shift is not None:
            strip = pointwise.add_bias(strip, shift, into)
        _activated(strip, function, into)


def _activated(x: Tensor, function: str, out: Tensor) -> Tensor:
    if function == "none":
        return out.copy_(x)
    return torch.ops.aten.silu.out(x, out=out) if function == "silu" else torch.clamp(x, 0, out=out)
