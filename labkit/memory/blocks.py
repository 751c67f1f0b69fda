"""Which bytes of which heaps are free: best fit, with neighbours merged. It touches no memory."""

import bisect
import itertools
from dataclasses import dataclass, field
from typing import Any

_serials = itertools.count()


@dataclass(eq=False, slots=True)
class Heap:
    size_bytes: int
    memory: Any = None
    used_bytes: int = 0
    idle_since_s: float = 0.0
    serial: int = field(default_factory=_serials.__next__)
    gap_ends: dict[int, int] = field(default_factory=dict)  # by start
    gap_starts: dict[int, int] = field(default_factory=dict)  # by end


class Blocks:
    def __init__(self) -> None:
        self.heaps: list[Heap] = []
        self.free_bytes = 0
        # Size, serial, start and heap. Among equal gaps the oldest heap wins, so the newest drains.
        self._gaps: list[tuple[int, int, int, Heap]] = []

    def add(self, heap: Heap) -> None:
        self.heaps.append(heap)
        self.free_bytes += heap.size_bytes
        self._open(heap, 0, heap.size_bytes)

    def remove(self, heap: Heap) -> None:
        """One that holds nothing."""
        self._close(heap, 0)
        self.free_bytes -= heap.size_bytes
        self.heaps.remove(heap)

    def take(self, size_bytes: int) -> tuple[Heap, int] | None:
        """A heap and an offset in it, or None if no gap is large enough."""
        index = bisect.bisect_left(self._gaps, (size_bytes,))
        if index == len(self._gaps):
            return None
        _, _, start, heap = self._gaps.pop(index)
        end = heap.gap_ends.pop(start)
        del heap.gap_starts[end]
        if start + size_bytes < end:
            self._open(heap, start + size_bytes, end)
        heap.used_bytes += size_bytes
        self.free_bytes -= size_bytes
        return heap, start

    def give(self, heap: Heap, start: int, size_bytes: int) -> None:
        heap.used_bytes -= size_bytes
        self.free_bytes += size_bytes
        end = start + size_bytes
        if end in heap.gap_ends:
            end = self._close(heap, end)
        if start in heap.gap_starts:
            start = heap.gap_starts[start]
            self._close(heap, start)
        self._open(heap, start, end)

    def _open(self, heap: Heap, start: int, end: int) -> None:
        heap.gap_ends[start], heap.gap_starts[end] = end, start
        bisect.insort(self._gaps, (end - start, heap.serial, start, heap))

    def _close(self, heap: Heap, start: int) -> int:
        end = heap.gap_ends.pop(start)
        del heap.gap_starts[end]
        del self._gaps[bisect.bisect_left(self._gaps, (end - start, heap.serial, start))]
        return end
