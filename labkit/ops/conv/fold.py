"""Fold nearest 2× upsampling into the 3×3 convolution that follows it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops.conv.problem import Problem

_SIGNIFICANT_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 11}  # the last in tf32


def fold_upsample(problem: Problem, weight: Tensor) -> Tensor:
    """The [in, out, 4, 4] weight of a transposed convolution with stride 2 and padding 1.

    After nearest upsampling, two of three neighbouring taps read the same pixel. Adding those
    weights leaves 4/9 of the work, and no upsampled tensor. They are added in fp32 at least.
    """
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    padded = F.pad(wide.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    rows = padded[:, :, 1:] + padded[:, :, :-1]
    folded = rows[..., 1:] + rows[..., :-1]
    del wide, padded, rows  # a small budget has no room for these beside the rounding's temporaries
    in_tf32 = problem.conv_rounds and problem.on_gpu and devices.has_tf32(problem.device)
    if problem.dtype.itemsize == 2 or in_tf32:
        _round_to_equal_sums(folded, problem.dtype)
    return folded.to(problem.dtype)


def by_phase(problem: Problem, weight: Tensor) -> Tensor:
    """[phases, out, down, across, in], dense. Each phase of an upsampling is a 2×2 convolution."""
    if not problem.upsample:
        return weight.permute(0, 2, 3, 1)[None].to(problem.dtype).contiguous()
    taps = fold_upsample(problem, weight).flip(2, 3).permute(1, 2, 3, 0)
    return torch.stack([taps[:, y::2, x::2] for y in (0, 1) for x in (0, 1)]).contiguous()


def _round_to_equal_sums(folded: Tensor, dtype: torch.dtype) -> None:
    """In place. The four taps of each phase add up to one number, and must go on doing so.

    Rounded one by one, they would draw a faint checkerboard on a flat area, which trained decoders
    magnify. So the sum is rounded once, and each phase's smallest tap makes up the difference.
    """
    # On the largest tap's grid, which the other taps' grids divide.
    total = _rounded(folded[..., ::2, ::2].sum((2, 3)), folded.abs().amax((2, 3)), dtype)
    for y, x in ((0, 0), (0, 1), (1, 0), (1, 1)):
        taps = folded[..., y::2, x::2].flatten(2)
        taps = _rounded(taps, taps, dtype)
        difference = (total - taps.sum(2))[..., None]
        taps.scatter_add_(2, taps.abs().argmin(2, keepdim=True), difference)
        folded[..., y::2, x::2] = taps.unflatten(2, (2, 2))


def _rounded(x: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    """To multiples of the last bit that `like` has in that dtype."""
    exponent = torch.frexp(like).exponent - _SIGNIFICANT_BITS[dtype]
    info = torch.finfo(dtype)
    step = exponent.to(x.dtype).exp2_().clamp_(max(info.smallest_normal * info.eps, 2.0**-126))
    return (x / step).round_().mul_(step)
