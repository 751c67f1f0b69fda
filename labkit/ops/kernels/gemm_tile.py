"""The tile of the implicit GEMM. It follows from the channels, never from the image's size."""

from typing import NamedTuple

import torch

from labkit import devices
from labkit.ops.conv.problem import Problem

_LEAST_SIDE = 16  # of a matrix instruction
_LINE_BYTES = 128  # a pixel's channels are read a cache line at a time


class Tile(NamedTuple):
    pixels: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    shared_bytes: int
    tf32: bool


def fitted(problem: Problem, pixels: int, most_outputs: int) -> Tile:
    itemsize = problem.dtype.itemsize
    outputs = min(most_outputs, _covering(problem.outputs))
    inputs = min(_LINE_BYTES // itemsize, _covering(problem.inputs))
    if problem.inputs % inputs and not problem.inputs % (inputs // 2):  # 96 is three times 32
        inputs = max(_LEAST_SIDE, inputs // 2)
    tf32 = problem.conv_rounds and not devices.is_rocm()
    if problem.dtype == torch.float32 and not tf32:
        # Without matrix units the product is unrolled, and both operands pass through registers.
        pixels, inputs = pixels // 2, _LEAST_SIDE
    stages = 2 if devices.is_rocm() else 3  # AMD's cards have 64 KiB of shared memory
    warps = 8 if pixels * outputs >= 128 * 64 else 4
    shared_bytes = stages * (pixels + outputs) * inputs * itemsize
    return Tile(pixels, outputs, inputs, warps, stages, shared_bytes, tf32)


def _covering(channels: int) -> int:
    return max(_LEAST_SIDE, 1 << (channels - 1).bit_length())
