"""Ops on each number alone."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit.ops.strips import of_pixels
from labkit.vae.graph.op import Call, Op, Packing, Shape, Site, Value, elementwise_bytes


@dataclass(eq=False)
class Copy(Op):
    """From any layout and device, and into `dtype` if that is given."""

    dtype: torch.dtype | None = None

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(dtype=self.dtype or x.dtype),)

    def run(self, call: Call) -> list[Tensor]:
        return [call.out().copy_(call.inputs[0])]


@dataclass(eq=False)
class InPlace(Op):
    """One that works on its output, after that has taken its input's numbers."""

    @property
    def overwrites(self) -> int:
        return 0

    def start(self, call: Call) -> Tensor:
        return copy_unless_same(call.out(), call.inputs[0])


@dataclass(eq=False)
class Silu(InPlace):
    def run(self, call: Call) -> list[Tensor]:
        return [F.silu(self.start(call), inplace=True)]


@dataclass(eq=False)
class Relu(InPlace):
    def run(self, call: Call) -> list[Tensor]:
        return [self.start(call).relu_()]


@dataclass(eq=False)
class SoftClamp(InPlace):
    """`tanh(x / limit) * limit`."""

    limit: float

    def run(self, call: Call) -> list[Tensor]:
        return [self.start(call).div_(self.limit).tanh_().mul_(self.limit)]


@dataclass(eq=False)
class Affine(InPlace):
    """`x * scale + shift`, or the inverse of that. Each is one number, or one for each channel."""

    scale: Tensor | float
    shift: Tensor | float
    is_inverse: bool = False

    def vectors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The scale and the shift that it comes to, in fp32."""
        scale, shift = (
            torch.as_tensor(each).to(device, torch.float32, copy=True).view(-1)
            for each in (self.scale, self.shift)
        )
        return (1 / scale, -shift / scale) if self.is_inverse else (scale, shift)

    def scratch_bytes(self, site: Site) -> float:
        return elementwise_bytes(site.outputs[0], site.mode.device)

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        return graph.add(Affine(*self.vectors(graph.device)), *inputs)

    def run(self, call: Call) -> list[Tensor]:
        x, out = call.inputs[0], call.out()
        assert isinstance(self.scale, Tensor) and isinstance(self.shift, Tensor)
        # In strips, since a CPU widens all that it is given of a half-precision tensor.
        for strip, into in zip(of_pixels(x), of_pixels(out), strict=True):
            torch.addcmul(self.shift, strip, self.scale, out=into)
        return [out]


@dataclass(eq=False)
class Clamp(InPlace):
    low: float
    high: float

    def run(self, call: Call) -> list[Tensor]:
        return [self.start(call).clamp_(self.low, self.high)]


@dataclass(eq=False)
class Add(Op):
    @property
    def overwrites(self) -> int:
        return 0

    def scratch_bytes(self, site: Site) -> float:
        return elementwise_bytes(site.outputs[0], site.mode.device)

    def run(self, call: Call) -> list[Tensor]:
        return [torch.add(call.inputs[0], call.inputs[1], out=call.out())]


def copy_unless_same(out: Tensor, x: Tensor) -> Tensor:
    return out if out is x else out.copy_(x)
