"""What convolutions and matmuls share: a weight, a bias, and the ops that are fused after them."""

import functools
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.ops import group_norm, pointwise, rms_norm
from labkit.ops.epilogue import Activation, Epilogue, Shortcut, Sum
from labkit.vae.graph.op import Call, Op, Packing, Shape, Site, Value, elementwise_bytes, in_fp32
from labkit.vae.graph.ops.elementwise import copy_unless_same
from labkit.vae.graph.ops.norm import Statistics


class Fused(NamedTuple):
    """The ops that fusion has merged into a product. Its sum includes the bias and the addend."""

    adds: bool = False  # its second input
    shortcut: Tensor | None = None  # a 1×1 weight that the second input passes first
    statistics: Statistics | None = None  # of the sum
    gain: Tensor | None = None  # with it, the sum's `activation` is its last output
    activation: Activation = Activation()
    keeps_sum: bool = True  # whether the sum is its first output
    defers_bias: bool = False  # the sum lacks the bias, which its readers make up for
    # Kernels for networks with GroupNorm leave additions to the pass that takes the statistics.
    # Those for other networks finish the sum in place.
    is_in_place: bool = False


_NOTHING_FUSED = Fused()


@dataclass(eq=False)
class Product(Op):
    weight: Tensor
    bias: Tensor | None
    fused: Fused = _NOTHING_FUSED

    @abstractmethod
    def multiply(self, call: Call, epilogue: Epilogue, out: Tensor | None) -> Sum:
        """As `Solver.run_fused`."""

    @property
    def finishes(self) -> bool:
        """Whether its whole epilogue is done at once, as `rms_norm.finish` does it."""
        return self.fused.is_in_place

    @property
    def overwrites(self) -> int | None:
        return 1 if self.finishes and self.fused.adds else None

    @property
    def has_summary(self) -> bool:
        return self.fused.statistics is not None

    @property
    def has_statistics(self) -> bool:
        return self.has_summary

    def summary(self, y: Shape) -> Shape:
        assert self.fused.statistics is not None
        return self.fused.statistics.summary(y)

    def running_summary(self) -> Any:
        assert self.fused.statistics is not None
        return self.fused.statistics.running_summary()

    def outputs(self, x: Shape) -> tuple[Shape, ...]:
        y = Shape(*x[:3], self.weight.shape[0], x.dtype)
        return (y, y) if self.fused.keeps_sum and self.fused.gain is not None else (y,)

    def flops(self, site: Site) -> float:
        shortcut = 0 if self.fused.shortcut is None else self.fused.shortcut.numel()
        return 2.0 * site.outputs[0].pixels * (self.products_per_pixel + shortcut)

    @property
    def products_per_pixel(self) -> float:
        return self.weight.numel()

    def workspace(self, site: Site) -> Shape | None:
        return site.outputs[0] if self._multiplies_aside else None

    @property
    def _multiplies_aside(self) -> bool:
        """The bare product needs a place, while the only output still holds the addend."""
        return self.overwrites is not None and self.fused.gain is None

    def scratch_bytes(self, site: Site) -> float:
        return elementwise_bytes(site.outputs[0], site.mode.device)

    def taking_bias(self, index: int, bias: Tensor) -> Op | None:
        if index == 0 or self.bias is None:
            return None
        if self.fused.shortcut is not None:  # it has no padding, so a bias maps to a bias
            bias = self.fused.shortcut.flatten(1).float() @ bias
        return replace(self, bias=self.bias + bias)

    def packed_bias(self, device: torch.device) -> Tensor:
        if self.bias is None:
            return torch.zeros(len(self.weight), dtype=torch.float32, device=device)
        return in_fp32(self.bias, device)

    def run(self, call: Call) -> list[Tensor]:
        return self._finish(call) if self.finishes else self._add_and_measure(call)

    def _finish(self, call: Call) -> list[Tensor]:
        fused, outs = self.fused, [call.out(index) for index in range(len(call.outs))]
        total = outs[0] if fused.adds or len(outs) == 2 else None
        addend = copy_unless_same(outs[0], call.inputs[1]) if fused.adds else None
        out = outs[-1]
        if self._multiplies_aside:
            assert call.workspace is not None
            out = call.workspace.view(-1)[: out.numel()].view(out.shape)
        self.multiply(call, Epilogue(self.bias, addend, fused.gain, total, fused.activation), out)
        return outs

    def _add_and_measure(self, call: Call) -> list[Tensor]:
        fused = self.fused
        addend: Tensor | Shortcut | None = call.inputs[1] if fused.adds else None
        if fused.shortcut is not None:
            addend = Shortcut(call.inputs[1], fused.shortcut)
        value = self.multiply(call, Epilogue(self.bias, addend), call.outs[0])
        call.inputs.clear()  # which may free the input before the statistics take their scratch
        is_pending = value.bias is not None and not fused.defers_bias
        if fused.statistics is None or not call.site.summarizes:
            return [group_norm.settle(value) if is_pending else value.x]
        if is_pending and value.addend is None:
            value = Sum(group_norm.settle(value))
        return fused.statistics.measure(value, call)


@dataclass(eq=False)
class Linear(Product):
    """A matmul on each pixel. The weight is [out, in], or that of a 1×1 convolution."""

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        weight = self.weight.flatten(1).to(
            graph.device, graph.dtype, memory_format=torch.contiguous_format, copy=True
        )
        return graph.add(Linear(weight, self.packed_bias(graph.device)), *inputs)

    def multiply(self, call: Call, epilogue: Epilogue, out: Tensor | None) -> Sum:
        x, fused = call.inputs[0], self.fused
        if not (self.finishes or fused.adds or fused.defers_bias):
            return Sum(pointwise.linear(x, self.weight, self._narrow_bias, out))
        y = pointwise.linear(x, self.weight, None, out)
        if self.finishes:
            return Sum(rms_norm.finish(y, epilogue, y))
        if isinstance(epilogue.addend, Shortcut):
            return Sum(pointwise.add_conv(y, *epilogue.addend), epilogue.bias)
        return Sum(y, epilogue.bias, epilogue.addend)

    @functools.cached_property
    def _narrow_bias(self) -> Tensor | None:
        """In the weight's dtype, the matmul adds it for nothing."""
        return None if self.bias is None else self.bias.to(self.weight.dtype)
