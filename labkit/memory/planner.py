"""Offsets for buffers whose lifetimes are known, so that all fit in as little memory as it finds.

No plan is smaller than the peak of live bytes, and finding the smallest is NP-hard.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from labkit.memory.blocks import Blocks, Heap

# The search has a budget of placements and not of time, so a plan is the same on every machine.
_PLACEMENTS = 500_000
_MAX_TRIES = 1500
_MAX_SEARCHED = 5000  # buffers: each try takes the square of their number
_CLOSE_ENOUGH = 1.01
_TAKEN = 2**62  # above any offset: traces are refused before their sizes add up to this


class Buffer(NamedTuple):
    """It lives from `lower` up to, but not including, `upper`."""

    lower: int
    upper: int
    size_bytes: int


class Layout(NamedTuple):
    offsets: list[int]
    size_bytes: int
    peak_live_bytes: int


def in_order(buffers: Sequence[Buffer]) -> list[tuple[bool, int]]:
    """Each buffer's index twice: with True when it is allocated, and with False when freed."""
    events = [(buffer.lower, True, index) for index, buffer in enumerate(buffers)]
    events += [(buffer.upper, False, index) for index, buffer in enumerate(buffers)]
    return [(allocated, index) for _, allocated, index in sorted(events)]


def peak_live_bytes(buffers: Sequence[Buffer]) -> int:
    live_bytes = peak_bytes = 0
    for allocated, index in in_order(buffers):
        live_bytes += buffers[index].size_bytes * (1 if allocated else -1)
        peak_bytes = max(peak_bytes, live_bytes)
    return peak_bytes


def lay_out(buffers: Sequence[Buffer], alignment: int = 1) -> Layout:
    blocks = padded(buffers, alignment)
    sizes = np.array([buffer.size_bytes for buffer in blocks], np.int64)
    offsets = _as_they_come(blocks)
    if len(blocks) <= _MAX_SEARCHED:
        offsets = _search(blocks, sizes, offsets)
    return Layout(offsets.tolist(), int((offsets + sizes).max(initial=0)), peak_live_bytes(buffers))


def padded(buffers: Sequence[Buffer], alignment: int) -> list[Buffer]:
    return [b._replace(size_bytes=aligned(b.size_bytes, alignment)) for b in buffers]


def aligned(size_bytes: int, alignment: int) -> int:
    return -(-size_bytes // alignment) * alignment


def _as_they_come(buffers: Sequence[Buffer]) -> np.ndarray:
    """What a best-fit allocator would do with one endless heap."""
    blocks, heap = Blocks(), Heap(_TAKEN)
    blocks.add(heap)
    offsets = [0] * len(buffers)
    for allocated, index in in_order(buffers):
        if size_bytes := buffers[index].size_bytes:
            if allocated:
                offsets[index] = blocks.take(size_bytes)[1]  # type: ignore[index]
            else:
                blocks.give(heap, offsets[index], size_bytes)
    return np.array(offsets, np.int64)


def _search(buffers: Sequence[Buffer], sizes: np.ndarray, best: np.ndarray) -> np.ndarray:
    """Stack the buffers by priority; then raise the priority of those that ended up too high."""
    least_bytes, best_bytes = peak_live_bytes(buffers), (best + sizes).max(initial=0)
    if best_bytes == least_bytes:
        return best
    # Ranks, since a clock's units say nothing of how crowded a stretch of time is.
    times = [time for buffer in buffers for time in buffer[:2]]
    rank = {time: index for index, time in enumerate(sorted(set(times)))}
    lower, upper = np.array([rank[time] for time in times]).reshape(-1, 2).T
    overlaps = (lower[:, None] < upper) & (upper[:, None] > lower)
    # Long-lived buffers first: put on top, one would roof over the gaps under its whole length.
    priority = (upper - lower) / (upper - lower).max() + 0.1 * sizes / sizes.max()
    random = np.random.default_rng(0)
    for _ in range(min(_MAX_TRIES, _PLACEMENTS // len(buffers))):
        order = np.argsort(-priority, kind="stable")
        offsets = _stack(order, sizes, overlaps)
        tops = offsets + sizes
        if tops.max() < best_bytes:
            best, best_bytes = offsets, tops.max()
        if best_bytes <= _CLOSE_ENOUGH * least_bytes:
            break
        too_high = tops > (least_bytes + best_bytes) / 2
        priority += too_high * random.uniform(0, 0.1, len(buffers))
    return best


def _stack(order: np.ndarray, sizes: np.ndarray, overlaps: np.ndarray) -> np.ndarray:
    """Always place the buffer that can go lowest; among those, the first in `order`."""
    floors, offsets = np.zeros_like(sizes), np.zeros_like(sizes)
    for _ in order:
        place = floors.argmin()
        index = order[place]
        offsets[index] = floors[place]
        np.maximum(floors, overlaps[index][order] * (floors[place] + sizes[index]), out=floors)
        floors[place] = _TAKEN
    return offsets
