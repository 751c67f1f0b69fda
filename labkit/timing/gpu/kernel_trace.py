"""What a call runs on the GPU, as the profiler sees it: its kernels, and their streams."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from labkit import devices
from labkit.profiles import kineto
from labkit.timing.probe import Activity

_TEARDOWN = "TEARDOWN_CUPTI"
_TEARDOWN_STEPS, _TEARDOWN_STEP_S = 4, 1e-3


class Kernel(NamedTuple):
    """Or a copy or a fill."""

    name: str
    device: int
    stream: int
    start_ns: int
    end_ns: int


def trace(queue: Callable[[], None]) -> list[Kernel]:
    """All that `queue()` launches, in the order of launch. Empty if the profiler cannot tell."""
    if torch.autograd._profiler_enabled():  # profilers do not nest
        return []
    profiler = torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True)
    with _detaching(), kineto.without_logging(profiler):
        queue()
        devices.synchronize_gpus()
    results: Any = profiler.kineto_results
    events = [
        event
        for event in results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    ]
    events.sort(key=lambda event: event.correlation_id())
    return [
        Kernel(e.name(), e.device_index(), e.device_resource_id(), e.start_ns(), e.end_ns())
        for e in events
    ]


def activity(kernels: list[Kernel], calls: int) -> Activity | None:
    """Of calls that each lay between two launches of a marker kernel, on the current stream."""
    marks = [index for index, kernel in enumerate(kernels) if kernel.name == kernels[-1].name]
    if len(marks) != 2 * calls:
        return None
    counts, times_ns, places, unjoined = [], [], set(), False
    for first, last in zip(marks[::2], marks[1::2], strict=True):
        opening, *own, closing = kernels[first : last + 1]
        counts.append(len(own))
        times_ns.append(sum(kernel.end_ns - kernel.start_ns for kernel in own))
        places |= {(kernel.device, kernel.stream) for kernel in own}
        unjoined |= any(
            kernel.start_ns < opening.end_ns or kernel.end_ns > closing.start_ns
            for kernel in own
            if kernel.stream != closing.stream
        )
    return Activity(
        kernels=statistics.median_high(counts),
        kernel_s=statistics.median_high(times_ns) / 1e9,
        streams=len(places),
        unjoined=unjoined,
        on_other_gpu=any(device != kernels[-1].device for device, _ in places),
    )


@contextlib.contextmanager
def _detaching() -> Iterator[None]:
    """By default CUPTI stays attached, and every later launch takes the host a third longer."""
    if _TEARDOWN in os.environ:
        yield
        return
    os.environ[_TEARDOWN] = "1"
    try:
        yield
    finally:
        del os.environ[_TEARDOWN]
        # Kineto prepares this on a thread, and completes it inside a later call to CUDA.
        for _ in range(_TEARDOWN_STEPS):
            time.sleep(_TEARDOWN_STEP_S)
            devices.synchronize_gpus()
