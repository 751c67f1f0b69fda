"""How the resize kernel is launched on one problem: its arguments, its tile and its grid.

The tiles are from a sweep on an H200. A layout is "first" or "last", by where the channels are, or
"turn": from last to first, as PyTorch gives a signal back.
"""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit import devices
from labkit.ops.interpolate.axes import Axis, Resize

WARPS = 4
VECTOR_BYTES = 16

_THREADS = 32 * WARPS
_MOST_SLOTS = 16  # each column keeps a weight for each in registers
_LIGHT_SLOTS, _DEEP_SLOTS = 4, 9
_MOST_ROWS = 16
_COUNTED_SIDE = 2**17  # counting its slots exactly takes milliseconds
_FP32_SIDE = 2**24  # fp32 counts no further, so a longer side is placed in fp64
_SHORT_SIDE = 2**21  # up to here, rounding moves a coordinate by less than one output
_SEARCH_BITS, _LONG_SEARCH_BITS = 2, 4
_NARROW_ELEMENTS = 2**31 - 2**20  # int32, less what the last tile may overhang
_GRID_HEIGHT = 65535
# For each multiprocessor. With fewer it idles, the sooner the more of its traffic is loads.
_WRITING_PROGRAMS, _READING_PROGRAMS = 3, 8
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

    programs = (_WRITING_PROGRAMS if grows else _READING_PROGRAMS) * devices.multiprocessors(device)
    if not unrolled and batch * channels * inputs < programs * tile.planes * tile.columns:
        tile = _Tile(1, _THREADS, 1, 1)  # few long sums, so each gets a thread
    parts = count // tile.planes
    groups = batch if layout == "last" else parts
    if rank == 1:  # other signals stand in for rows
        # A short signal must share its row with others, or it would leave threads idle.
        stacked = math.gcd(parts, tile.rows)
        stacked = parts if stacked < tile.rows and width >= tile.columns else stacked
        height = stacked if layout == "first" else batch
        groups = groups if layout == "turn" else groups // height
        axes = (Axis(height, height, 1.0), *axes)
    if rank < 3:
        axes = (Axis(1, 1, 1.0), *axes)
    depth, height, width = (axis.inputs if transposed else axis.outputs for axis in axes)
    tiles = -(-groups * depth * width * (parts if layout == "last" else 1) // tile.columns)
    rows = tile.rows
    while rows > 1 and tiles * -(-height // rows) < programs:
        rows //= 2
    rows = max(rows, -(-height // _GRID_HEIGHT))
    strips = -(-height // rows)
    # Programs that run together then write whole planes, and not a little of every one.
    heavy = _is_heavy(rank, taps, slots_d * slots_w)
    strips_first = layout == "first" and rank > 1 and not heavy and tiles <= _GRID_HEIGHT
    # Many narrow loads of few bytes leave too little in flight to cover the memory's latency.
    starved = taps == 4 or (transposed and not grows and (rank == 2 or (rank == 3 and taps > 1)))
    prefetches = starved and layout == "first" and devices.runs_ptx(device)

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
        slots_d if unrolled and rank == 3 else 0, slots_w if unrolled else 0,
        _PREFETCHED_ROWS if prefetches else 0,
        batch * channels * max(inputs, outputs) > _NARROW_ELEMENTS, fp64,
        _LONG_SEARCH_BITS if _SHORT_SIDE < side <= _FP32_SIDE else _SEARCH_BITS,
    )  # fmt: skip
    return Launch((strips, tiles, 1) if strips_first else (tiles, strips, 1), arguments)


def is_huge(resize: Resize, planes: int) -> bool:
    """Whether it is past what fp32 coordinates or int32 indices count, as PyTorch's often are."""
    elements = planes * max(math.prod(resize.inputs), math.prod(resize.outputs))
    return max(*resize.inputs, *resize.outputs) > _FP32_SIDE or elements > _NARROW_ELEMENTS


def _tile(
    layout: str, rank: int, taps: int, grows: bool, slots: int, count: int, width: int, size: int
) -> _Tile:
    """`count` is of the planes to share out, and `size` is an element's, in bytes."""
    heavy = _is_heavy(rank, taps, slots)
    # A strip begins by loading rows that the one above loads too, and by working out its weights.
    if rank == 1:
        rows = 4 if layout == "first" and size == 2 else 2
    elif taps == 1:
        rows = 4 if grows and size == 2 else 2
    elif heavy:
        rows = 4 if layout == "last" and slots > _DEEP_SLOTS else 16
    else:
        rows = 8 if size == 2 else 4
    if layout == "turn":
        planes = math.gcd(count, 16 if grows else 32)
        return _Tile(planes, _THREADS * max(1, 4 // planes), 1, rows if grows else 1)
    if layout == "last":  # every load of a row is in registers at once
        planes, run = math.gcd(count, 4 if slots > _DEEP_SLOTS else VECTOR_BYTES // size), 1
    else:
        planes = math.gcd(count, 2 if heavy and (grows or size == 4) else 4)
        run = math.gcd(width, 2 if grows else 1)
    # With few planes to a column, a thread takes more columns, to keep as many loads in flight,
    # and more rows, to use their weights as often.
    columns = max(run, (2 if heavy else 4) // planes)
    if grows or rank == 1:
        rows = min(_MOST_ROWS, rows * (columns // run))
    return _Tile(planes, _THREADS * columns, run, rows)


def _is_heavy(rank: int, taps: int, slots: int) -> bool:
    """Whether instructions and registers run out before the memory's bandwidth does."""
    return slots > _LIGHT_SLOTS or taps == 4 or (taps == 2 and rank == 3)


def _slots(axis: Axis, taps: int, transposed: bool) -> int:
    """The most source indices that one result index draws on."""
    if not transposed:
        return min(taps, axis.inputs)
    if not axis.step:
        return axis.outputs
    side = max(axis.inputs, axis.outputs)
    if side > _COUNTED_SIDE:  # a bound, by how far rounding can move both ends of a span
        rounding = axis.outputs * 2 * float(np.finfo(float if side > _FP32_SIDE else "f").eps)
        return min(axis.outputs, math.floor(taps / axis.step + rounding) + 1)
    most = 1
    for fused in (True, False):  # whichever way the device multiplies and adds
        bases = np.floor(axis.coordinates(np.float32, fused=fused)).astype(np.int64)
        counts = np.bincount(bases.clip(max=axis.inputs - 1) + 1)
        most = max(most, int(np.convolve(counts, np.ones(taps, np.int64)).max()))
    return most
