"""The most memory that one call holds at once, its output included."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from labkit.memory._sources import Tally
from labkit.profiles import _kineto


class Peak:
    """Make it before the first call. A warm call that replays a graph or draws on a pool allocates
    nothing, so what those have reserved since is counted too.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs_before, self._heaps = _graph_pools(device), Tally()

    def call(self, fn: Callable[[], object]) -> tuple[object, float]:
        self._heaps.peak_bytes = self._heaps.held_bytes
        on_gpu = self._device.type == "cuda"
        output, peak_bytes = _call_on_gpu(fn, self._device) if on_gpu else _call_on_cpu(fn)
        graph_bytes = (_graph_pools(self._device) - self._graphs_before).total()
        return output, peak_bytes + graph_bytes + self._heaps.peak_bytes


def _graph_pools(device: torch.device) -> Counter[Hashable]:
    """The bytes that each CUDA graph pool holds."""
    pools: Counter[Hashable] = Counter()
    if device.type == "cuda":
        for segment in torch.cuda.memory_snapshot():
            pool = tuple(segment["segment_pool_id"])
            if segment["device"] == device.index and any(pool):
                pools[pool] += segment["total_size"]
    return pools


def _call_on_gpu(fn: Callable[[], object], device: torch.device) -> tuple[object, float]:
    torch.cuda.reset_peak_memory_stats(device)
    before_bytes = torch.cuda.memory_allocated(device)
    output = fn()
    return output, torch.cuda.max_memory_allocated(device) - before_bytes


def _call_on_cpu(fn: Callable[[], object]) -> tuple[object, float]:
    if torch.autograd._profiler_enabled():  # profilers do not nest
        return fn(), math.nan
    # The CPU allocator keeps no statistics, but it reports each block to a profiler.
    profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    with _kineto.quietly(profiler):
        output = fn()
    assert profiler.kineto_results is not None
    events: list[Any] = [
        event for event in profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    events.sort(key=lambda event: event.start_ns())
    return output, max(itertools.accumulate((event.nbytes() for event in events), initial=0))
