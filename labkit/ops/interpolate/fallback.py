"""Which resizes are left to PyTorch: those that it does sooner, and as exactly as labkit."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import torch

from labkit.ops.interpolate import pytorch, tiling
from labkit.ops.interpolate.axes import TAPS, Resize

# The host takes about this long to launch labkit's kernel, so a shorter one of PyTorch's wins.
_LAUNCH_US = 25
_MOST_AXES = 1024


class _Cost(NamedTuple):
    """Of one of PyTorch's forward kernels on an H100. Most give a thread one output position, and
    have it work through the planes in turn, so many small planes are slow."""

    element_ps: float
    plane_us: float


# By taps and the number of axes: with the channels first, and with the channels last.
_COSTS = {
    (1, 1): (_Cost(4.4, 0.16), _Cost(6, 0.16)),
    (1, 2): (_Cost(2.3, 0), _Cost(6, 0)),
    (1, 3): (_Cost(12, 0.16), _Cost(15, 0.16)),
    (2, 1): (_Cost(3.5, 0.17), _Cost(4, 0.11)),
    (2, 2): (_Cost(3.5, 0.15), _Cost(7, 0.1)),
    (2, 3): (_Cost(7, 0.15), _Cost(12, 0.15)),
    (4, 2): (_Cost(15, 0.28), _Cost(40, 0.6)),
}
# From this many channels on, an image with the channels last has a kernel of its own in PyTorch,
# with a thread for each element.
_LAST_CHANNELS = {"nearest": 4, "nearest-exact": 4, "bilinear": 16}


def forward_is_short(resize: Resize, batch: int, channels: int) -> bool:
    """Whether PyTorch's forward on a GPU is over before labkit's could be launched."""
    planes, taps, axes = batch * channels, TAPS[resize.mode], len(resize.inputs)
    elements = planes * math.prod(resize.outputs)
    planes_in_turn = planes if taps > 1 else batch  # nearest spreads the channels over threads
    if resize.last and axes == 2 and channels >= _LAST_CHANNELS.get(resize.mode, math.inf):
        planes_in_turn = 0
    elif resize.last:  # it copies the whole input to the other layout, or reads it with a stride
        elements = max(elements, planes * math.prod(resize.inputs))
    cost = _COSTS[taps, axes][resize.last]
    time_us = elements * cost.element_ps / 1e6 + planes_in_turn * cost.plane_us
    return time_us < _LAUNCH_US and not tiling.is_huge(resize, planes)


def backward_serves(resize: Resize, planes: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether PyTorch's backward keeps labkit's promises: it is the exact transpose, sums in fp32
    or wider, and repeats bit for bit."""
    nearest = TAPS[resize.mode] == 1
    # On a GPU, only nearest does without atomic additions.
    gathers_on_gpu = device.type == "cuda" and nearest and not tiling.is_huge(resize, planes)
    if device.type != "cpu" and not gathers_on_gpu:
        return False
    wide = torch.promote_types(dtype, torch.float32)
    scales = resize.scales_on(device.type)
    for before, after, scale in itertools.zip_longest(resize.inputs, resize.outputs, scales):
        if before == after and scale not in (None, 1):
            return False  # a backward may copy along this axis where its forward does not
        signal = Resize((before,), (after,), (scale,) if scale else None, resize.mode, False, False)
        if nearest and not _is_transposed(signal, wide, device):
            return False
    return True


@functools.lru_cache(maxsize=_MOST_AXES)
def _is_transposed(signal: Resize, dtype: torch.dtype, device: torch.device) -> bool:
    """Tries PyTorch's nearest along one axis. Outputs take their inputs in order, so the two
    directions agree if they count as many outputs for each input."""
    with torch._C._DisableFuncTorch():  # the caller may be inside a `torch.func` transform
        chosen = pytorch.chosen_inputs(signal, 0, 1, dtype, device)
        ones = torch.ones(1, 1, *signal.outputs, dtype=dtype, device=device)
        counts = pytorch.backward(ones, signal).flatten().cpu().numpy()
    return np.array_equal(counts, np.bincount(chosen, minlength=len(counts)))
