"""The work before and after a convolution, which a solver may fuse into it."""

from typing import NamedTuple

import torch
from torch import Tensor

LEAST_SQUARES = 1e-24  # under an RMS norm's root, as in F.normalize
LEAST_RMS = 1e-15  # a floor for what scales divide by. Two of them still multiply in fp32


class Prologue(NamedTuple):
    """The norm and SiLU before a convolution."""

    # One number in fp32, which no item's root mean square exceeds after them. If there is no norm
    # it is None, and a solver that needs a bound measures the input.
    most_rms: Tensor | None = None
    affine: Tensor | None = None  # a GroupNorm's, if the input has yet to pass it and SiLU
    workspace: Tensor | None = None  # as much as a solver that fuses them states, if it is planned

    @staticmethod
    def of(most_rms: Tensor) -> "Prologue":
        return Prologue(most_rms.float().clamp(LEAST_RMS))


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
    """An activation whose value is `x + bias + addend`, with those additions still pending."""

    x: Tensor  # [batch, height, width, channels]
    bias: Tensor | None = None  # [channels], fp32; always given with an addend
    addend: Tensor | None = None  # like x
    moments: Moments | None = None  # of x, if they came for free; never given with an addend


class Activation(NamedTuple):
    """With a gain, it makes `function(sum / sqrt(|sum|² + eps) * gain + shift)` of each pixel."""

    function: str = "silu"  # or "relu", or "none"
    normalizes: bool = True  # if not, nothing divides the sum, and the gain must be all ones
    eps: float = 0.0
    shift: Tensor | None = None  # [channels], fp32


class Epilogue(NamedTuple):
    """What follows a convolution's result `y`. The sum is `y + bias + addend`.

    Before a GroupNorm, a solver does as much of it as it can, and returns the rest as a Sum. Before
    an RMS norm it does all of it, in place: any addend is then `total` itself.
    """

    bias: Tensor | None = None  # [channels], fp32
    addend: Tensor | Shortcut | None = None
    gain: Tensor | None = None  # like the bias. With it, the output is the sum's `activation`
    total: Tensor | None = None  # takes the sum. With neither this nor a gain, the output does
    activation: Activation = Activation()

    @property
    def adds(self) -> bool:
        return self.addend is not None
