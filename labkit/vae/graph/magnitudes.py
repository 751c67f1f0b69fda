"""How large each channel of each activation will be, estimated from the weights alone.

A norm's output is as large as its gain, whatever comes in, and a product adds its terms as if they
were independent. Trained weights line up with their inputs, and pictures have peaks: the largest
values in SDXL's VAE are a few hundred times the estimate for their tensor.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from labkit.vae.graph.network import INPUT, Graph
from labkit.vae.graph.op import Op, Shape, Value
from labkit.vae.graph.ops.attention import SelfAttention
from labkit.vae.graph.ops.elementwise import Add, Affine
from labkit.vae.graph.ops.norm import GroupNorm, LayerNorm, RmsNorm, Statistics
from labkit.vae.graph.ops.product import Product


@dataclass(eq=False)
class Magnitude:
    """Of one activation, by channel."""

    # The root mean square about the offset. Nothing bounds the graph's input, so the first row is
    # for an input of 1 and the last for one of 0. Past a norm they are one row.
    spread: np.ndarray
    offset: np.ndarray  # the sum of the biases in it
    gain: np.ndarray  # of the product that made it: the length of each output's weights

    @functools.cached_property
    def power(self) -> np.ndarray:
        """The mean square over all channels, as a column with the rows of `spread`."""
        return (self.spread**2 + self.offset**2).sum(1, keepdims=True) / self.spread.shape[1]

    def by_group(self, groups: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance that a GroupNorm would find."""
        offsets, spreads = (
            self.offset.reshape(groups, -1),
            self.spread.reshape(-1, groups, self.offset.size // groups),
        )
        means = offsets.sum(1) / offsets.shape[1]
        return means, (spreads**2 + (offsets - means[:, None]) ** 2).sum(2) / offsets.shape[1]


class _Estimate(NamedTuple):
    """A Magnitude on the device. None stands for zeros."""

    spread: Tensor
    offset: Tensor | None = None
    gain: Tensor | None = None

    def size(self) -> Tensor:
        return self.spread if self.offset is None else torch.hypot(self.spread, self.offset)


def magnitudes(graph: Graph, device: torch.device) -> dict[Value, Magnitude]:
    """For a graph that is not packed. It waits for the device once."""
    spread = torch.zeros(2, graph.channels, dtype=torch.float32, device=device)
    spread[0] = 1
    found, norms = {INPUT: _Estimate(spread)}, dict[Value | None, Statistics]()
    for op, inputs, (output,), summary in graph.nodes:
        x = found[inputs[0]]
        if isinstance(op, Statistics):
            norms[summary] = op
        elif isinstance(op, GroupNorm | LayerNorm):
            norm = norms[inputs[1]] if isinstance(op, GroupNorm) else op
            x = _Estimate(torch.hypot(_wide(norm.weight, device), _wide(norm.bias, device))[None])
        elif isinstance(op, RmsNorm):
            gain, shift = op.vectors(device)
            x = _Estimate(gain.abs()[None] * len(gain) ** -0.5, shift)
        elif isinstance(op, Affine):
            scale, shift = op.vectors(device)
            x = _Estimate(x.size() * scale.abs(), shift.expand(x.spread.shape[1]))
        elif isinstance(op, Product):
            x = _product(x, op.weight, op.bias)
        elif isinstance(op, SelfAttention):  # at its largest, a query picks out one token
            x = _product(_product(x, op.value, op.value_bias), op.out, op.out_bias)
        elif isinstance(op, Add):
            x = _sum(x, found[inputs[1]])
        else:
            x = _moved(x, op)
        found[output] = x
    return _on_host(found)


def _product(x: _Estimate, weight: Tensor, bias: Tensor | None) -> _Estimate:
    device = x.spread.device
    taps = weight.to(device).reshape(*weight.shape[:2], -1)
    lengths = vector_norm(taps, dim=2, dtype=torch.float32)
    spread = vector_norm(lengths * x.size()[:, None], dim=2)
    offset = None if bias is None else _wide(bias, device)
    return _Estimate(spread, offset, vector_norm(lengths, dim=1))


def _sum(x: _Estimate, y: _Estimate) -> _Estimate:
    offsets = [each.offset for each in (x, y) if each.offset is not None]
    offset = sum(offsets[1:], offsets[0]) if offsets else None
    return _Estimate(torch.hypot(x.spread, y.spread), offset)


def _moved(x: _Estimate, op: Op) -> _Estimate:
    """Any other op keeps the magnitude. If it regroups the channels, each gets their average."""
    before = x.spread.shape[1]
    after = op.outputs(Shape(1, 1, 1, before, torch.float32))[0].channels
    if after == before:
        return x
    return _Estimate((vector_norm(x.size(), dim=1, keepdim=True) * before**-0.5).expand(-1, after))


def _wide(vector: Tensor, device: torch.device) -> Tensor:
    return vector.to(device, torch.float32)


def _on_host(found: dict[Value, _Estimate]) -> dict[Value, Magnitude]:
    tensors = {id(each): each for x in found.values() for each in x if each is not None}
    joined = torch.cat([each.flatten() for each in tensors.values()]).cpu().double().numpy()
    arrays, start = {}, 0
    for key, tensor in tensors.items():
        arrays[key] = joined[start : start + tensor.numel()].reshape(tensor.shape)
        start += tensor.numel()
    shared = {}  # by the values that an op only passes on
    for x in {id(each): each for each in found.values()}.values():
        zeros = np.zeros(x.spread.shape[1])
        shared[id(x)] = Magnitude(*(arrays.get(id(each), zeros) for each in x))
    return {value: shared[id(x)] for value, x in found.items()}
