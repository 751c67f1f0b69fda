"""GroupNorm in two passes: one that gathers statistics, one that applies them.

Both are bound by memory bandwidth, so each does all else that needs the same bytes. The first
adds the residual, the second applies SiLU, and a convolution's bias never gets a pass at all.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops.epilogue import Sum
from labkit.ops.strips import of_pixels


def gather(value: Sum, weight: Tensor, bias: Tensor, groups: int, eps: float) -> tuple[Sum, Tensor]:
    """Work out the norm of `value`. If it has an addend, settle it on the way.

    Returns the same value without an addend, and its norm as an affine map of `x`: a scale and a
    shift for each item and channel, [batch, 2, channels] in fp32.
    """
    pending_bias = value.bias if value.addend is None else None
    if devices.runs_triton(value.x.device):
        from labkit.ops.kernels import group_norm_passes

        moments = value.moments or group_norm_passes.add_and_measure(
            value.x, value.bias, value.addend
        )
        affine = group_norm_passes.affine(moments, pending_bias, weight, bias, groups, eps)
        return Sum(value.x, pending_bias), affine

    if value.addend is not None:
        settle(value)
    strips, pixels = of_pixels(value.x), value.x.shape[1] * value.x.shape[2]
    # Squares are taken about the mean: E[x²] − E[x]² cancels away when the mean is large.
    mean = torch.stack([strip.sum(1, dtype=torch.float32) for strip in strips]).sum(0) / pixels
    squares = [(strip - mean[:, None]).square_().sum(1) for strip in strips]
    variance = (torch.stack(squares).sum(0) / pixels).unflatten(1, (groups, -1))
    offset = torch.zeros_like(bias) if pending_bias is None else pending_bias
    mean = (mean + offset).unflatten(1, (groups, -1))
    group_mean = mean.mean(2, keepdim=True)
    group_variance = (variance + (mean - group_mean).square()).mean(2, keepdim=True)
    scale = weight.view(groups, -1) * (group_variance + eps).rsqrt()
    shift = bias.view(groups, -1) + (offset.view(groups, -1) - group_mean) * scale
    return Sum(value.x, pending_bias), torch.stack([scale.flatten(1), shift.flatten(1)], dim=1)


def apply(x: Tensor, affine: Tensor, *, silu: bool, out: Tensor | None = None) -> Tensor:
    """`x * scale + shift`, then SiLU, with a single rounding at the end. `out` may be `x`."""
    out = torch.empty_like(x) if out is None else out
    if devices.runs_triton(x.device):
        from labkit.ops.kernels import group_norm_passes

        return group_norm_passes.apply(x, affine, out, silu)

    scale, shift = affine[:, :, None].unbind(1)
    for strip, into in zip(of_pixels(x), of_pixels(out), strict=True):
        wide = torch.addcmul(shift, strip, scale, out=into if x.dtype == torch.float32 else None)
        into.copy_(F.silu(wide, inplace=True) if silu else wide)
    return out


def settle(value: Sum) -> Tensor:
    """Do the additions that are pending in `value`, in place."""
    x, bias, addend = value[:3]
    if bias is None:
        return x
    if addend is None:
        # In strips, since a CPU widens all that it is given of a half-precision tensor.
        for strip in of_pixels(x) if x.is_cpu else [x]:
            strip.add_(bias)
        return x
    if devices.runs_triton(x.device):
        from labkit.ops.kernels import group_norm_passes

        # The statistics cost no extra traffic, and a kernel without them one more compilation.
        group_norm_passes.add_and_measure(x, bias, addend)
        return x
    for strip, more in zip(of_pixels(x), of_pixels(addend), strict=True):
        strip.copy_(strip.float().add_(bias).add_(more))
    return x
