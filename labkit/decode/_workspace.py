"""The block of the pool that a decode's planned buffers lie in."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from labkit.decode._buffers import Buffers
from labkit.memory.planner import Layout
from labkit.memory.pool import Pool, Spec

Carve = Callable[[Sequence[Spec], Sequence[int]], list[Tensor]]  # at these offsets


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
        self._held = self._pool._lease_block(buffers.layout)

    def drop(self) -> None:
        """No graph that used the block may run again."""
        if self._held is not None:
            block, self._held = self._held, None
            self._pool._release_block(block, trim=True)

    def held(self, buffers: Buffers) -> list[Tensor]:
        assert self._held is not None
        return self._pool._carve(self._held, buffers.specs, buffers.layout.offsets)

    @contextlib.contextmanager
    def lent(self, buffers: Buffers) -> Iterator[list[Tensor]]:
        with self.block(buffers.layout) as carve:
            yield carve(buffers.specs, buffers.layout.offsets)

    @contextlib.contextmanager
    def block(self, layout: Layout) -> Iterator[Carve]:
        block = self._pool._lease_block(layout)
        try:
            yield functools.partial(self._pool._carve, block)
        finally:
            # A GPU's goes into PyTorch's cache, where the rest of a pipeline can use it.
            self._pool._release_block(block, trim=self._on_gpu)
