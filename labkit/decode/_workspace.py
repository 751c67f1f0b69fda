"""The block of the pool that a decode's planned buffers lie in."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from labkit.decode._buffers import Buffers
from labkit.memory._pool import Pool


class Workspace:
    """Graphs record addresses, so their block is held between calls. Any other is only lent."""

    def __init__(self, pool: Pool, device: torch.device) -> None:
        self._pool = pool
        self._on_gpu = device.type == "cuda"
        self._held: torch.UntypedStorage | None = None

    @property
    def held_bytes(self) -> int:
        return 0 if self._held is None else self._held.nbytes()

    def hold(self, buffers: Buffers) -> None:
        assert self._held is None
        self._held = self._pool._lease_block(buffers.layout, len(buffers.specs))

    def drop(self) -> None:
        """No graph that used the block may run again."""
        if self._held is not None:
            self._pool._release_block(self._held)
            self._held = None
            self._pool.trim()

    def held(self, buffers: Buffers) -> list[Tensor]:
        assert self._held is not None
        return self._pool._carve(self._held, *buffers)

    @contextlib.contextmanager
    def lent(self, buffers: Buffers) -> Iterator[list[Tensor]]:
        block = self._pool._lease_block(buffers.layout, len(buffers.specs))
        try:
            yield self._pool._carve(block, *buffers)
        finally:
            self._pool._release_block(block)
            if self._on_gpu:  # into PyTorch's cache, where the rest of a pipeline can use it
                self._pool.trim()
