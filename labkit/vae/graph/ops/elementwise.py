"""Ops on each number alone."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit.vae.graph.op import Call, Op, Shape, Site, elementwise_bytes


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
