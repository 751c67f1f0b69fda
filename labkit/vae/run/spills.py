"""Moves the strips of a tensor that is kept on the host, beside the kernels if there is room.

A staged strip passes through a buffer on the device. A stream of its own fills that buffer while
the strip before is computed, or drains it while the next one is.
"""

import functools
from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor

from labkit.memory.pinned import PinnedBlock
from labkit.vae.plan.schedule import Schedule


class HostMemory:
    """Where an engine spills to. Pinning is slow, so a pinned block is kept between calls."""

    def __init__(self, device: torch.device, *, may_pin: bool) -> None:
        self._device, self.may_pin = device, may_pin and device.type == "cuda"
        self.block: PinnedBlock | None = None

    def lacks(self, schedule: Schedule) -> bool:
        """Whether it counts on more pinned memory than there is."""
        pinned_bytes = 0 if self.block is None else len(self.block.memory)
        return schedule.is_pinned and schedule.host_bytes > pinned_bytes

    def pin(self, size_bytes: int) -> bool:
        """In place of any earlier block. Once the system has refused, it is not asked again."""
        self.unpin()
        try:
            self.block = PinnedBlock(size_bytes, self._device) if self.may_pin else None
        except OSError:
            self.may_pin = False
        return self.may_pin

    def unpin(self) -> None:
        if self.block is not None:
            self.block.close()
            self.block = None

    def memory(self, schedule: Schedule) -> Tensor:
        if self.block is not None and len(self.block.memory) >= schedule.host_bytes:
            return self.block.memory
        return torch.empty(schedule.host_bytes, dtype=torch.uint8, device="cpu")


class _Transfer:
    """`spans` are the rows of `host` that each strip moves, in order. `close` it in any case."""

    def __init__(
        self, host: Tensor, spans: Iterable[range], device: torch.device, *, is_staged: bool
    ) -> None:
        self._host, self._spans = host, deque(spans)
        self._staging: Tensor | None = None
        self._stream: torch.cuda.Stream | None = None
        if is_staged:
            size = (1, max(map(len, self._spans)), *host.shape[2:])
            self._staging = torch.empty(size, dtype=host.dtype, device=device)
        if is_staged and device.type == "cuda":
            self._kernels = torch.cuda.current_stream(device)
            is_capturing = torch.cuda.is_current_stream_capturing()
            self._stream = _stream(device, isinstance(self, Reader), is_capturing)
            self._stream.wait_stream(self._kernels)  # which also has it join any capture
        self._moved: torch.cuda.Event | None = None

    def close(self) -> None:
        """Later work on the caller's stream comes after these copies, and may take their memory."""
        if self._stream is not None:
            self._kernels.wait_stream(self._stream)

    def _move(self, strip: Tensor, rows: range) -> None:
        raise NotImplementedError

    def _move_beside(self, strip: Tensor, rows: range) -> None:
        """After the kernels so far, and beside those that follow."""
        if self._stream is None:
            return self._move(strip, rows)
        self._stream.wait_stream(self._kernels)
        with self._stream:
            self._move(strip, rows)
        self._moved = self._stream.record_event()

    def _wait(self) -> None:
        if self._moved is not None:
            self._kernels.wait_event(self._moved)
            self._moved = None


class Reader(_Transfer):
    def prefetch(self) -> None:
        """Call it once, before the first `read`."""
        if self._staging is not None and self._spans:
            self._move_beside(self._staging, self._spans[0])

    def read(self, out: Tensor) -> None:
        rows = self._spans.popleft()
        if self._staging is None:
            return self._move(out, rows)
        self._wait()
        out.copy_(self._staging[:, : len(rows)])
        self.prefetch()

    def _move(self, strip: Tensor, rows: range) -> None:
        """Circular padding reads rows past the ends, which come from the opposite side."""
        done, height = 0, self._host.shape[1]
        while done < len(rows):
            part = self._host[:, (rows.start + done) % height :][:, : len(rows) - done]
            strip[:, done : done + part.shape[1]].copy_(part, non_blocking=True)
            done += part.shape[1]


class Writer(_Transfer):
    def write(self, x: Tensor) -> None:
        rows = self._spans.popleft()
        if self._staging is None:
            return self._move(x, rows)
        self._wait()
        self._move_beside(self._staging[:, : len(rows)].copy_(x), rows)

    def _move(self, strip: Tensor, rows: range) -> None:
        self._host[:, rows.start : rows.stop].copy_(strip, non_blocking=True)


@functools.cache
def _stream(device: torch.device, reads: bool, is_capturing: bool) -> torch.cuda.Stream:
    """One each way, since the bus moves both at once.

    A capture has its own, or it would record another thread's copies too. Streams come from a
    small pool for each priority, and other code seldom draws from this one.
    """
    return torch.cuda.Stream(device, priority=-2)
