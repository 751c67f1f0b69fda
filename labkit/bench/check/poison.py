"""Memory that a call never writes must read as NaN, and not as the last call's right answer.

PyTorch can fill what `torch.empty` gives, but only in deterministic mode, which runs other kernels
than those that are timed. So the allocator's own free memory is filled, with bytes of 0xFF.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterable, Iterator

import torch

from labkit import devices

_M_PERTURB = -6
_FILL_WITH_ONES = 0x100  # glibc fills new blocks with the complement of this number's low byte
_LARGEST_SMALL_BYTES = 2**20  # PyTorch serves no larger request from its pool of small blocks


@contextlib.contextmanager
def poisoned(device: torch.device, likely_bytes: Iterable[int] = ()) -> Iterator[None]:
    """Where an allocator does not list its free blocks, those of the likely sizes are filled."""
    sizes = _free_sizes(device) if devices.has_native_allocator(device) else list(likely_bytes)
    blocks = []
    with contextlib.suppress(torch.OutOfMemoryError):
        for size in sorted(sizes, reverse=True):
            blocks.append(torch.full((size,), 0xFF, dtype=torch.uint8, device=device))
    del blocks
    devices.synchronize(device)
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_PERTURB, _FILL_WITH_ONES)
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)


def _free_sizes(device: torch.device) -> list[int]:
    sizes, stream = list[int](), torch.cuda.current_stream(device).cuda_stream
    for segment in torch.cuda.memory_snapshot():
        is_ours = (segment["device"], segment["stream"]) == (device.index, stream)
        for block in segment["blocks"] if is_ours and not any(segment["segment_pool_id"]) else ():
            if block["state"] == "inactive":
                size = block["size"]
                first = (
                    min(size, _LARGEST_SMALL_BYTES) if segment["segment_type"] == "small" else size
                )
                sizes += filter(None, (first, size - first))
    return sizes
