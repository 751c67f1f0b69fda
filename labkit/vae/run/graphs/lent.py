"""Replay programs whose block is only lent for a call: a clip's chunks, or a host's images."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from labkit.errors import one_line
from labkit.ops.causal import History
from labkit.ops.conv.convolver import Convolver
from labkit.vae.graph.network import INPUT
from labkit.vae.graph.op import Value
from labkit.vae.plan import memory
from labkit.vae.plan.program import Program
from labkit.vae.run.graphs.capture import capture, destroy, library_settings
from labkit.vae.run.interpreter import execute
from labkit.vae.run.monitor import Monitor

_MAX_KINDS = 64  # where a graph looks ahead, each chunk near the clip's ends is of its own kind

# A capture takes about as long as so many replays save.
_PAYING_REPLAYS, _MOST_PATIENCE = 3, 64

_Captured = tuple[torch.cuda.CUDAGraph, int]  # with what its function returned


class LentGraphs:
    """For one run at a time. They hold none of its block, so each is for one address of that.

    A later run that gets the same block from the allocator then replays them from its start. If the
    block moves before they have paid, the next captures wait for more repeats.
    """

    def __init__(self, device: torch.device, monitor: Monitor) -> None:
        self._device, self._monitor, self._has_failed = device, monitor, False
        self._captured: OrderedDict[Hashable, _Captured] = OrderedDict()
        self._seen: OrderedDict[Hashable, int] = OrderedDict()  # how often
        self._block: int | None = None  # its last address
        self._patience, self._owed_replays = 1, 0
        weakref.finalize(self, destroy, self._captured, device).atexit = False

    def execute(
        self,
        name: Hashable,
        steps: Program,
        x: Tensor,
        convolver: Convolver,
        buffers: list[Tensor],
        pasts: Mapping[Value, Tensor],
        histories: Mapping[Value, History],
    ) -> Tensor:
        """The program's result, which is one of `buffers`. Programs of one `name` are the same."""
        # The caller's input lies elsewhere each time, and a history grows. Their steps stay out.
        depth = max(
            index
            for index, step in enumerate(steps, 1)
            if INPUT in dict(step.inputs) or step.outputs[0].value in histories
        )
        values, device = {INPUT: x}, self._device
        state: dict[str, Any] = {"pasts": pasts, "histories": histories}
        execute(steps[:depth], values, convolver, device, buffers=buffers, **state)

        def rest() -> int:
            later, held = buffers[len(memory.buffer_specs(steps[:depth])) :], dict(values)
            execute(steps[depth:], held, convolver, device, buffers=later, pasts=pasts)
            result = held[steps[-1].outputs[0].value]
            return next(index for index, each in enumerate(buffers) if each is result)

        if not any(step.site for step in steps[depth:]):  # CUDA would warn of an empty graph
            return buffers[rest()]
        addresses = tuple(past.data_ptr() for past in pasts.values())
        return buffers[self.run((name, convolver, addresses), buffers[0].data_ptr(), rest)]

    def run(self, name: Hashable, block: int, fn: Callable[[], int]) -> int:
        """The kernels of `fn` run exactly once. Functions of one `name` and `block` do the same."""
        self._follow(block)
        key = name, block, library_settings()
        sighting = key, threading.current_thread()
        captured = self._captured.get(key)
        self._monitor.looked_up("graphs", captured is not None)
        # A first run compiles kernels and makes this thread's handles, which no capture can hold.
        if captured is not None:
            self._owed_replays -= 1
        elif self._seen.get(sighting, 0) >= self._patience:
            captured = self._capture(fn)
            self._owed_replays += _PAYING_REPLAYS
        if captured is None:
            result = fn()
            _remember(self._seen, sighting, self._seen.get(sighting, 0) + 1)
            return result
        _remember(self._captured, key, captured)
        captured[0].replay()
        return captured[1]

    def _follow(self, block: int) -> None:
        if block != self._block and self._owed_replays:
            is_wasted = self._owed_replays > 0
            self._patience = min(2 * self._patience, _MOST_PATIENCE) if is_wasted else 1
            self._owed_replays = 0
        self._block = block

    def _capture(self, fn: Callable[[], int]) -> _Captured | None:
        """Meanwhile the GPU works on any chunks before."""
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
