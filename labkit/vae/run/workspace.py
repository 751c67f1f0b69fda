"""The blocks of memory that a run's tensors lie in."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from labkit.memory.planner import Layout
from labkit.memory.pool import Pool, Spec
from labkit.vae.plan.memory import GPU_FIXED_BYTES, Buffers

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


@contextlib.contextmanager
def one_block(size_bytes: int, device: torch.device) -> Iterator[None]:
    """Have PyTorch's GPU allocator serve these `reserved_bytes` from one block, and give it back.

    It splits the block and joins the parts again. Left alone, it would add a block for every size
    that is larger than the last, and come to about three times the live bytes. Nothing that lasts
    may be allocated inside, since that would pin the block.
    """
    is_capturing = torch.cuda.is_current_stream_capturing()
    if not is_capturing:
        torch.cuda.empty_cache()  # what packing the weights has left would come on top
    torch.empty(max(0, size_bytes - GPU_FIXED_BYTES), dtype=torch.uint8, device=device)
    yield
    if not is_capturing:
        torch.cuda.empty_cache()  # or the next result would be carved from it
