"""Layers whose channels are mixed only within small groups, or not at all."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.vae.graph.op import Call, Op, Packing, Shape, Site, Value, Window, Windows, in_fp32


@dataclass(eq=False)
class Depthwise(Op):
    """A convolution of each channel alone, padded with zeros. The weight is [channels, 1, k, k].

    If it `gates`, the SiLU of the second half of its channels then multiplies the first.
    """

    weight: Tensor
    bias: Tensor | None
    gates: bool = False

    @property
    def windows(self) -> Windows:
        size = self.weight.shape[-1]
        side = Window(size, before=size // 2, after=size // 2)
        return Windows(height=side, width=side)

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=x.channels // 2),) if self.gates else (x,)

    def scratch_bytes(self, site: Site) -> float:
        return 0 if devices.runs_triton(site.mode.device) else 3 * site.inputs[0].size_bytes

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        weight = in_fp32(self.weight.permute(2, 3, 0, 1), graph.device).permute(2, 3, 0, 1)
        bias = weight.new_zeros(len(weight)) if self.bias is None else self.bias
        return graph.add(Depthwise(weight, in_fp32(bias, graph.device), self.gates), *inputs)

    def run(self, call: Call) -> list[Tensor]:
        x, out, halo = call.inputs[0], call.out(), self.weight.shape[-1] // 2
        assert self.bias is not None
        if devices.runs_triton(x.device):
            from labkit.ops.kernels import conv_depthwise

            conv_depthwise.convolve(x, self.weight[:, 0].permute(1, 2, 0), self.bias, out)
            return [out]
        weight, bias = (each.to(x.dtype).contiguous() for each in (self.weight, self.bias))
        padding = 0 if call.site.mode.is_strip else halo, halo
        y = F.conv2d(x.movedim(3, 1), weight, bias, 1, padding, 1, len(weight)).movedim(1, 3)
        if not self.gates:
            return [out.copy_(y)]
        values, gates = y.chunk(2, 3)
        return [torch.mul(values, F.silu(gates, inplace=True), out=out)]


@dataclass(eq=False)
class GroupedLinear(Op):
    """A matmul on each group of a pixel's channels. The weight is [channels, group, 1, 1]."""

    weight: Tensor

    def flops(self, site: Site) -> float:
        return 2.0 * site.outputs[0].pixels * self.weight.numel()

    def scratch_bytes(self, site: Site) -> float:
        return 0 if site.mode.device.type == "cuda" else 2 * site.inputs[0].size_bytes

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        weight = self.weight.flatten(1).to(graph.device, graph.dtype, copy=True).contiguous()
        return graph.add(GroupedLinear(weight), *inputs)

    def run(self, call: Call) -> list[Tensor]:
        out, width = call.out(), self.weight.shape[1]
        x, y = (
            each.view(-1, each.shape[3] // width, width).transpose(0, 1)
            for each in (call.inputs[0], out)
        )
        torch.bmm(x, self.weight.view(-1, width, width).mT, out=y)
        return [out]
