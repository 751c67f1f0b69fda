"""Heaps straight from the GPU's driver, so that a replay times the pool and not PyTorch's cache."""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from labkit import devices
from labkit.memory.sources import Memory, Source, Tally, out_of_memory

_OUT_OF_MEMORY = 2  # in CUDA's numbering and in HIP's


class _Allocation:
    """torch keeps this alive for as long as the tensor that it made from it."""

    def __init__(self, address: int, size_bytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def driver_source(device: torch.device) -> Source:
    enter, allocate, free = _functions(device.index)

    def give_back(address: ctypes.c_void_p) -> None:
        with devices.current(device):
            torch.cuda.synchronize()  # kernels may still be writing to it
            enter()
            free(address)

    def source(size_bytes: int) -> Memory:
        address = ctypes.c_void_p()
        with devices.current(device):
            status = enter() or allocate(ctypes.byref(address), ctypes.c_size_t(size_bytes))
            if status == _OUT_OF_MEMORY:
                raise out_of_memory(size_bytes, "the driver has no more")
            if status or address.value is None:
                raise RuntimeError(f"the driver refused a heap, with the status {status}")
            allocation = _Allocation(address.value, size_bytes)
            weakref.finalize(allocation, give_back, address).atexit = False
            storage = torch.as_tensor(allocation, device=device).untyped_storage()
        Tally.count(storage)
        return Memory(storage)

    return source


@functools.cache
def _functions(index: int) -> tuple[Callable[[], int], Any, Any]:
    """To make the device this thread's, to allocate, and to free. Each gives a status."""
    torch.cuda.init()
    if devices.is_rocm():
        # Through torch's own library, which finds the runtime that it is linked to.
        hip = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10_hip.so"))
        return functools.partial(hip.hipSetDevice, index), hip.hipMalloc, hip.hipFree
    cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    card, context = ctypes.c_int(), ctypes.c_void_p()
    status = cuda.cuDeviceGet(ctypes.byref(card), index)
    if status := status or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), card):
        raise RuntimeError(f"the driver gave no context, with the status {status}")
    return functools.partial(cuda.cuCtxSetCurrent, context), cuda.cuMemAlloc_v2, cuda.cuMemFree_v2
