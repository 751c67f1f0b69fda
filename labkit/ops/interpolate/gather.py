"""The exact transpose of PyTorch's forward on any device, as a gather in PyTorch's operators."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from labkit.ops.interpolate import pytorch
from labkit.ops.interpolate.axes import TAPS, Axis, Resize


class _Band(NamedTuple):
    """For each slot and input: an output that it may have fed, by what weight, and if it did."""

    outputs: np.ndarray
    weights: np.ndarray
    used: np.ndarray


def transposed(grad: Tensor, resize: Resize, *, last: bool) -> Tensor:
    """In fp32 or wider, an axis at a time. `last` is the layout of `grad`."""
    dtype = torch.promote_types(grad.dtype, torch.float32)
    bands = _bands(resize, min(grad.shape[1], 4), dtype, grad.device)
    total = (grad.movedim(1, -1) if last else grad).to(dtype).contiguous()
    # The axis that shrinks most goes first, so no step is larger than both the ends.
    order = sorted(range(len(bands)), key=lambda at: resize.inputs[at] / resize.outputs[at])
    for place in order:
        total = _gather(total, place + (1 if last else 2), bands[place])
    return total.movedim(-1, 1) if last else total


def _gather(source: Tensor, dim: int, band: _Band) -> Tensor:
    outputs = torch.from_numpy(band.outputs).to(source.device)
    weights = torch.from_numpy(band.weights).to(source.device, source.dtype)
    weights = weights.view(*weights.shape, *[1] * (source.ndim - dim - 1))
    total = part = source.new_empty(*source.shape[:dim], outputs.shape[1], *source.shape[dim + 1 :])
    for slot, used in enumerate(band.used):
        if slot == 1:
            part = torch.empty_like(total)
        torch.index_select(source, dim, outputs[slot], out=part)
        if not used.all():  # a weight of zero would let a NaN through
            part.index_fill_(dim, torch.from_numpy(np.flatnonzero(~used)).to(source.device), 0)
        total.addcmul_(part, weights[slot]) if slot else total.mul_(weights[slot])
    return total


@functools.lru_cache(maxsize=16)
def _bands(resize: Resize, channels: int, dtype: torch.dtype, device: torch.device) -> list[_Band]:
    bands, taps = [], TAPS[resize.mode]
    for place, axis in enumerate(resize.axes(device.type)):
        if taps == 1:
            bases = pytorch.chosen_inputs(resize, place, channels, dtype, device)
            weights = np.ones((1, axis.outputs))
        else:
            at = axis.coordinates(np.float64 if dtype == torch.float64 else np.float32)
            bases = np.floor(at).astype(np.int64).clip(max=axis.inputs - 1)
            weights = _weights((at - bases).clip(max=1), taps)
        bands.append(_band(axis, bases, weights))
    return bands


def _weights(t: np.ndarray, taps: int) -> np.ndarray:
    u = 1 - t
    if taps == 2:
        return np.stack([u, t])
    near, far = (1.25 * t - 2.25) * t * t + 1, (1.25 * u - 2.25) * u * u + 1
    return np.stack([-0.75 * t * u * u, near, far, -0.75 * u * t * t])  # Keys' cubic, a = -3/4


def _band(axis: Axis, bases: np.ndarray, weights: np.ndarray) -> _Band:
    taps, inputs = len(weights), np.arange(axis.inputs)
    lead = (taps - 1) // 2
    low, high = np.searchsorted(bases, [inputs - taps // 2, inputs + lead + 1])
    outputs = low + np.arange(max(1, (high - low).max()))[:, None]
    used, outputs = outputs < high, outputs.clip(max=axis.outputs - 1)
    entries = np.zeros(outputs.shape, weights.dtype)
    for tap, weight in enumerate(weights):  # taps past a border fall on it
        lands = (bases + tap - lead).clip(0, axis.inputs - 1)
        entries += weight[outputs] * (lands[outputs] == inputs)
    return _Band(outputs, entries, used)
