"""A block of the host's memory that a GPU can read and write by itself, beside its kernels."""

import contextlib
import mmap
import os
import weakref

import torch
from torch import Tensor

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable
# What could not be unpinned yet, and goes with the next block. If it were unmapped, the GPU would
# take whatever came to lie at those addresses for the old pages.
_WAITING: list[tuple[Tensor, torch.device]] = []


class PinnedBlock:
    """`memory` is bytes. It is pageable again once this object is closed or collected.

    Not from PyTorch's own pinned allocator, which rounds a size up to a power of two and keeps it
    until the process ends.
    """

    def __init__(self, size_bytes: int, device: torch.device) -> None:
        """Raises an OSError if the system refuses, as WSL does past a limit."""
        # A mapping has pages of its own, and no page can be pinned twice.
        pages = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)
        self.memory = torch.frombuffer(pages, dtype=torch.uint8)
        runtime, address = torch.cuda.cudart(), self.memory.data_ptr()
        if status := int(runtime.cudaHostRegister(address, size_bytes, _FOR_ALL_DEVICES)):
            _forget_last_error(device)
            raise OSError(f"cannot pin {size_bytes} bytes: the GPU's runtime gave error {status}")
        self.close = weakref.finalize(self, _unpin, self.memory, device, os.getpid())
        self.close.atexit = False


def _unpin(memory: Tensor, device: torch.device, owner: int) -> None:
    if os.getpid() != owner:  # a forked child may not use the GPU, and has pinned nothing
        return
    _WAITING.append((memory, device))
    # The collector may run during a graph's capture, which allows no wait.
    while _WAITING and not torch.cuda.is_current_stream_capturing():
        memory, device = _WAITING.pop()
        try:
            torch.cuda.synchronize(device)  # a copy may still be under way
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr()))
        except RuntimeError:
            _WAITING.append((memory, device))
            _forget_last_error(device)
            return


def _forget_last_error(device: torch.device) -> None:
    """The runtime remembers it, and PyTorch would blame it on the next kernel, whoever's it is."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)
