"""A resize as one banded matrix for each axis: where each output lies, and what it draws on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "bilinear": 2, "trilinear": 2, "bicubic": 4}
RANKS = {
    "nearest": (3, 4, 5),
    "nearest-exact": (3, 4, 5),
    "linear": (3,),
    "bilinear": (4,),
    "bicubic": (4,),
    "trilinear": (5,),
}


class Axis(NamedTuple):
    """Output `o` lies at `step * (o + centre) - shift` among the inputs."""

    inputs: int
    outputs: int
    step: float
    centre: float = 0.0
    shift: float = 0.0

    def coordinates(self, dtype: type[np.floating], *, fused: bool = True) -> np.ndarray:
        """Rounded as PyTorch rounds them, since that decides which input is nearest."""
        at = np.arange(self.outputs).astype(dtype) + dtype(self.centre)
        product = at.astype(np.float64) * float(dtype(self.step))
        return ((product if fused else product.astype(dtype)) - self.shift).astype(dtype)


class Resize(NamedTuple):
    """The forward resize, also where its transpose is meant."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scales: tuple[float, ...] | None
    mode: str
    align_corners: bool
    last: bool  # whether its input has the channels last

    def axes(self, device_type: str) -> tuple[Axis, ...]:
        centre = 0.0 if self.align_corners or self.mode == "nearest" else 0.5
        shift = centre if TAPS[self.mode] > 1 else 0.0
        sides = list(zip(self.inputs, self.outputs, strict=True))
        if self.align_corners:
            steps = [(before - 1) / (after - 1) if after > 1 else 0.0 for before, after in sides]
        elif self.scales is None:
            steps = [before / after for before, after in sides]
        else:
            steps = [1 / scale for scale in self.scales_on(device_type)]
        return tuple(
            Axis(*side, step, centre, shift) for side, step in zip(sides, steps, strict=True)
        )

    def scales_on(self, device_type: str) -> list[float]:
        """A scale such as 1.1 can leave a side as long as it was. Some of PyTorch's kernels then
        copy along that axis, some only if no side changes, and some never do."""
        if self.scales is None:
            return []
        same = [before == after for before, after in zip(self.inputs, self.outputs, strict=True)]
        nearest = TAPS[self.mode] == 1
        if device_type == "cpu":
            copies = not nearest and self.mode != "bicubic"
        else:
            copies = device_type != "cuda" or (len(same) == 2 if nearest else all(same))
        pairs = zip(self.scales, same, strict=True)
        return [1.0 if copies and kept else scale for scale, kept in pairs]


def dense(x: Tensor, *, last: bool) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x.contiguous()


def has_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """By PyTorch's rule, which knows no such layout for signals."""
    if len(shape) == 3:
        return shape[1] > 1 and strides[1] == 1 and strides[2] > 1
    reach = 1
    for dim in (1, *range(len(shape) - 1, 1, -1)):
        if strides[dim] < reach:
            return False
        reach = strides[dim] * shape[dim]
    return strides[1] != reach and strides[0] >= reach


def result_strides(shape: Sequence[int], source_last: bool, transposed: bool) -> tuple[int, ...]:
    """The source's layout, except that a resized signal is contiguous, as PyTorch's is."""
    return dense_strides(shape, last=source_last and (transposed or len(shape) > 3))


def dense_strides(shape: Sequence[int], *, last: bool) -> tuple[int, ...]:
    rank = len(shape)
    strides, stride = [0] * rank, 1
    for dim in [1, *range(rank - 1, 1, -1), 0] if last else range(rank - 1, -1, -1):
        strides[dim], stride = stride, stride * shape[dim]
    return tuple(strides)
