"""A convolution of unrounded operands, on matrix units that take only the 11 bits of fp16 or tf32.

Each operand is split in two, its first 11 bits and the rest. Of the four products that this makes,
that of the two rests is too small to matter.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from labkit.vae.graph.op import Call, Op, Packing, Shape, Site, Value
from labkit.vae.graph.ops.conv import Conv

_FIRST_BITS = -(2**13)  # a mask for fp32, which has 13 more


@dataclass(eq=False)
class SplitDigits(Op):
    """Each fp32 channel becomes three of `dtype`: its first bits, the rest, and the first again."""

    dtype: torch.dtype

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=3 * x.channels, dtype=self.dtype),)

    def scratch_bytes(self, site: Site) -> float:
        return 2 * site.inputs[0].size_bytes

    def run(self, call: Call) -> list[Tensor]:
        x, out = call.inputs[0], call.out()
        parts, first = out.unflatten(3, (3, -1)), _first_bits(x)
        parts[..., ::2, :] = first[..., None, :]
        torch.sub(x, first, out=parts[..., 1, :])
        return [out]


def pack_unrounded(conv: Conv, graph: Packing, x: Value) -> Value:
    """`x` is in fp32, whatever the convolution computes in."""
    weight = conv.weight.to(graph.device).float()
    first = _first_bits(weight)
    split = replace(conv, weight=torch.cat([first, first, weight - first], 1))
    return split.pack(graph, graph.add(SplitDigits(graph.dtype), x))


def _first_bits(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & _FIRST_BITS).view(torch.float32)
