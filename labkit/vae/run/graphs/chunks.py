"""Replay a clip's chunks as CUDA graphs. A chunk's launches can take longer than its kernels."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from labkit.errors import one_line
from labkit.vae.run.graphs.capture import capture, library_settings
from labkit.vae.run.monitor import Monitor

_MAX_KINDS = 8

_Captured = tuple[torch.cuda.CUDAGraph, int]  # with what its function returned


class ChunkGraphs:
    """For one run at a time. They hold none of its block, so their names must say where that is.

    A later run that gets the same block from the allocator then replays them from its first chunk.
    """

    def __init__(self, device: torch.device, monitor: Monitor) -> None:
        self._device, self._monitor, self._has_failed = device, monitor, False
        self._captured: OrderedDict[Hashable, _Captured] = OrderedDict()
        self._seen: OrderedDict[Hashable, None] = OrderedDict()

    def run(self, name: Hashable, fn: Callable[[], int]) -> int:
        """The kernels of `fn` run exactly once. Functions of one `name` do the same."""
        key = name, library_settings()
        captured = self._captured.get(key)
        self._monitor.looked_up("graphs", captured is not None)
        # A first run compiles kernels and makes this thread's handles, which no capture can hold.
        if captured is None and (key, threading.current_thread()) in self._seen:
            captured = self._capture(fn)
        if captured is None:
            result = fn()
            _remember(self._seen, (key, threading.current_thread()), None)
            return result
        _remember(self._captured, key, captured)
        captured[0].replay()
        return captured[1]

    def _capture(self, fn: Callable[[], int]) -> _Captured | None:
        """Meanwhile the GPU works on the chunks before."""
        if self._has_failed:
            return None
        try:
            return capture(fn, self._device, (graph for graph, _ in self._captured.values()))
        except Exception as error:
            self._has_failed, self._monitor.graph_error = True, one_line(error)
            return None


def _remember(recent: OrderedDict[Hashable, Any], key: Hashable, value: object) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _MAX_KINDS:
        recent.popitem(last=False)
