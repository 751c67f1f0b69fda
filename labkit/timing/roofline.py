"""The least time that a job could take on this device, from ceilings measured on it."""

import functools
from collections.abc import Callable

import torch

from labkit.timing.timer import Settings, alone

_MATMUL_SIDES = {"cuda": (4096, 8192), "cpu": (256, 512, 1024)}
_UNCACHED_BYTES = {"cuda": 2**30, "cpu": 2**28}  # far more than any cache holds
_MAX_TIME_S = 0.2


def floor_s(
    flops: float, moved_bytes: float, dtype: torch.dtype, *, device: torch.device, cache: str
) -> float:
    uncached_bytes = _UNCACHED_BYTES[device.type]
    bytes_per_s = _bytes_per_s(device, uncached_bytes)
    if cache == "warm":  # data that fits in a cache moves faster than memory could move it
        size_bytes = min(uncached_bytes, 2 ** max(10, int(moved_bytes).bit_length() - 1))
        bytes_per_s = max(bytes_per_s, _bytes_per_s(device, size_bytes))
    flops_per_s = _flops_per_s(device, dtype, torch.backends.cuda.matmul.fp32_precision)
    return max(flops / flops_per_s, moved_bytes / bytes_per_s)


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
