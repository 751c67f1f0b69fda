"""Capture a function's kernels as a CUDA graph, and leave PyTorch as it was if that fails."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from labkit import devices, fork

_Result = TypeVar("_Result")

_CAPTURING = fork.lock()  # PyTorch allows one capture at a time


def capture(
    fn: Callable[[], _Result], device: torch.device, others: Iterable[torch.cuda.CUDAGraph]
) -> tuple[torch.cuda.CUDAGraph, _Result]:
    """It shares its memory with the `others`. No kernel runs, and the GPU is not waited for."""
    pool = next((other.pool() for other in others), None) or torch.cuda.graph_pool_handle()
    spare = torch.empty(1, device=device)
    with _CAPTURING:
        try:
            _drop_matmul_workspaces()
            with _capturing(device, pool) as graph:
                try:
                    return graph, fn()
                finally:
                    _drop_matmul_workspaces()  # cudaMallocAsync must see that inside the capture
        except Exception:
            _end_failed_capture(spare, pool)
            raise


def destroy(graphs: dict[Any, Any], device: torch.device) -> None:
    """Under cudaMallocAsync their temporaries are the driver's, and PyTorch never frees those."""
    is_drivers = graphs and device.type == "cuda" and not devices.has_native_allocator(device)
    graphs.clear()
    if is_drivers:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        driver.cuDeviceGraphMemTrim(device.index)


@contextlib.contextmanager
def _capturing(device: torch.device, pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream(device)):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()


def _end_failed_capture(spare: Tensor, pool: Any) -> None:
    """PyTorch leaves its allocator and its generator capturing, and then every `randn` raises."""
    with contextlib.suppress(RuntimeError):  # some versions have done this much
        torch._C._cuda_endAllocateToPool(spare.device.index, pool)
    with _capturing(spare.device):  # only a capture that succeeds resets the generator
        spare.zero_()


def _drop_matmul_workspaces() -> None:
    """So cuBLAS takes its workspace from the graph's pool, as in torch.compile's graphs.

    PyTorch caches one for each stream, and some versions free it whenever any graph of that stream
    is destroyed. Another graph that recorded its address would then write to freed memory.
    """
    torch._C._cuda_clearCublasWorkspaces()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # Streams come from a small pool for each priority, and other code seldom draws from this one.
    return torch.cuda.Stream(device, priority=-1)


def library_settings() -> Hashable:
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
