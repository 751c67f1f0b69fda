"""When a pool makes heaps, how large, and when it gives them back. The caller holds the lock."""

import contextlib
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from labkit.memory import background
from labkit.memory.blocks import Blocks, Heap
from labkit.memory.planner import aligned
from labkit.memory.sources import Memory, Source

_FIXED_HEAP_BYTES = 4 * 2**20
_PAGE_BYTES = 2 * 2**20  # a GPU's page and a CPU's huge page: the least that is worth a heap
# Up to 256 MiB, one call for more memory costs little more than a call for less: on an H200, 96 µs
# against 62 for a page. But a heap's end may go unused, so only a large pool makes one past 64.
_HEAP_BYTES, _MAX_HEAP_BYTES = 64 * 2**20, 256 * 2**20
_SEVERAL = 4
# Of the newest heap. Sooner, a pool that has stopped growing would often hold a heap for nothing.
_PREFETCH_WHEN_FREE = 0.25
_IDLE_S = 5.0
# Sizes that keep rising leave a heap behind for each. But giving back costs the caller time, so a
# miss does it only when idle heaps outweigh those in use by this much.
_IDLE_SLACK_BYTES = _MAX_HEAP_BYTES


class Policy(NamedTuple):
    size_check: bool
    prefetch: bool
    grow: bool


class _Spare(NamedTuple):
    size_bytes: int
    memory: Future[Memory]
    asked_s: float


@dataclass(eq=False)
class _Lane:
    """One stream's heaps. A block that a kernel may still use is only safe on that same stream."""

    key: int
    stream: Any
    shared: Blocks = field(default_factory=Blocks)  # heaps made for many tensors
    direct: Blocks = field(default_factory=Blocks)  # and those made for one
    reserved_bytes: int = 0
    large_bytes: int = _FIXED_HEAP_BYTES  # more than this gets memory of its own
    spare: _Spare | None = None

    def most_heap_bytes(self) -> int:
        return min(max(self.reserved_bytes // 2, _HEAP_BYTES), _MAX_HEAP_BYTES)

    def runs_low(self) -> bool:
        heaps = self.shared.heaps
        return bool(heaps) and self.shared.free_bytes < _PREFETCH_WHEN_FREE * heaps[-1].size_bytes


class Heaps:
    def __init__(self, device: torch.device, policy: Policy, source: Source) -> None:
        self.source = source
        self.reserved_bytes = self.peak_reserved_bytes = 0
        self.busy_bytes = 0  # the size of the heaps that hold anything
        self.largest_prefetch_bytes = 0
        self.created = self.waits = 0
        self.missed_s = 0.0  # the callers' time, where no heap had room
        self._device, self._policy = device, policy
        self._lanes: dict[int, _Lane] = {}
        self._homes: dict[Heap, tuple[_Lane, Blocks]] = {}

    def take(self, size_bytes: int, stream: int, whole: bool) -> tuple[Heap, int]:
        """A heap and an offset. `whole` says that this is all the caller will need at once."""
        lane = self._lanes.get(stream) or self._open_lane(stream)
        large = whole or size_bytes > lane.large_bytes
        found = None
        if not (whole or (large and self._policy.size_check)):
            found = lane.shared.take(size_bytes)
        # A small tensor tends to outlive large ones, and would pin their memory.
        if found is None and (large or size_bytes > _FIXED_HEAP_BYTES):
            found = lane.direct.take(size_bytes)
        if found is None:
            start_s = time.perf_counter()
            found = self._take_from_new_heap(lane, size_bytes, large, whole)
            self.missed_s += time.perf_counter() - start_s
        if found[0].used_bytes == size_bytes:
            self.busy_bytes += found[0].size_bytes
        if self._policy.prefetch and lane.spare is None and not large and lane.runs_low():
            self._prefetch(lane)
        return found

    def give(self, heap: Heap, start: int, size_bytes: int) -> None:
        self._homes[heap][1].give(heap, start, size_bytes)
        if not heap.used_bytes:
            self.busy_bytes -= heap.size_bytes
            heap.idle_since_s = time.monotonic()

    def follow(self, heap: Heap, stream: int) -> None:
        """Have the heap's own stream wait for what the current one has queued."""
        lane = self._homes[heap][0]
        if lane.key != stream:
            lane.stream.wait_stream(torch.cuda.current_stream(self._device))

    def trim(self) -> None:
        self._give_back(time.monotonic())
        for lane in self._lanes.values():
            self._drop_spare(lane)

    def expire(self) -> None:
        before_s = time.monotonic() - _IDLE_S
        self._give_back(before_s)
        for lane in self._lanes.values():
            if lane.spare and lane.spare.asked_s <= before_s:
                self._drop_spare(lane)

    def _open_lane(self, key: int) -> _Lane:
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        lane = self._lanes[key] = _Lane(key, stream)
        return lane

    def _take_from_new_heap(
        self, lane: _Lane, size_bytes: int, large: bool, whole: bool
    ) -> tuple[Heap, int]:
        waited = False
        if not large and lane.spare:
            waited = not lane.spare.memory.done()
            self._adopt_spare(lane)
        blocks = lane.direct if large else lane.shared
        found = blocks.take(size_bytes)
        if found is None:
            waited = True
            idle_bytes = self.reserved_bytes - self.busy_bytes
            if self._policy.grow and (whole or idle_bytes > self.busy_bytes + _IDLE_SLACK_BYTES):
                self._give_back(time.monotonic())
            heap_bytes = size_bytes if large else self._next_bytes(lane, size_bytes)
            try:
                self._create(lane, blocks, heap_bytes)
            except torch.OutOfMemoryError:
                self.trim()
                self._create(lane, blocks, size_bytes)
            found = blocks.take(size_bytes)
            assert found is not None
        self.waits += waited
        return found

    def _next_bytes(self, lane: _Lane, request_bytes: int) -> int:
        """As large as all shared heaps before it together, so that n bytes take log n calls."""
        if not self._policy.grow:
            return _FIXED_HEAP_BYTES
        doubled_bytes = min(sum(heap.size_bytes for heap in lane.shared.heaps), _HEAP_BYTES)
        # Room for a few like it, but only in a pool that has shown such a demand.
        several_bytes = min(_SEVERAL * request_bytes, lane.reserved_bytes, lane.most_heap_bytes())
        return aligned(max(doubled_bytes, several_bytes, request_bytes, 1), _PAGE_BYTES)

    def _create(self, lane: _Lane, blocks: Blocks, size_bytes: int) -> None:
        self._add(lane, blocks, Heap(size_bytes, self.source(size_bytes)))
        self._reserve(lane, size_bytes)

    def _add(self, lane: _Lane, blocks: Blocks, heap: Heap) -> None:
        heap.idle_since_s = time.monotonic()
        blocks.add(heap)
        self._homes[heap] = lane, blocks
        self.created += 1

    def _prefetch(self, lane: _Lane) -> None:
        source, size_bytes, stream = self.source, self._next_bytes(lane, 0), lane.stream

        def create() -> Memory:
            # PyTorch's allocator ties memory to the stream that it was asked for on.
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                memory = source(size_bytes)
            background.submit(memory.warm)  # apart, so that a caller never waits for it
            return memory

        lane.spare = _Spare(size_bytes, background.submit(create), time.monotonic())
        self.largest_prefetch_bytes = max(self.largest_prefetch_bytes, size_bytes)
        self._reserve(lane, size_bytes)

    def _adopt_spare(self, lane: _Lane) -> None:
        if memory := self._claim_spare(lane):
            self._add(lane, lane.shared, Heap(memory.storage.nbytes(), memory))

    def _drop_spare(self, lane: _Lane) -> None:
        if memory := self._claim_spare(lane):
            self.created += 1
            self._reserve(lane, -memory.storage.nbytes())
            memory.discard()

    def _claim_spare(self, lane: _Lane) -> Memory | None:
        """None if it failed or has not begun. Then the caller does as it would without one."""
        if (spare := lane.spare) is None:
            return None
        failed = spare.memory.cancel() or spare.memory.exception() is not None
        lane.spare = None
        if failed:
            self._reserve(lane, -spare.size_bytes)
        return None if failed else spare.memory.result()

    def _give_back(self, idle_before_s: float) -> None:
        for heap, (lane, blocks) in list(self._homes.items()):
            if not heap.used_bytes and heap.idle_since_s <= idle_before_s:
                blocks.remove(heap)
                del self._homes[heap]
                self._reserve(lane, -heap.size_bytes)
                heap.memory.discard()
                heap.memory = None

    def _reserve(self, lane: _Lane, size_bytes: int) -> None:
        lane.reserved_bytes += size_bytes
        self.reserved_bytes += size_bytes
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        if self._policy.grow:
            lane.large_bytes = min(
                max(lane.reserved_bytes, _FIXED_HEAP_BYTES), lane.most_heap_bytes()
            )
