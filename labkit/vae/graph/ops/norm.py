"""Norms. GroupNorm is two ops, since its statistics are of the whole image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.ops import group_norm, rms_norm
from labkit.ops.epilogue import Epilogue, Sum
from labkit.ops.running_norm import RunningNorm
from labkit.vae.graph.op import Call, Op, Packing, Shape, Site, Value, elementwise_bytes, in_fp32
from labkit.vae.graph.ops.elementwise import InPlace


@dataclass(eq=False)
class Statistics(InPlace):
    """Passes its input on. Its summary is GroupNorm as a scale and a shift for each channel."""

    weight: Tensor
    bias: Tensor
    groups: int
    eps: float

    @property
    def has_summary(self) -> bool:
        return True

    def summary(self, y: Shape) -> Shape:
        return Shape(y.frames, 1, 2, y.channels, torch.float32)

    def running_summary(self) -> RunningNorm:
        return RunningNorm(self.weight, self.bias, self.groups, self.eps)

    def scratch_bytes(self, site: Site) -> float:
        return elementwise_bytes(site.outputs[0], site.mode.device)

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        weight, bias = (in_fp32(each, graph.device) for each in (self.weight, self.bias))
        return graph.add(Statistics(weight, bias, self.groups, self.eps), *inputs)

    def run(self, call: Call) -> list[Tensor]:
        x = self.start(call)
        return self.measure(Sum(x), call) if call.site.summarizes else [x]

    def measure(self, value: Sum, call: Call) -> list[Tensor]:
        """The same pass adds any addend. A bias alone stays pending, and the summary has it."""
        if call.running is not None:
            return [call.running.add(value).x]
        value, affine = group_norm.gather(value, self.weight, self.bias, self.groups, self.eps)
        return [value.x, affine]


@dataclass(eq=False)
class Norm(Op):
    """One that can apply SiLU in the same pass."""

    silu: bool

    def scratch_bytes(self, site: Site) -> float:
        return elementwise_bytes(site.outputs[0], site.mode.device)

    @property
    def overwrites(self) -> int:
        return 0


@dataclass(eq=False)
class GroupNorm(Norm):
    """Applies its second input, the summary of Statistics, to its first."""

    whole_inputs = (1,)

    def scratch_bytes(self, site: Site) -> float:
        return 0 if site.outputs[0].dtype == torch.float32 else super().scratch_bytes(site)

    def taking_bias(self, index: int, bias: Tensor) -> "GroupNorm":
        return self  # the statistics were taken with the bias pending

    def run(self, call: Call) -> list[Tensor]:
        x, affine = call.inputs
        return [group_norm.apply(x, affine, silu=self.silu, out=call.out())]


@dataclass(eq=False)
class RmsNorm(Norm):
    """`x / |x| * scale * gain`, over each pixel's channels. Packing makes the scale 1."""

    gain: Tensor
    scale: float = 1.0

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        gain = in_fp32(self.gain.flatten(), graph.device).mul_(self.scale)
        return graph.add(RmsNorm(self.silu, gain), *inputs)

    def run(self, call: Call) -> list[Tensor]:
        epilogue = Epilogue(gain=self.gain)
        return [rms_norm.finish(call.inputs[0], epilogue, call.out(), silu=self.silu)]
