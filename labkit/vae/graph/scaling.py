"""Keep activations within fp16's range, by storing each times a power of two.

That rounds nothing, and no kernel knows of it: a product's weight and bias take the factors of its
input and its output, and a norm divides any factor out. The graph's input and output, and the
norms' outputs, are stored as they are.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from labkit.vae.graph.magnitudes import Magnitude, magnitudes
from labkit.vae.graph.network import INPUT, Graph, Node
from labkit.vae.graph.op import Op, Value
from labkit.vae.graph.ops.attention import SelfAttention
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.graph.ops.elementwise import Add
from labkit.vae.graph.ops.frames import Delay, DepthToTime
from labkit.vae.graph.ops.norm import LayerNorm, Norm, RmsNorm, Statistics
from labkit.vae.graph.ops.pad import Pad
from labkit.vae.graph.ops.product import Product
from labkit.vae.graph.ops.resample import Nearest, Rearrange

# An estimate is brought between these powers of two. That leaves 2^14 above it for the peaks, and
# below it keeps the weights that make it clear of the subnormals.
_LEAST_EXPONENT, _MOST_EXPONENT = -3, 2
# An RMS norm stops dividing at a length of 1e-12, which a larger factor would lift a tensor past.
_MAX_SHIFT = 24
_SUBNORMAL_NOISE = 2.0**-48 / 12  # the mean square error of rounding to a multiple of 2^-24
_MAX_NOISE = 2.0**-22  # over the signal's power: the square of fp16's worst rounding
_MAX_OFFSET = 4.0  # over the deviation that a GroupNorm leaves: it costs two bits

# Their output is scaled as their inputs are. An op that no rule here names gets unscaled tensors.
_PASS_FACTORS_ON = (Add, Statistics, Pad, Delay, DepthToTime, Nearest, Rearrange)


class Scaling(NamedTuple):
    factors: Mapping[Value, float] = {}  # those that are not 1
    underflows: bool = False  # whether no factors would keep the subnormals from costing digits
    cancels: bool = False  # whether a GroupNorm subtracts an offset that takes up fp16's digits

    def op(self, node: Node, device: torch.device) -> Op:
        """The node's op, for tensors that are stored times their factors."""
        op = node.op
        before, after = (self.factors.get(values[0], 1.0) for values in node[1:3])
        if before == after == 1:
            return op
        if isinstance(op, Statistics | RmsNorm | LayerNorm):
            return replace(op, eps=op.eps * before**2)
        if isinstance(op, Product):
            bias = None if op.bias is None else op.bias.to(device).float() * after
            return replace(op, weight=op.weight.to(device) * (after / before), bias=bias)
        if isinstance(op, SelfAttention):
            out, out_bias = (each.to(device).float() * after for each in (op.out, op.out_bias))
            return replace(op, out=out, out_bias=out_bias)
        return op


def for_fp16(graph: Graph, device: torch.device) -> Scaling:
    """Where factors would cost digits there are none, since an overflow at least shows."""
    with np.errstate(all="ignore"):  # weights may hold NaN, which the result's check names
        sizes = magnitudes(graph, device)
        factors = _factors(graph, sizes)
        variances, cancels = {}, False
        for op, (x, *_), _, _ in graph.nodes:
            if isinstance(op, Statistics):
                means, variance = sizes[x].by_group(op.groups)
                variances[x] = variance + op.eps
                cancels |= bool(_mean(means**2 / variances[x][0]) > _MAX_OFFSET**2)
        underflows = _underflows(graph, sizes, variances, factors)
        return Scaling({} if underflows else factors, underflows, cancels)


def _factors(graph: Graph, sizes: Mapping[Value, Magnitude]) -> dict[Value, float]:
    """Tensors that are added together, or copied from one another, share the largest's factor."""
    sharing = {value: {value} for value in sizes}
    unscaled = {INPUT, graph.output}
    for op, inputs, outputs, _ in graph.nodes:
        if isinstance(op, _PASS_FACTORS_ON) or (isinstance(op, Conv) and op.skips_first_frame):
            joined = set[Value]().union(*(sharing[value] for value in (*inputs, *outputs)))
            sharing.update(dict.fromkeys(joined, joined))
        elif isinstance(op, Norm):
            unscaled.update(outputs)
        elif isinstance(op, SelfAttention):
            unscaled.update(inputs)
        elif not isinstance(op, Product):
            unscaled.update(inputs, outputs)
    factors: dict[Value, float] = {}
    for values in {id(each): each for each in sharing.values()}.values():
        if values & unscaled:
            continue
        power = max(sizes[value].power.max() for value in values)
        if 0 < power < math.inf:
            exponent = round(math.log2(power) / 2)
            shift = min(max(exponent, _LEAST_EXPONENT), _MOST_EXPONENT) - exponent
            if shift:
                factors |= dict.fromkeys(values, 2.0 ** min(max(shift, -_MAX_SHIFT), _MAX_SHIFT))
    return factors


def _underflows(
    graph: Graph,
    sizes: Mapping[Value, Magnitude],
    variances: Mapping[Value, np.ndarray],
    factors: Mapping[Value, float],
) -> bool:
    """Follows the error of rounding to subnormals, unscaled, to each norm and to the output."""
    noise = {INPUT: np.full((1, 1), _SUBNORMAL_NOISE)}
    for op, inputs, (output,), _ in graph.nodes:
        x, error = sizes[inputs[0]], noise[inputs[0]]
        stored = _SUBNORMAL_NOISE / factors.get(output, 1.0) ** 2
        if isinstance(op, Statistics) and _is_noisy(error, variances[inputs[0]]):
            return True
        if isinstance(op, RmsNorm | LayerNorm) and _is_noisy(error, x.power):
            return True
        if isinstance(op, Norm):
            error = np.full((1, 1), stored)
        elif isinstance(op, Product | SelfAttention):
            terms = (op.weight if isinstance(op, Product) else op.out).shape[1:].numel()
            of_weights = stored * terms * x.power * factors.get(inputs[0], 1.0) ** 2
            error = sizes[output].gain ** 2 * _mean(error) + of_weights + stored
        elif isinstance(op, Add):
            error = error + noise[inputs[1]]
        elif sizes[output].spread.shape != x.spread.shape:
            error = _mean(error)
        noise[output] = error
    return _is_noisy(noise[graph.output], sizes[graph.output].power)


def _is_noisy(noise: np.ndarray, power: np.ndarray) -> bool:
    """`power` has a column for each group of channels. Each group ends up as large as any other."""
    if noise.shape[1] > 1:
        noise = _mean(noise.reshape(len(noise), power.shape[1], -1))[..., 0]
    return bool(_mean(noise / power).max() > _MAX_NOISE)


def _mean(x: np.ndarray) -> np.ndarray:
    """Over the last axis, which stays. NumPy's own takes thrice as long for so few numbers."""
    return x.sum(-1, keepdims=True) / x.shape[-1]
