"""Events that span every stream of a GPU, whoever made the stream. PyTorch has no such call."""

import ctypes
import os

import torch

from labkit import devices


class AllStreams:
    """Make it with its device current. NVIDIA's drivers have these calls from CUDA 12.5 on."""

    def __init__(self) -> None:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        self._record, self._wait = driver.cuCtxRecordEvent, driver.cuCtxWaitEvent
        self._context = ctypes.c_void_p()
        self._finished = torch.cuda.Event(enable_timing=True)
        self._finished.record()  # PyTorch creates an event, and binds its context, on first use
        _require(driver.cuCtxGetCurrent(ctypes.byref(self._context)))
        self.join()

    def wait(self, event: torch.cuda.Event) -> None:
        """Whatever any stream is given from now on starts after `event`."""
        _require(self._wait(self._context, ctypes.c_void_p(event.cuda_event)))

    def finished(self) -> torch.cuda.Event:
        """An event after all that any stream has been given. The next call reuses it."""
        _require(self._record(self._context, ctypes.c_void_p(self._finished.cuda_event)))
        return self._finished

    def join(self) -> None:
        self.wait(self.finished())


def open_streams() -> AllStreams | None:
    try:
        return None if devices.is_rocm() else AllStreams()
    except (OSError, AttributeError, RuntimeError):
        return None


def _require(status: int) -> None:
    if status:
        torch.cuda.synchronize()  # after a fault in a kernel, this raises it in PyTorch's words
        raise RuntimeError(f"the driver refused an event, with the status {status}")
