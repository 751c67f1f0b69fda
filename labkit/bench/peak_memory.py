"""The most memory that one call holds at once, its output included."""

from collections import Counter
from collections.abc import Callable, Hashable

import torch

from labkit import devices
from labkit.memory.sources import Tally
from labkit.profiles.peak_memory import peak_call


class Peak:
    """Make it before the first call. A warm call that replays a graph or draws on a pool allocates
    nothing, so what those have reserved since is counted too.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs_before, self._heaps = _graph_pools(device), Tally()

    def call(self, fn: Callable[[], object]) -> tuple[object, float]:
        self._heaps.peak_bytes = self._heaps.held_bytes
        kept_bytes = self._heaps.seen_bytes  # any more, PyTorch counts itself
        output, peak_bytes = peak_call(fn, self._device)
        graph_bytes = (_graph_pools(self._device) - self._graphs_before).total()
        return output, peak_bytes + graph_bytes + kept_bytes + self._heaps.peak_bytes


def _graph_pools(device: torch.device) -> Counter[Hashable]:
    """The bytes that each CUDA graph pool holds. Only PyTorch's own allocator tells."""
    pools: Counter[Hashable] = Counter()
    if devices.has_native_allocator(device):
        for segment in torch.cuda.memory_snapshot():
            pool = tuple(segment["segment_pool_id"])
            if segment["device"] == device.index and any(pool):
                pools[pool] += segment["total_size"]
    return pools
