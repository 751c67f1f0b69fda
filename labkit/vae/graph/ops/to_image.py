"""A 3×3 convolution to a few channels, and any GroupNorm and SiLU before it.

They are two ops, so that strips can carry rows where the padding belongs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.vae.graph.op import Call, Op, Shape, Site, Window, Windows

MAX_OUTPUTS = 7  # 9 taps each must fit a 64-wide accumulator


@dataclass(eq=False)
class MultiplyTaps(Op):
    """Only AddTaps knows the order within a row of its output."""

    weight: Tensor
    applies_norm: bool = False  # then its second input is the norm's summary

    @property
    def whole_inputs(self) -> tuple[int, ...]:
        return (1,) if self.applies_norm else ()

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=9 * len(self.weight), dtype=torch.float32),)

    def flops(self, site: Site) -> float:
        return 2.0 * site.outputs[0].pixels * self.weight.numel()

    def run(self, call: Call) -> list[Tensor]:
        from labkit.ops.kernels import image_taps

        x, affine = call.inputs[0], call.inputs[1] if self.applies_norm else None
        return [image_taps.multiply_taps(x, affine, self.weight, call.out())]


@dataclass(eq=False)
class AddTaps(Op):
    """Taps of zeros are what the convolution's padding would have given."""

    bias: Tensor
    dtype: torch.dtype

    @property
    def windows(self) -> Windows:
        side = Window(3, before=1, after=1)
        return Windows(height=side, width=side)

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=len(self.bias), dtype=self.dtype),)

    def run(self, call: Call) -> list[Tensor]:
        from labkit.ops.kernels import image_taps

        return [image_taps.add_taps(call.inputs[0], self.bias, call.out())]
