"""Exact pieces of a causal decode, in space and in time.

Past attention, every op reads a bounded neighbourhood: some pixels around, and some frames before.
A piece computes that margin too, and drops it. Nothing is blended.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from labkit.decode._shapes import scale
from labkit.decode._steps import (
    Cast,
    Crop,
    FoldedAttention,
    Step,
    Steps,
    Stretch,
    ToFrames,
    Upsample,
    convolutions,
)
from labkit.ops.causal import PAST_FRAMES


class Tile(NamedTuple):
    steps: Steps
    source: Crop  # the part of their result that is right
    target: Crop  # where that goes in the image


class _Span(NamedTuple):
    """A tile along one axis."""

    crops: dict[int, range]  # by the index of the step that follows each, or for attention its own
    source: range
    target: range


class Grid:
    """Tiles of about one size, and at most `side` latent pixels a side. None gives whole frames."""

    def __init__(self, steps: Steps, height: int, width: int, side: int | None) -> None:
        self._steps = steps
        self._down, self._across = (_spans(steps, size, side or size) for size in (height, width))

    def __len__(self) -> int:
        return len(self._down) * len(self._across)

    def __iter__(self) -> Iterator[Tile]:
        return itertools.starmap(self._tile, itertools.product(self._down, self._across))

    def bounding_steps(self) -> Steps:
        """They ask for the same buffers as each tile's, and none is smaller."""

        def longest(spans: list[_Span]) -> _Span:
            crops = {i: range(max(len(span.crops[i]) for span in spans)) for i in spans[0].crops}
            return spans[0]._replace(crops=crops)

        return self._tile(longest(self._down), longest(self._across)).steps

    def _tile(self, down: _Span, across: _Span) -> Tile:
        steps: list[Step] = []
        for index, step in enumerate(self._steps):
            if index in down.crops and len(self) > 1:
                crop = Crop(down.crops[index], across.crops[index])
                steps += (
                    [step._replace(crop=crop)]
                    if isinstance(step, FoldedAttention)
                    else [crop, step]
                )
            else:
                steps.append(step)
        return Tile(
            tuple(steps), Crop(down.source, across.source), Crop(down.target, across.target)
        )


def _spans(steps: Steps, size: int, side: int) -> list[_Span]:
    count = -(-size // side)
    edges = [size * index // count for index in range(count + 1)]
    return [_span(steps, size, *pair) for pair in itertools.pairwise(edges)]


def _span(steps: Steps, size: int, first: int, end: int) -> _Span:
    """The margin is trimmed before each upsampling, so within a level all frames are alike."""
    side, level = scale(steps), 2 ** sum(isinstance(step, Upsample) for step in steps)
    patch, start, stop, needs = side // level, first * level, end * level, {}
    for index, step in reversed([*enumerate(steps)]):
        halo = sum(conv.weight.shape[-1] // 2 for conv in convolutions(step))
        start, stop = max(0, start - halo), min(size * level, stop + halo)
        if isinstance(step, Upsample):
            start, stop, level = start // 2, -(-stop // 2), level // 2
        if isinstance(step, FoldedAttention) or (
            _ends_level(step) and not _ends_level(steps[index - 1])
        ):
            needs[index] = range(start, stop)
    origin, crops = 0, {}
    for index, step in enumerate(steps):
        if index in needs:
            crops[index], origin = _shifted(needs[index], origin), needs[index].start
        origin *= 2 if isinstance(step, Upsample) else 1
    target = range(first * side, end * side)
    return _Span(crops, _shifted(target, origin * patch), target)


def _ends_level(step: Step) -> bool:
    return isinstance(step, Stretch | Cast | Upsample)


def _shifted(span: range, origin: int) -> range:
    return range(span.start - origin, span.stop - origin)


def leads(steps: Steps) -> list[int]:
    """How many latent frames early each step must start, for its successors' pasts to be right."""
    reaches, frames = [], 1
    for step in steps:
        causal = sum(conv.weight.ndim == 5 for conv in convolutions(step))
        causal += isinstance(step, ToFrames) and step.taps > 1
        reaches.append(causal * PAST_FRAMES / frames)
        frames *= 2 if isinstance(step, Stretch) else 1
    return [math.ceil(total) for total in itertools.accumulate(reversed(reaches))][::-1]


def for_first_frame(steps: Steps) -> Steps:
    return tuple(Stretch(None) if isinstance(step, Stretch) else step for step in steps)


def with_queries(steps: Steps, queries: int) -> Steps:
    return tuple(
        step._replace(queries=queries) if isinstance(step, FoldedAttention) else step
        for step in steps
    )


def chunks(start: int, stop: int, length: int) -> Iterator[range]:
    """Of latent frames. The first frame is unlike the others, so it goes alone."""
    if start == 0 < stop:
        yield range(start := 1)
    for first in range(start, stop, length):
        yield range(first, min(first + length, stop))
