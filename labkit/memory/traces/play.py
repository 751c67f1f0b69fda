"""Play a trace once, with real allocations, against a new pool or PyTorch's own allocator."""

import math
import mmap
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from labkit import devices, units
from labkit.memory import free, resident
from labkit.memory.heaps import Policy
from labkit.memory.planner import aligned, in_order, peak_live_bytes
from labkit.memory.pool import Pool
from labkit.memory.traces.driver import driver_source
from labkit.memory.traces.trace import Trace

BASELINE, ALL_CURES, PYTORCH = "naive", "all three", "PyTorch"
POLICIES = {
    BASELINE: Policy(size_check=False, prefetch=False, grow=False),
    "size check": Policy(size_check=True, prefetch=False, grow=False),
    "prefetch": Policy(size_check=False, prefetch=True, grow=False),
    "grow": Policy(size_check=False, prefetch=False, grow=True),
    ALL_CURES: Policy(size_check=True, prefetch=True, grow=True),
    PYTORCH: None,
}

# Linux grants memory that it does not have, and kills the process that then uses it.
_MOST_OF_FREE_RAM = 0.8


class PlayResult(NamedTuple):
    allocate_s: float  # that the caller spent asking for tensors
    whole_s: float  # with writing to them, which is when a CPU maps their pages, and releasing them
    stamps: Tensor  # each buffer's first byte, as it was when the buffer was freed
    counts: dict[str, float]


class Player:
    def __init__(self, trace: Trace, device: torch.device) -> None:
        self.device = device
        self._sizes = [aligned(b.size_bytes, trace.alignment) for b in trace.buffers]
        self._kinds, self._events = trace.kinds, in_order(trace.buffers)
        self._room_bytes = math.inf
        if device.type == "cpu":
            self._room_bytes = _MOST_OF_FREE_RAM * free.free_host_bytes()
        self._check_room(peak_live_bytes(trace.buffers))

    def expected_stamps(self) -> Tensor:
        stamps = [_stamp(index) if size else 0 for index, size in enumerate(self._sizes)]
        return torch.tensor(stamps, dtype=torch.uint8, device=self.device)

    def play(
        self, policy: str, watch: Callable[[tuple[int, float]], None] | None = None
    ) -> PlayResult:
        """From cold. `watch` is told the live and the reserved bytes after each event."""
        stamps = torch.zeros(len(self._sizes), dtype=torch.uint8, device=self.device)
        _empty_caches(self.device)
        start_s = time.perf_counter()
        chosen = POLICIES[policy]
        allocator = _PyTorch(self.device) if chosen is None else _Pools(self, chosen)
        allocate_s = time.perf_counter() - start_s
        tensors: dict[int, Tensor] = {}
        live_bytes, before_bytes = 0, allocator.reserved_bytes() if watch else 0
        try:
            for allocated, index in self._events:
                size_bytes, kind = self._sizes[index], self._kinds[index]
                if allocated:
                    before_s = time.perf_counter()
                    tensors[index] = allocator.empty(size_bytes, kind)
                    allocate_s += time.perf_counter() - before_s
                    if self.device.type == "cpu":
                        self._check_room(allocator.reserved_bytes())
                    _first_use(tensors[index], _stamp(index))
                else:
                    _last_use(tensors[index], stamps, index)
                    allocator.release(tensors.pop(index), kind)
                if watch is not None:
                    live_bytes += size_bytes if allocated else -size_bytes
                    watch((live_bytes, allocator.reserved_bytes() - before_bytes))
            devices.synchronize(self.device)
            return PlayResult(allocate_s, time.perf_counter() - start_s, stamps, allocator.counts())
        finally:
            tensors.clear()
            allocator.close()

    def _check_room(self, size_bytes: float) -> None:
        if size_bytes > self._room_bytes:
            raise torch.OutOfMemoryError(
                f"it needs {units.size(size_bytes)}, and {units.size(self._room_bytes)} is free"
            )


class _Pools:
    """One for each kind of heap."""

    def __init__(self, player: Player, policy: Policy) -> None:
        self._pools = {kind: Pool(player.device, **policy._asdict()) for kind in set(player._kinds)}
        if player.device.type == "cuda":
            for pool in self._pools.values():
                pool._heaps.source = driver_source(player.device)

    def empty(self, size_bytes: int, kind: int) -> Tensor:
        return self._pools[kind].empty(size_bytes, torch.uint8)

    def release(self, tensor: Tensor, kind: int) -> None:
        self._pools[kind].release(tensor)

    def reserved_bytes(self) -> float:
        return sum(pool._heaps.reserved_bytes for pool in self._pools.values())

    def counts(self) -> dict[str, float]:
        stats = [pool.stats() for pool in self._pools.values()]

        def mean(share: str, of: str) -> float:
            return sum(each[share] * each[of] for each in stats) / sum(each[of] for each in stats)

        heaps = [pool._heaps for pool in self._pools.values()]
        return {
            "hit_rate": mean("hit_rate", "requests"),
            "fragmentation": mean("fragmentation", "peak_reserved_bytes"),
            "heaps_created": sum(each["heaps_created"] for each in stats),
            "missed_s": sum(each.missed_s for each in heaps),
            "largest_prefetch_bytes": max(each.largest_prefetch_bytes for each in heaps),
        }

    def close(self) -> None:
        for pool in self._pools.values():
            pool.trim()


class _PyTorch:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def empty(self, size_bytes: int, kind: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device=self._device)

    def release(self, tensor: Tensor, kind: int) -> None:
        """Dropping it was all."""

    def reserved_bytes(self) -> float:
        """Of the whole process. On the CPU it is malloc's, which does not say."""
        return torch.cuda.memory_reserved(self._device) if self._device.type == "cuda" else math.nan

    def counts(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        _empty_caches(self._device)


def _stamp(index: int) -> int:
    return 1 + index % 255


def _first_use(tensor: Tensor, stamp: int) -> None:
    """A byte in each page: all that an op's write costs the allocator, and little else."""
    tensor[:: mmap.PAGESIZE].fill_(stamp)


def _last_use(tensor: Tensor, stamps: Tensor, index: int) -> None:
    if len(tensor):
        stamps[index] = tensor[0]


def _empty_caches(device: torch.device) -> None:
    if device.type == "cuda":
        devices.synchronize(device)
        torch.cuda.empty_cache()
    else:
        resident.trim()
