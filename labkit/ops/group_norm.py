"""GroupNorm in two passes: one that gathers statistics, one that applies them.

Both are bound by memory bandwidth, so each does all else that needs the same bytes. The first
adds the residual, the second applies SiLU, and a convolution's bias never gets a pass at all.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops import pointwise
from labkit.ops.epilogue import Sum
from labkit.ops.strips import of_pixels

# Without Triton, a GPU's fast passes round after each step, and those through fp32 only once.
# Every layer adds about as much error, whatever its size. So the layers of this many channels,
# which are most of a VAE's but hold few of its bytes, go through fp32.
_MANY_CHANNELS = 512
_FEW_ELEMENTS = 2**20  # in an item. A pass over fewer is no longer than its launch
_MAX_ELEMENTS = 2**30  # past 32-bit indices, BatchNorm's statistics may copy their input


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
    mean, variance = (each.unflatten(1, (groups, -1)) for each in _channel_moments(value.x))
    offset = None if pending_bias is None else pending_bias.view(groups, -1)
    spread, group_mean = torch.var_mean(
        mean if offset is None else mean + offset, 2, correction=0, keepdim=True
    )
    inverse_deviation = spread.add_(variance.mean(2, keepdim=True)).add_(eps).rsqrt_()
    affine = mean.new_empty((len(mean), 2, len(weight)))
    scale, shift = affine.unflatten(2, (groups, -1)).unbind(1)
    torch.mul(weight.view(groups, -1), inverse_deviation, out=scale)
    center = group_mean if offset is None else group_mean - offset
    torch.addcmul(bias.view(groups, -1), center, scale, value=-1, out=shift)
    return Sum(value.x, pending_bias), affine


def _channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance over the pixels, each [batch, channels] in fp32."""
    if pointwise.has_fused_passes(x):
        # Small items are copied side by side, as the channels of one, to share a launch.
        together = x.flatten(1, 2).split(max(1, _FEW_ELEMENTS // x.shape[1:].numel()))
        moments = [_column_moments(items.transpose(0, 1).flatten(1)) for items in together]
        mean, variance = (
            moments[0] if len(moments) == 1 else map(torch.cat, zip(*moments, strict=True))
        )
        return mean.view(len(x), -1), variance.view(len(x), -1)
    strips, pixels = of_pixels(x), x.shape[1] * x.shape[2]
    # Squares are taken about the mean: E[x²] − E[x]² cancels away when the mean is large.
    mean = torch.stack([strip.sum(1, dtype=torch.float32) for strip in strips]).sum(0) / pixels
    squares = [(strip - mean[:, None]).square_().sum(1) for strip in strips]
    return mean, torch.stack(squares).sum(0) / pixels


def _column_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """In one pass, by Welford's method, which a large mean does not upset."""
    if rows.numel() <= _MAX_ELEMENTS:
        return torch.batch_norm_update_stats(rows, None, None, 0)
    top, bottom = rows.chunk(2)
    (mean, variance), (other_mean, other_variance) = map(_column_moments, (top, bottom))
    share = len(bottom) / len(rows)
    between = share * (1 - share) * (mean - other_mean).square()
    return mean.lerp(other_mean, share), variance.lerp(other_variance, share) + between


def _takes_fast_passes(x: Tensor, other: Tensor) -> bool:
    return (
        pointwise.has_fused_passes(x, other)
        and x.shape[1:].numel() >= _FEW_ELEMENTS
        and (x.dtype == torch.float32 or x.shape[3] < _MANY_CHANNELS)
    )


def apply(x: Tensor, affine: Tensor, *, silu: bool, out: Tensor | None = None) -> Tensor:
    """`x * scale + shift`, then SiLU. `out` may be `x`."""
    out = torch.empty_like(x) if out is None else out
    if devices.runs_triton(x.device):
        from labkit.ops.kernels import group_norm_passes

        return group_norm_passes.apply(x, affine, out, silu)

    if _takes_fast_passes(x, out):
        for item, (scale, shift), into in zip(x, affine, out, strict=True):
            pointwise.scale_and_shift(item, scale, shift, into)
        return F.silu(out, inplace=True) if silu else out
    scale, shift = affine[:, :, None].unbind(1)
    for strip, into in zip(of_pixels(x), of_pixels(out), strict=True):
        wide = torch.addcmul(shift, strip, scale, out=into if x.dtype == torch.float32 else None)
        into.copy_(F.silu(wide, inplace=True) if silu else wide)
        del wide  # or it would still be held while the next is made
    return out


def settle(value: Sum) -> Tensor:
    """Do the additions that are pending in `value`, in place."""
    x, bias, addend = value[:3]
    if bias is None:
        return x
    if addend is None:
        if pointwise.has_fused_passes(x) and x.numel() >= _FEW_ELEMENTS:
            return pointwise.add_bias(x, bias, x)
        # In strips, since a CPU widens all that it is given of a half-precision tensor.
        for strip in of_pixels(x) if x.is_cpu else [x]:
            strip.add_(bias)
        return x
    if devices.runs_triton(x.device):
        from labkit.ops.kernels import group_norm_passes

        # The statistics cost no extra traffic, and a kernel without them one more compilation.
        group_norm_passes.add_and_measure(x, bias, addend)
        return x
    if _takes_fast_passes(x, addend):
        # The bias goes first, since the addend is mostly the larger, and so is a rounding after it.
        return pointwise.add_bias(x, bias, x).add_(addend)
    for strip, more in zip(of_pixels(x), of_pixels(addend), strict=True):
        if x.is_cpu:  # where a cast is a pass of its own in any case
            strip.copy_(strip.float().add_(bias).add_(more))
        else:
            torch.add(strip + bias, more, out=strip)
    return x
