"""GroupNorm, SiLU and a 3×3 convolution to a few channels, in kernels of their own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.vae.graph.network import Graph, Node
from labkit.vae.graph.op import Call, Op, Shape, Site, Window, Windows

MAX_OUTPUTS = 7  # 9 taps each must fit a 64-wide accumulator


@dataclass(eq=False)
class ToImage(Op):
    """Only fusion adds it, and strips take it `in_two_ops`. In memory it gives channels-first."""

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


@dataclass(eq=False)
class MultiplyTaps(Op):
    """The first half of ToImage. Only AddTaps knows the order within a row of its output."""

    whole_inputs = (1,)

    weight: Tensor

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=9 * len(self.weight), dtype=torch.float32),)

    def flops(self, site: Site) -> float:
        return 2.0 * site.outputs[0].pixels * self.weight.numel()

    def run(self, call: Call) -> list[Tensor]:
        from labkit.ops.kernels import image_taps

        x, affine = call.inputs
        return [image_taps.multiply_taps(x, affine, self.weight, call.out())]


@dataclass(eq=False)
class AddTaps(Op):
    """The second half. Taps of zeros are what the convolution's padding would have given."""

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


def in_two_ops(graph: Graph) -> Graph:
    """With any ToImage split where its padding belongs, so that strips can carry rows there."""
    *nodes, (op, inputs, outputs, _) = graph.nodes
    if not isinstance(op, ToImage):
        return graph
    taps = (outputs[0] + 2,)  # a Builder's next value
    multiply, add = MultiplyTaps(op.weight), AddTaps(op.bias, op.weight.dtype)
    return graph.with_nodes([*nodes, Node(multiply, inputs, taps), Node(add, taps, outputs)])
