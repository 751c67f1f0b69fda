"""Ops on each number alone."""

import math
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


def copy_pixels(out: Tensor, x: Tensor) -> Tensor:
    """`out.copy_(x)`, 16 bytes at a time. A GPU would copy strided tensors number by number."""
    if out.is_cuda and x.dtype == out.dtype and _has_wide_pixels(x) and _has_wide_pixels(out):
        out.view(torch.complex128).copy_(x.view(torch.complex128))
        return out
    return out.copy_(x)


def _has_wide_pixels(x: Tensor) -> bool:
    *strides, last = x.stride()
    return last == 1 and math.gcd(x.shape[-1], x.storage_offset(), *strides) * x.itemsize % 16 == 0
