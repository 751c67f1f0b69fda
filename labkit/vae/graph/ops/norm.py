"""Norms. GroupNorm is two ops, since its statistics are of the whole image."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit.ops import group_norm, rms_norm, strips
from labkit.ops.epilogue import Activation, Epilogue, Sum
from labkit.ops.running_norm import RunningNorm
from labkit.ops.strips import of_pixels
from labkit.vae.graph.op import Call, Op, Packing, Shape, Site, Value, elementwise_bytes, in_fp32
from labkit.vae.graph.ops.elementwise import Affine, InPlace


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

    @property
    def has_statistics(self) -> bool:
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
    """Fusion gives it any of its `FUNCTIONS` that follows, to apply in the same pass."""

    FUNCTIONS: ClassVar[tuple[str, ...]] = ()

    function: str = field(default="none", kw_only=True)

    def scratch_bytes(self, site: Site) -> float:
        return elementwise_bytes(site.outputs[0], site.mode.device)

    @property
    def overwrites(self) -> int:
        return 0


@dataclass(eq=False)
class GroupNorm(Norm):
    """Applies its second input, the summary of Statistics, to its first."""

    FUNCTIONS = ("silu",)
    whole_inputs = (1,)

    def scratch_bytes(self, site: Site) -> float:
        return 0 if site.outputs[0].dtype == torch.float32 else super().scratch_bytes(site)

    def taking_bias(self, index: int, bias: Tensor) -> "GroupNorm":
        return self  # the statistics were taken with the bias pending

    def run(self, call: Call) -> list[Tensor]:
        x, affine = call.inputs
        return [group_norm.apply(x, affine, silu=self.function == "silu", out=call.out())]


@dataclass(eq=False)
class RmsNorm(Norm):
    """`x / sqrt(|x|² + eps) * scale * gain + shift`, over each pixel's channels.

    Packing leaves a gain in any case, and makes the scale 1.
    """

    FUNCTIONS = ("silu", "relu")

    channels: int
    gain: Tensor | None
    scale: float
    eps: float = 0.0
    shift: Tensor | None = None

    @property
    def activation(self) -> Activation:
        return Activation(self.function, True, self.eps, self.shift)

    def vectors(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """The gain times the scale, and the shift, in fp32."""
        gain = torch.ones(self.channels, device=device) if self.gain is None else self.gain
        shift = None if self.shift is None else in_fp32(self.shift.flatten(), device)
        return in_fp32(gain.flatten(), device).mul_(self.scale), shift

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        gain, shift = self.vectors(graph.device)
        return graph.add(replace(self, gain=gain, scale=1.0, shift=shift), *inputs)

    def run(self, call: Call) -> list[Tensor]:
        epilogue = Epilogue(gain=self.gain, activation=self.activation)
        return [rms_norm.finish(call.inputs[0], epilogue, call.out())]


@dataclass(eq=False)
class LayerNorm(Norm):
    """Over each pixel's channels."""

    weight: Tensor
    bias: Tensor
    eps: float

    def scratch_bytes(self, site: Site) -> float:
        x = site.inputs[0]
        return min(x.elements, strips.elements(site.mode.device)) * (4 + 8 / x.channels)

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        weight, bias = (
            v.to(graph.device, graph.dtype, copy=True) for v in (self.weight, self.bias)
        )
        return graph.add(LayerNorm(weight, bias, self.eps), *inputs)

    def run(self, call: Call) -> list[Tensor]:
        result = call.out()
        x, out = (each.flatten(0, 1)[None] for each in (call.inputs[0], result))
        for strip, into in zip(of_pixels(x), of_pixels(out), strict=True):
            into.copy_(F.layer_norm(strip, self.weight.shape, self.weight, self.bias, self.eps))
        return [result]


@dataclass(eq=False, kw_only=True)
class BatchNorm(Affine):
    """With running statistics, so it is only a scale and a shift."""

    mean: Tensor
    variance: Tensor
    eps: float

    def vectors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        weight, bias = super().vectors(device)
        scale = weight * (in_fp32(self.variance, device) + self.eps).rsqrt()
        return scale, bias - scale * in_fp32(self.mean, device)
