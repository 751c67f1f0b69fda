"""Small jobs on a GPU that do not wait for the engine's kernels, which were queued before them."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor


def queues(device: torch.device) -> bool:
    """Whether the device works while the host goes on."""
    return device.type == "cuda"


@functools.cache
def of(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # or its kernel would queue behind the engine's


@contextlib.contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """For work on tensors that are ready. What the current stream is given next waits for it."""
    if device.type != "cuda":
        yield
        return
    try:
        with torch.cuda.stream(of(device)):
            yield
    finally:
        torch.cuda.current_stream(device).wait_stream(of(device))


def uploaded(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`, which from the host would first wait for all that the GPU has been given."""
    if not x.is_cpu or device.type != "cuda":
        return x.to(device)
    with aside(device):
        x = x.to(device)
    x.record_stream(torch.cuda.current_stream(device))  # or the next copy might overwrite it
    return x


class Mark:
    """The end of all that a device's current stream has been given. A CPU has done that already."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._event = device, None
        if device.type == "cuda":
            self._event = torch.cuda.Event(blocking=True)  # so that a thread that waits sleeps
            self._event.record(torch.cuda.current_stream(device))

    def beside(self) -> contextlib.AbstractContextManager[object]:
        """Work in here waits for the mark, and for nothing that was queued after it."""
        if self._event is None:
            return contextlib.nullcontext()
        of(self._device).wait_event(self._event)
        return torch.cuda.stream(of(self._device))

    def precede(self) -> None:
        """What the current stream is given next waits for the mark. The host does not."""
        if self._event is not None:
            torch.cuda.current_stream(self._device).wait_event(self._event)

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
