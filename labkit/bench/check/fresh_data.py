"""Other contents for a case's buffers, as `Arguments.loaded` takes them."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from labkit.bench.check.arguments import Arguments
from labkit.bench.check.distance import TOLERANCES
from labkit.bench.check.state import Memory, layout

Contents = dict[Memory, Tensor]


def copied(arguments: Arguments, source: Arguments) -> Contents | None:
    """None if the source's tensors have other shapes, or its other values differ."""
    ours, theirs, contents = arguments.state, source.state, Contents()
    # What a closure holds may have grown meanwhile, as a cache does.
    for name in ours.leaves.keys() | theirs.leaves.keys():
        mine, other = ours.leaves.get(name), theirs.leaves.get(name)
        if mine is None or other is None:
            if arguments.is_given((mine or theirs.leaves[name]).node):
                return None
        elif mine.tensor is None or other.tensor is None:
            if mine.tensor is not other.tensor or mine.value != other.value:
                return None
        else:
            memory, new = ours.memory_of(mine.tensor), theirs.memory_of(other.tensor)
            assert memory is not None and new is not None
            is_alike = layout(mine.tensor) == layout(other.tensor) and len(memory.live) == len(
                new.live
            )
            if not is_alike or contents.setdefault(memory, new.wanted) is not new.wanted:
                return None
    return contents


def altered(memories: Iterable[Memory], seed: int) -> Contents:
    """The numbers moved along, and each made smaller. Integers may be indices, and stay."""
    return {
        memory: (numbers.roll(seed) * (1 - _uniform(numbers, seed) / 2))
        .to(numbers.dtype)
        .view(torch.uint8)
        for memory, numbers in _floating(memories)
    }


def nudged_by_one_rounding(memories: Iterable[Memory]) -> Contents:
    """Each number one rounding up or down."""
    contents: Contents = {}
    for memory, numbers in _floating(memories):
        is_up = _uniform(numbers, len(contents)) < 0.5
        step = numbers * torch.finfo(numbers.dtype).eps
        contents[memory] = torch.where(is_up, numbers + step, numbers - step).view(torch.uint8)
    return contents


def harmless_byte(memory: Memory) -> int:
    """Repeated, it is a small positive number in a floating-point dtype, or else an index."""
    return 0x3C if memory.dtype.is_floating_point else 0


def _uniform(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.rand(len(like), generator=generator, dtype=torch.float32, device=like.device)


def _floating(memories: Iterable[Memory]) -> Iterator[tuple[Memory, Tensor]]:
    for memory in memories:
        size = len(memory.wanted)
        if memory.dtype in TOLERANCES and size and not size % memory.dtype.itemsize:
            yield memory, memory.wanted.view(memory.dtype)
