"""Where heaps come from: the operating system, or PyTorch's GPU allocator."""

import contextlib
import ctypes
import functools
import mmap
import sys
import threading
import weakref
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch

from labkit import fork, units

_MADV_POPULATE_WRITE = 23  # from Linux 5.14; older kernels refuse it, which does no harm
_WARM_BYTES = 2**21  # at a time, since no thread can map memory meanwhile


class Memory(NamedTuple):
    """It is freed when the last tensor in it goes."""

    storage: torch.UntypedStorage
    warm: Callable[[], None] = lambda: None  # does what its first use would, and changes no byte
    discard: Callable[[], None] = lambda: None  # frees what it can, even if tensors remain


Source = Callable[[int], Memory]


def default_source(device: torch.device) -> Source:
    if device.type == "cpu":
        return _from_system
    return functools.partial(_from_pytorch, device)


def out_of_memory(size_bytes: int, cause: object) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(f"out of memory for a heap of {units.size(size_bytes)}: {cause}")


def _from_pytorch(device: torch.device, size_bytes: int) -> Memory:
    """So that its statistics, limits and snapshots see the heaps."""
    storage = torch.UntypedStorage(size_bytes, device=device)
    Tally.count(storage, is_seen=True)
    return Memory(storage)


def _from_system(size_bytes: int) -> Memory:
    """Not malloc, which may keep what it is given back."""
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}  # across a fork
    try:
        pages = mmap.mmap(-1, size_bytes, **private)
    except (OSError, OverflowError) as error:
        raise out_of_memory(size_bytes, error) from None
    _advise(pages, "MADV_HUGEPAGE")  # 512 times fewer page faults
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    Tally.count(storage)
    discarded = threading.Event()

    def warm() -> None:
        """Mapping is nearly free: the cost is in each page's first use."""
        if sys.platform != "linux":
            return
        madvise = ctypes.CDLL(None).madvise  # mmap's own would keep the GIL
        for start in range(0, size_bytes, _WARM_BYTES):
            address = ctypes.c_void_p(storage.data_ptr() + start)
            length = ctypes.c_size_t(min(_WARM_BYTES, size_bytes - start))
            if discarded.is_set() or madvise(address, length, _MADV_POPULATE_WRITE):
                return

    def discard() -> None:
        discarded.set()
        _advise(pages, "MADV_DONTNEED")

    return Memory(storage, warm, discard)


def _advise(pages: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(OSError, AttributeError):  # not every system knows it
        pages.madvise(getattr(mmap, advice))


class Tally:
    """The heaps made since it was. Those that PyTorch's own statistics see are counted apart."""

    _open: ClassVar["weakref.WeakSet[Tally]"] = weakref.WeakSet()
    _lock = fork.lock()

    def __init__(self) -> None:
        self.held_bytes = self.peak_bytes = self.seen_bytes = 0
        with self._lock:
            self._open.add(self)

    @classmethod
    def count(cls, storage: torch.UntypedStorage, *, is_seen: bool = False) -> None:
        with cls._lock:
            for tally in cls._open:
                tally._add(storage.nbytes(), is_seen)
                weakref.finalize(storage, tally._add, -storage.nbytes(), is_seen)

    def _add(self, size_bytes: int, is_seen: bool) -> None:
        with self._lock:
            if is_seen:
                self.seen_bytes += size_bytes
                return
            self.held_bytes += size_bytes
            self.peak_bytes = max(self.peak_bytes, self.held_bytes)
