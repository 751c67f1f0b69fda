"""`labkit.Pool`: tensors, threads and streams. `heaps` decides where the bytes come from."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit import devices, fork
from labkit.errors import InputError, switch
from labkit.memory import background
from labkit.memory.blocks import Heap
from labkit.memory.heaps import Heaps, Policy
from labkit.memory.planner import Layout, aligned
from labkit.memory.sources import default_source, out_of_memory

ALIGNMENT_BYTES = 512  # as PyTorch's GPU allocator, on which its kernels and libraries rely

_INTEGERS = (int, np.integer)
_RELEASE_WAIT_S = 0.5
_MAX_BYTES = 2**62  # more would overflow before it could fail
# UntypedStorage's wrapper of it takes twice as long as the work.
_slice = vars(torch._C.StorageBase)["__getitem__"]

Spec = tuple[Sequence[int], torch.dtype]


class _Lease(weakref.ref[torch.UntypedStorage]):
    """A block in use. It refers to its tensors' storage, and so learns when the last has gone."""

    __slots__ = ("block_bytes", "ended", "heap", "key", "live_bytes", "start")
    ended: bool
    key: int
    heap: Heap
    start: int
    block_bytes: int
    live_bytes: int


class Pool:
    """An allocator that cuts tensors out of a few large, reused blocks of memory, called heaps.

    Threads may share a pool. Do not call it while a CUDA graph is being captured. Each option fixes
    a weakness of a naive pool, and can be switched off to measure its effect.

    Args:
        device: The device to allocate on, such as "cpu", "cuda:1" or a `torch.device`. None means
            the current GPU if there is one, and otherwise the CPU.
        size_check: If True, a request that is too large for a heap gets memory of its own at once,
            without a search of the heaps.
        prefetch: If True, a background thread allocates the next heap before it is needed.
        grow: If True, heaps start at 2 MiB and get larger with demand, and a heap that is idle for
            five seconds is freed. If False, heaps are 4 MiB and are kept.

    Example:
        >>> pool = labkit.Pool("cpu")
        >>> x = pool.empty((8, 512, 512), torch.float16)
        >>> pool.release(x)  # or just drop it
    """

    def __init__(
        self,
        device: devices.DeviceLike = None,
        *,
        size_check: bool = True,
        prefetch: bool = True,
        grow: bool = True,
    ) -> None:
        policy = Policy(
            switch("size_check", size_check), switch("prefetch", prefetch), switch("grow", grow)
        )
        self._device = devices.resolve(device)
        self._gpu: int | None = self._device.index
        self._heaps = Heaps(self._device, policy, default_source(self._device))
        self._lock = threading.Lock()
        self._leases: dict[int, _Lease] = {}  # by the id of the storage
        # A tensor can go at any moment, even while this thread holds the lock. So it only queues.
        self._dropped: deque[_Lease] = deque()
        self._blanks: dict[torch.dtype, Tensor] = {}
        self._requests = self._live_bytes = self._peak_live_bytes = 0
        self._fragmentation = 0.0
        self._needs_sweeping = grow
        fork.in_child(self, Pool._start_afresh)

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """Allocate a tensor from the pool, as `torch.empty` does from PyTorch's allocator.

        Args:
            shape: The tensor's shape, as a sequence of integers or as one integer.
            dtype: The tensor's dtype. None means PyTorch's default dtype.

        Returns:
            A contiguous, uninitialized tensor for use on the current stream. Its storage cannot
            grow. Its memory returns to the pool when the tensor and all its views are gone.

        Raises:
            torch.OutOfMemoryError: If there is not enough memory. The pool stays usable.
        """
        size, blank = _checked_size(shape), self._blank(dtype)
        size_bytes = math.prod(size) * blank.itemsize
        if size_bytes > _MAX_BYTES:
            raise out_of_memory(size_bytes, "no device has that much")
        with self._lock:
            storage = self._lease(size_bytes, size_bytes, whole=False)
        # Not a view of the heap: all its tensors would share a version, and upset autograd.
        if len(size) == 1:  # parsing a shape is a fifth of the call
            return blank.data.set_(storage)
        return blank.data.set_(storage, 0, size)  # type: ignore[call-overload]

    def release(self, tensor: Tensor) -> None:
        """Return a tensor's memory to the pool now, without waiting for the tensor to be dropped.

        Neither the tensor nor its views may be used afterwards. If another CUDA stream used the
        tensor last, call this under that stream.

        Args:
            tensor: A whole tensor from this pool's `empty`.

        Raises:
            ValueError: If the tensor is not from this pool, was released already, or is only a part
                of one.
        """
        if not isinstance(tensor, Tensor):
            raise InputError(f"release takes a tensor, not {type(tensor).__name__}")
        storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
        with self._lock:
            lease = self._leases.get(id(storage))
            if lease is None or lease() is not storage:
                raise InputError("this tensor is not from this pool, or was released already")
            if tensor.nbytes < lease.live_bytes:
                raise InputError("this is only a part of a tensor from this pool: give all of it")
            if not lease.ended:  # as it is, if it was made before a fork
                self._heaps.follow(lease.heap, self._stream())
            self._end(lease)

    def trim(self) -> None:
        """Free every heap that holds no tensor. On a GPU, it goes back to PyTorch's allocator."""
        with self._lock:
            self._end_dropped()
            self._heaps.trim()

    def stats(self) -> dict[str, Any]:
        """Return statistics about the pool's use so far.

        Returns:
            A dict with these keys.

            - `requests` is the number of allocations, and `hit_rate` is the fraction of them that
              did not wait for new memory.
            - `live_bytes` is what the pool's tensors hold now, and `peak_live_bytes` is the most
              that they have held.
            - `reserved_bytes` is the size of all heaps now, and `peak_reserved_bytes` is the
              largest that it has been.
            - `efficiency` is `peak_live_bytes` divided by `peak_reserved_bytes`.
            - `fragmentation` is the fraction of the reserved bytes that was free but lay in heaps
              that were in use, at the peak of live bytes.
            - `heaps_created` is the number of heaps that have been allocated.
        """
        with self._lock:
            self._end_dropped()
            heaps, requests = self._heaps, self._requests
            return {
                "hit_rate": (requests - heaps.waits) / (requests or 1),
                "efficiency": self._peak_live_bytes / (heaps.peak_reserved_bytes or 1),
                "fragmentation": self._fragmentation,
                "requests": requests,
                "heaps_created": heaps.created,
                "live_bytes": self._live_bytes,
                "reserved_bytes": heaps.reserved_bytes,
                "peak_live_bytes": self._peak_live_bytes,
                "peak_reserved_bytes": heaps.peak_reserved_bytes,
            }

    def __repr__(self) -> str:
        return f"<Pool on {self._device}: {self._live_bytes} of {self._heaps.reserved_bytes} bytes>"

    def _start_afresh(self) -> None:
        """In a forked child, where another thread may have left the heaps half changed."""
        policy = self._heaps._policy
        self._heaps = Heaps(self._device, policy, self._heaps.source)
        self._lock, self._needs_sweeping = threading.Lock(), policy.grow
        self._requests = self._live_bytes = self._peak_live_bytes = 0
        for lease in [*self._leases.values(), *self._dropped]:
            lease.ended = True

    def _lease_block(self, layout: Layout) -> torch.UntypedStorage:
        """For a plan's buffers. As with a tensor, dropping it releases it too."""
        with self._lock:
            return self._lease(layout.size_bytes, layout.peak_live_bytes, whole=True)

    def _release_block(self, block: torch.UntypedStorage, *, trim: bool = False) -> None:
        """The collector may close an abandoned stream while this very thread holds the lock."""
        self._dropped.append(self._leases[id(block)])
        if self._lock.acquire(timeout=_RELEASE_WAIT_S):
            try:
                self._end_dropped()
                if trim:
                    self._heaps.trim()
            finally:
                self._lock.release()

    def _carve(
        self, block: torch.UntypedStorage, specs: Sequence[Spec], offsets: Sequence[int]
    ) -> list[Tensor]:
        """A tensor for each spec. Those with disjoint lifetimes may share bytes."""
        tensors = []
        for (shape, dtype), start in zip(specs, offsets, strict=True):
            part = _slice(block, slice(start, start + math.prod(shape) * dtype.itemsize))
            tensors.append(self._blank(dtype).data.set_(part, 0, shape))  # type: ignore[call-overload]
        return tensors

    def _idle_bytes(self) -> int:
        with self._lock:
            return self._heaps.reserved_bytes - self._heaps.busy_bytes

    def _lease(self, size_bytes: int, live_bytes: int, *, whole: bool) -> torch.UntypedStorage:
        if self._needs_sweeping:  # not before, so that an unused pool starts no thread
            self._needs_sweeping = False
            background.every_second(self._sweep)
        if self._dropped:
            self._end_dropped()
        heaps, block_bytes = self._heaps, aligned(size_bytes or 1, ALIGNMENT_BYTES)
        heap, start = heaps.take(block_bytes, self._stream(), whole)
        storage = _slice(heap.memory.storage, slice(start, start + size_bytes))
        lease = _Lease(storage, self._dropped.append)
        lease.key, lease.heap, lease.start = id(storage), heap, start
        lease.block_bytes, lease.live_bytes, lease.ended = block_bytes, live_bytes, False
        self._leases[lease.key] = lease
        self._requests += 1
        self._live_bytes += live_bytes
        if self._live_bytes >= self._peak_live_bytes:
            self._peak_live_bytes = self._live_bytes
            self._fragmentation = (heaps.busy_bytes - self._live_bytes) / heaps.reserved_bytes
        return storage

    def _end(self, lease: _Lease) -> None:
        if lease.ended:  # released, and then dropped
            return
        lease.ended = True
        if self._leases.get(lease.key) is lease:  # a new storage may have a dropped one's id
            del self._leases[lease.key]
        self._live_bytes -= lease.live_bytes
        self._heaps.give(lease.heap, lease.start, lease.block_bytes)

    def _end_dropped(self) -> None:
        while self._dropped:
            self._end(self._dropped.popleft())

    def _sweep(self) -> None:
        if self._lock.acquire(blocking=False):  # its holder may be waiting for this very thread
            try:
                self._end_dropped()
                self._heaps.expire()
            finally:
                self._lock.release()

    def _stream(self) -> int:
        # torch.cuda.current_stream() would take as long as all the rest of a hit.
        return 0 if self._gpu is None else torch._C._cuda_getCurrentRawStream(self._gpu)

    def _blank(self, dtype: torch.dtype | None) -> Tensor:
        if type(dtype) is torch.dtype and dtype in self._blanks:
            return self._blanks[dtype]
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if not isinstance(dtype, torch.dtype):
            raise InputError(f"dtype is a torch.dtype such as torch.float32, not {dtype!r}")
        if dtype not in self._blanks:
            with torch.inference_mode(False):
                self._blanks[dtype] = torch.empty(0, dtype=dtype, device=self._device)
        return self._blanks[dtype]


def _checked_size(shape: Any) -> Sequence[int]:
    if type(shape) is int and 0 <= shape < _MAX_BYTES:
        return (shape,)
    try:
        size = torch.Size((int(shape),) if isinstance(shape, _INTEGERS) else shape)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"a shape is a sequence of whole numbers, not {shape!r}") from None
    if size and min(size) < 0:
        raise InputError(f"a shape has no negative sizes, unlike {list(size)}")
    return size
