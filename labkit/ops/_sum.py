"""What one op hands to the next: an activation, and the work on it that is still owed."""

from typing import NamedTuple

from torch import Tensor


class Moments(NamedTuple):
    """Each run's mean and sum of squared deviations, by channel.

    The runs cover `pixels`, and only the last is short. An upsampling has four such series in a
    row, one for each phase.
    """

    values: Tensor  # [batch, 2, channels, runs], fp32
    pixels: int
    run_pixels: int


class Sum(NamedTuple):
    """An activation whose value is `x + bias + addend`, with the additions still owed."""

    x: Tensor  # [batch, height, width, channels]
    bias: Tensor | None = None  # [channels], fp32; always given with an addend
    addend: Tensor | None = None  # like x
    moments: Moments | None = None  # of x, if they came for free; never given with an addend


def joined(bias: Tensor, owed: Tensor | None) -> Tensor:
    return bias if owed is None else bias + owed


def shortcut_bias(weight: Tensor, bias: Tensor, owed: Tensor | None) -> Tensor:
    """Of a 1×1 convolution whose input owes a bias. It has no padding, so a bias maps to a bias."""
    return bias if owed is None else bias.addmv(weight.flatten(1).float(), owed)
