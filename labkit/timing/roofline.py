"""The least time that a job could take on this device, from ceilings measured on it."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from labkit.errors import InputError
from labkit.timing.timer import Settings, alone

TF32 = "tf32"  # PyTorch has no dtype for it
_MATMUL_SIDES = {"cuda": (4096, 8192), "cpu": (256, 512, 1024)}
_UNCACHED_BYTES = {"cuda": 2**30, "cpu": 2**28}  # far more than any cache holds
_MAX_TIME_S = 0.2


class Work(NamedTuple):
    flops: float
    moved_bytes: float
    dtype: torch.dtype | str  # of the FLOP: PyTorch's, or `TF32`
    least_flops: float | None = None  # where an algorithm needs fewer than are counted


class Ceilings(NamedTuple):
    dtype: str
    flops_per_s: float
    memory_bytes_per_s: float
    bytes_per_s: float  # for this job: data that fits in a cache moves faster than memory


def checked_work(given: Any) -> Work:
    with contextlib.suppress(TypeError, ValueError):
        flops, moved_bytes, dtype, least_flops = Work(*given)
        counts = [
            float(n) for n in (flops, moved_bytes, flops if least_flops is None else least_flops)
        ]
        is_dtype = isinstance(dtype, torch.dtype) or dtype == TF32
        if is_dtype and all(0 <= count < math.inf for count in counts):
            return Work(counts[0], counts[1], dtype, counts[2])
    raise InputError(f"work gives (flops, bytes, a torch.dtype), not {given!r}")


def has_ceilings(work: Work) -> bool:
    """`torch.mm`, which measures them, has no fast path for integers and 8-bit floats, or none."""
    if not isinstance(dtype := work.dtype, torch.dtype):
        return True
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


def ceilings(work: Work, device: torch.device, cache: str) -> Ceilings:
    uncached_bytes = _UNCACHED_BYTES[device.type]
    bytes_per_s = memory_bytes_per_s = _bytes_per_s(device, uncached_bytes)
    if cache == "warm":
        size_bytes = min(uncached_bytes, 2 ** max(10, int(work.moved_bytes).bit_length() - 1))
        bytes_per_s = max(bytes_per_s, _bytes_per_s(device, size_bytes))
    precision = torch.backends.cuda.matmul.fp32_precision
    if isinstance(work.dtype, torch.dtype):
        flops_per_s = _flops_per_s(device, work.dtype, precision)
    else:  # matrix units take tf32 at half the fp16 rate
        flops_per_s = _flops_per_s(device, torch.float16, precision) / 2
    name = str(work.dtype).removeprefix("torch.")
    return Ceilings(name, flops_per_s, memory_bytes_per_s, bytes_per_s)


def floor_s(work: Work, limits: Ceilings) -> float:
    flops = work.flops if work.least_flops is None else work.least_flops
    return max(flops / limits.flops_per_s, work.moved_bytes / limits.bytes_per_s)


@functools.cache
def _flops_per_s(device: torch.device, dtype: torch.dtype, fp32_precision: str) -> float:
    """`fp32_precision` is only a cache key: tf32 has another ceiling."""
    rates = []
    for side in _MATMUL_SIDES[device.type]:
        time_s = _best_s(
            functools.partial(torch.mm, *_random((2, side, side), dtype, device)), device
        )
        rates.append(2 * side**3 / time_s)
        if 8 * time_s > _MAX_TIME_S:  # a CPU without half-precision units would take minutes
            break
    return max(rates)


@functools.cache
def _bytes_per_s(device: torch.device, size_bytes: int) -> float:
    """Over this much data: copying one half to the other, or only reading, whichever is faster."""
    data = _random((2, size_bytes // 8), torch.float32, device)
    copy = functools.partial(data[0].copy_, data[1])
    return size_bytes / min(_best_s(copy, device), _best_s(data.sum, device))


def _best_s(fn: Callable[[], object], device: torch.device) -> float:
    """A ceiling is the best that was seen, not the usual."""
    return alone(fn, device, Settings(max_time_s=_MAX_TIME_S), trusted=True).min


def _random(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=dtype, device=device)
