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
