"""What one op hands to the next: an activation, and the work on it that is still owed."""

from typing import NamedTuple

import torch
from torch import Tensor

LEAST_SQUARES = 1e-24  # under an RMS norm's root, as in F.normalize


class Moments(NamedTuple):
    """The mean and the sum of squared deviations of each run of pixels, by channel."""

    values: Tensor  # [batch, 2, channels, runs], fp32
    counts: Tensor  # [runs], fp32: the pixels in each

    @staticmethod
    def empty(batch: int, channels: int, runs: int, device: torch.device) -> "Moments":
        values = torch.empty((batch, 2, channels, runs), dtype=torch.float32, device=device)
        return Moments(values, values.new_empty(runs))


class Shortcut(NamedTuple):
    """An addend that has yet to pass a 1×1 convolution."""

    x: Tensor
    weight: Tensor  # [out, in, 1, 1], dense


class Sum(NamedTuple):
    """An activation whose value is `x + bias + addend`, with the additions still owed."""

    x: Tensor  # [batch, height, width, channels]
    bias: Tensor | None = None  # [channels], fp32; always given with an addend
    addend: Tensor | None = None  # like x
    moments: Moments | None = None  # of x, if they came for free; never given with an addend
    activated: Tensor | None = None  # x after the next RMS norm and SiLU; then nothing is owed


class Finish(NamedTuple):
    """What is to become of `y`. The sum is `y + bias`, and with `adds` also what `total` holds."""

    bias: Tensor | None = None  # [channels], fp32
    gain: Tensor | None = None  # likewise. With it, the output is `silu(sum / |sum| * gain)`
    total: Tensor | None = None  # takes the sum. With neither this nor a gain, the output does
    adds: bool = False


def joined(bias: Tensor, owed: Tensor | None) -> Tensor:
    return bias if owed is None else bias + owed


def shortcut_bias(weight: Tensor, bias: Tensor, owed: Tensor | None) -> Tensor:
    """Of a 1×1 convolution whose input owes a bias. It has no padding, so a bias maps to a bias."""
    return bias if owed is None else bias.addmv(weight.flatten(1).float(), owed)
