"""How the resize kernel is launched on one problem: its arguments, its tile and its grid.

The tiles are from a sweep on an H200. A layout is "first" or "last", by where the channels are, or
"turn": from last to first, as PyTorch gives a signal back.
"""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit import _device
from labkit.ops.interpolate._axes import Axis

WARPS = 4

_THREADS = 32 * WARPS
_MOST_SLOTS = 16  # each column keeps a weight for each in registers
_HEAVY_SLOTS = 4
_VECTOR_BYTES = 16
_FP32_SIDE = 2**24  # fp32 counts no further, so a longer side is placed in fp64
_SHORT_SIDE = 2**21  # up to here, rounding moves a coordinate by less than one output
_SEARCH_BITS, _LONG_SEARCH_BITS = 2, 4
_NARROW_ELEMENTS = 2**31 - 2**20  # int32, less what the last tile may overhang
_GRID_HEIGHT = 65535
_PROGRAMS_PER_MULTIPROCESSOR = 3  # fewer leave it waiting on loads
_PREFETCHED_ROWS = 2


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]  # all that follow the two tensors


class _Tile(NamedTuple):
    planes: int  # that share a column's weights
    columns: int
    run: int  # neighbouring columns that one thread stores at once
    rows: int


def plan(
    batch: int,
    channels: int,
    axes: tuple[Axis, ...],
    *,
    taps: int,
    transposed: bool,
    layout: str,
    dtype: torch.dtype,
    device: torch.device,
) -> Launch:
    rank = len(axes)
    inputs, outputs = (math.prod(axis[end] for axis in axes) for end in (0, 1))
    side = max(max(axis.inputs, axis.outputs) for axis in axes)
    slots_w = _slots(axes[-1], taps, transposed)
    slots_d = _slots(axes[0], taps, transposed) if rank == 3 else 1
    unrolled = slots_d * slots_w <= _MOST_SLOTS
    count = batch * channels if layout == "first" else channels
    grows = inputs >= outputs if transposed else outputs >= inputs
    width = axes[-1].inputs if transposed else axes[-1].outputs
    tile = _tile(layout, rank, taps, grows, slots_d * slots_w, count, width, dtype.itemsize)

    parts = count // tile.planes
    groups = batch if layout == "last" else parts
    if rank == 1:  # other signals stand in for rows
        height = math.gcd(parts, tile.rows) if layout == "first" else batch
        groups = groups if layout == "turn" else groups // height
        axes = (Axis(height, height, 1.0), *axes)
    axes = (Axis(1, 1, 1.0),) * (rank < 3) + axes
    depth, height, width = (axis.inputs if transposed else axis.outputs for axis in axes)
    tiles = -(-groups * depth * width * (parts if layout == "last" else 1) // tile.columns)
    rows, programs = tile.rows, _PROGRAMS_PER_MULTIPROCESSOR * _device.multiprocessors(device)
    while rows > 1 and tiles * -(-height // rows) < programs:
        rows //= 2
    rows = max(rows, -(-height // _GRID_HEIGHT))
    strips = -(-height // rows)
    # Programs that run together then write whole planes, and not a little of every one.
    strips_first = layout == "first" and rank > 1 and tiles <= _GRID_HEIGHT
    # Many narrow loads of few bytes leave too little in flight to cover the memory's latency.
    starved = layout == "first" and rank == 2 and (taps == 4 or (transposed and not grows))
    prefetches = starved and _device.runs_ptx(device)

    # An axis of no length has every output at its start: any other input is past them all.
    inverses = [1 / axis.step if axis.step else 2.0 * axis.outputs + 64 for axis in axes]
    reals: Any = [*(axis.step for axis in axes), *inverses, axes[2].centre, axes[2].shift]
    fp64 = side > _FP32_SIDE
    if fp64:
        reals = struct.unpack("8q", struct.pack("8d", *reals))
    sides = [axis[end] for end in (0, 1) for axis in axes]
    arguments = (
        groups, parts, rows, int(strips_first), *sides, slots_d, slots_w, *reals,
        taps, rank, transposed, layout, tile.columns, tile.planes, tile.run,
        slots_d * (unrolled and rank == 3), slots_w * unrolled, _PREFETCHED_ROWS * prefetches,
        batch * channels * max(inputs, outputs) > _NARROW_ELEMENTS, fp64,
        _LONG_SEARCH_BITS if _SHORT_SIDE < side <= _FP32_SIDE else _SEARCH_BITS,
    )  # fmt: skip
    return Launch((strips, tiles, 1) if strips_first else (tiles, strips, 1), arguments)


def _tile(
    layout: str, rank: int, taps: int, grows: bool, slots: int, count: int, width: int, size: int
) -> _Tile:
    """`count` is of the planes to share out, and `size` is an element's, in bytes."""
    heavy = slots > _HEAVY_SLOTS or taps == 4 or (taps == 2 and rank == 3)
    # A strip begins by loading rows that the one above loads too, and by working out its weights.
    if rank == 1:
        rows = 4 if layout == "first" and size == 2 else 2
    elif taps == 1:
        rows = 4 if grows and size == 2 else 2
    else:
        rows = 16 if heavy else 8 if size == 2 else 4
    if layout == "turn":
        planes = math.gcd(count, 16 if grows else 32)
        return _Tile(planes, _THREADS * max(1, 4 // planes), 1, rows if grows else 1)
    if layout == "last":
        planes, run = math.gcd(count, _VECTOR_BYTES // size), 1
    else:
        planes, run = math.gcd(count, 2 if heavy else 4), math.gcd(width, 2 if grows else 1)
    # With few planes to a column, a thread takes more columns, to keep as many loads in flight.
    return _Tile(planes, _THREADS * max(run, (2 if heavy else 4) // planes), run, rows)


def _slots(axis: Axis, taps: int, transposed: bool) -> int:
    """The most source indices that one result index draws on."""
    if not transposed:
        return min(taps, axis.inputs)
    if not axis.step:
        return axis.outputs
    if max(axis.inputs, axis.outputs) > _SHORT_SIDE:
        slack = 1 if max(axis.inputs, axis.outputs) > _FP32_SIDE else 2**_LONG_SEARCH_BITS // 2
        return min(axis.outputs, math.ceil(taps / axis.step) + slack)
    most = 1
    for fused in (True, False):  # whichever way the device multiplies and adds
        bases = np.floor(axis.coordinates(np.float32, fused=fused)).astype(np.int64)
        counts = np.bincount(bases.clip(max=axis.inputs - 1) + 1)
        most = max(most, int(np.convolve(counts, np.ones(taps, np.int64)).max()))
    return most
