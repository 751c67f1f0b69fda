"""An allocation trace, from a minimalloc CSV or a GPGMM capture."""

from dataclasses import dataclass, field

from labkit.errors import InputError
from labkit.memory.planner import Buffer, Layout, lay_out

_MAX_ALLOCATIONS = 1_000_000
_MAX_SIZE_BYTES = 2**42  # so that the sum of all fits the planner's integers


@dataclass
class Trace:
    buffers: list[Buffer]
    kinds: list[int]  # buffers of different kinds may not share a heap
    alignment: int = 1
    warnings: list[str] = field(default_factory=list)
    recorded_heaps: tuple[int, int] | None = None  # how many its own allocator made, and their peak

    def layouts(self) -> list[Layout]:
        """One for each kind."""
        by_kind: dict[int, list[Buffer]] = {}
        for buffer, kind in zip(self.buffers, self.kinds, strict=True):
            by_kind.setdefault(kind, []).append(buffer)
        return [lay_out(buffers, self.alignment) for buffers in by_kind.values()]


def check_count(allocations: int) -> None:
    if allocations > _MAX_ALLOCATIONS:
        raise InputError(f"it has more than the limit of {_MAX_ALLOCATIONS:,} allocations")


def check_size(size_bytes: int) -> None:
    if not 0 <= size_bytes <= _MAX_SIZE_BYTES:
        raise InputError(f"a size is from 0 to {_MAX_SIZE_BYTES} bytes, not {size_bytes}")
