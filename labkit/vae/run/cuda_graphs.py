"""Replay a function of one tensor as a CUDA graph, for the shapes that come back."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit import fork
from labkit.errors import one_line

_MAX_SHAPES = 8
_CAPTURING = fork.lock()  # PyTorch allows one capture at a time


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    input: Tensor
    output: Tensor

    def replay(self, x: Tensor) -> None:
        self.input.copy_(x)
        self.graph.replay()


class Graphs:
    """The graphs share their working memory, so a result lasts only until the next call."""

    def __init__(self, max_shapes: int = _MAX_SHAPES) -> None:
        self._max_shapes = max_shapes
        self._recent: OrderedDict[Hashable, _Captured | None] = OrderedDict()
        self._started: _Captured | None = None
        self._refused: set[Hashable] = set()
        self.error: str | None = None  # of the last capture that failed

    def clear(self) -> None:
        self._recent.clear()

    def drop_captures(self) -> None:
        """Their shapes still count as seen, so each is captured again at its next call."""
        self._recent = OrderedDict.fromkeys(self._recent)

    def start(self, x: Tensor) -> None:
        """Replay the last graph now, if it takes `x`. If the next call asks for that, it is done.

        Call `forget_start` before `x` changes.
        """
        last = next(reversed(self._recent.values()), None)
        if last is not None and last.input.shape == x.shape:
            last.replay(x)
            self._started = last

    def forget_start(self) -> None:
        self._started = None

    def __call__(
        self, fn: Callable[[Tensor], Tensor], name: Hashable, x: Tensor
    ) -> tuple[Tensor, bool]:
        """`fn(x)`, and whether it was replayed. Functions of one `name` do the same."""
        key, started = (name, x.shape, _library_settings()), self._started
        self.forget_start()
        if key not in self._recent:
            # The first call compiles kernels and loads libraries, which a capture cannot hold.
            # And a shape that never comes back is not worth capturing.
            if len(self._recent) == self._max_shapes:
                self._recent.popitem(last=False)
            result = fn(x)
            self._recent[key] = None
            return result, False
        self._recent.move_to_end(key)
        captured = self._recent[key]
        if captured is None:
            # Libraries make their handles and plans by thread, and this may be a new one.
            result = fn(x)
            try:
                if key not in self._refused:
                    self._recent[key] = self._capture(fn, x)
            except Exception as error:  # each try would cost another run
                self._refused.add(key)
                self.error = one_line(error)
            return result, False
        if captured is not started:
            captured.replay(x)
        return captured.output, True

    def _capture(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> _Captured:
        pool = next((other.graph.pool() for other in self._recent.values() if other), None)
        pool, static = pool or torch.cuda.graph_pool_handle(), x.clone()
        with _CAPTURING:
            try:
                with _own_matmul_workspace(), _capturing(x.device, pool) as graph:
                    return _Captured(graph, static, fn(static))
            except Exception:
                _end_failed_capture(static, pool)
                raise


@contextlib.contextmanager
def _capturing(device: torch.device, pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    with (
        torch.cuda.stream(stream),  # torch.cuda.graph does not switch back after a failure
        torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
    ):
        yield graph


def _end_failed_capture(spare: Tensor, pool: Any) -> None:
    """PyTorch leaves its allocator and its generator capturing, and then every `randn` raises."""
    with contextlib.suppress(RuntimeError):  # some versions have done this much
        torch._C._cuda_endAllocateToPool(spare.device.index, pool)
    with _capturing(spare.device):  # only a capture that succeeds resets the generator
        spare.zero_()


@contextlib.contextmanager
def _own_matmul_workspace() -> Iterator[None]:
    """Have cuBLAS take its workspace from the graph's pool, as torch.compile's graphs do.

    PyTorch caches one for each stream, and some versions free it whenever any graph of that stream
    is destroyed. Another graph that recorded its address would then write to freed memory.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # Streams come from a small pool for each priority, and other code seldom draws from this one.
    return torch.cuda.Stream(device, priority=-1)


def _library_settings() -> Hashable:
    """The switches that decide which kernels a capture would record."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return (
        cudnn.enabled,
        cudnn.benchmark,
        cudnn.deterministic,
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        matmul.fp32_precision,
        matmul.allow_fp16_accumulation,
        torch.are_deterministic_algorithms_enabled(),
    )
