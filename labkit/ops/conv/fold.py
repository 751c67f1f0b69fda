"""Fold nearest 2× upsampling into the 3×3 convolution that follows it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def fold_upsample(weight: Tensor) -> Tensor:
    """The [in, out, 4, 4] weight of a transposed convolution with stride 2 and padding 1.

    After nearest upsampling, two of three neighbouring taps read the same pixel. Adding those
    weights leaves 4/9 of the work, and no upsampled tensor. They are added in fp32 at least.
    """
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    padded = F.pad(wide.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    rows = padded[:, :, 1:] + padded[:, :, :-1]
    return rows[..., 1:] + rows[..., :-1]


def by_phase(weight: Tensor, upsample: bool) -> Tensor:
    """[phases, out, down, across, in]. Each phase of an upsampling is a 2×2 convolution."""
    if not upsample:
        return weight.permute(0, 2, 3, 1)[None]
    taps = fold_upsample(weight).flip(2, 3).permute(1, 2, 3, 0)
    return torch.stack([taps[:, y::2, x::2] for y in (0, 1) for x in (0, 1)])
