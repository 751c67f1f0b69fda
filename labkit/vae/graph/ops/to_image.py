"""GroupNorm, SiLU and a 3×3 convolution to a few channels, in kernels of their own."""

from dataclasses import dataclass

from torch import Tensor

from labkit.vae.graph.op import Call, Op, Shape, Site

MAX_OUTPUTS = 7  # 9 taps each must fit a 64-wide accumulator


@dataclass(eq=False)
class ToImage(Op):
    """Only fusion adds it, and only for whole frames. Its output is channels-first in memory."""

    whole_inputs = (0, 1)
    allocates = True

    weight: Tensor
    bias: Tensor

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=len(self.weight)),)

    def flops(self, site: Site) -> float:
        return 2.0 * site.outputs[0].pixels * self.weight.numel()

    def scratch_bytes(self, site: Site) -> float:
        return 9 * 4 * site.outputs[0].elements + site.outputs[0].size_bytes

    def taking_bias(self, index: int, bias: Tensor) -> "ToImage":
        return self  # as GroupNorm

    def run(self, call: Call) -> list[Tensor]:
        from labkit.ops.kernels import image_taps

        x, affine = call.inputs
        return [image_taps.to_image(x, affine, self.weight, self.bias).permute(0, 2, 3, 1)]
