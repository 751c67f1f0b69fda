"""The most memory that one call holds at once through PyTorch's allocator, its output included."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from labkit.profiles import kineto


def peak_call(fn: Callable[[], object], device: torch.device) -> tuple[object, float]:
    """The output, and the peak in bytes."""
    return _call_on_gpu(fn, device) if device.type == "cuda" else _call_on_cpu(fn)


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
    with kineto.without_logging(profiler):
        output = fn()
    assert profiler.kineto_results is not None
    events: list[Any] = [
        event for event in profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    events.sort(key=lambda event: event.start_ns())
    return output, max(itertools.accumulate((event.nbytes() for event in events), initial=0))
