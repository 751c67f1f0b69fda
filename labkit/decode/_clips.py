"""Takes clips through the executor: segment by segment, tile by tile, chunk by chunk."""

import contextlib
from collections.abc import Callable, Generator
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.decode import _shapes, _tiles
from labkit.decode._buffers import list_buffers, list_pasts
from labkit.decode._execute import Pasts, Progress, execute
from labkit.decode._plan import Chunks
from labkit.decode._steps import Steps
from labkit.decode._workspace import Carve, Workspace
from labkit.memory.planner import Layout, aligned
from labkit.memory.pool import ALIGNMENT_BYTES
from labkit.ops.conv.convolver import Convolver


class Piece(NamedTuple):
    stop: int  # the latent frame after it
    frames: Tensor  # [items, colours, frames, height, width]


class Clips(NamedTuple):
    """All that a decode of clips takes but the latent."""

    steps: Steps
    conv: Convolver
    chunks: Chunks
    dtype: torch.dtype  # of the first steps
    device: torch.device
    workspace: Workspace

    def pieces(
        self,
        latent: Tensor,
        start: int,
        new: Callable[[torch.Size], Tensor],
        progress: Progress,
        around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> Generator[Piece, None, None]:
        """From the latent frame `start` on. `new` makes a piece, and its work is done `around`.

        `progress` counts latent frames, and a tile as its share of them.
        """
        chunks, (items, _, count, height, width) = self.chunks, latent.shape
        grid = _tiles.Grid(self.steps, height, width, chunks.side)
        lanes = items * len(grid)
        segments = _tiles.chunks(start, count, chunks.segment) if chunks.segment else [range(count)]
        layout = Layout([], chunks.block_bytes, chunks.block_bytes)
        with self.workspace.block(layout) as carve:
            for segment in segments:
                is_cold = segment.start == start or chunks.caches < lanes
                shape = _shapes.image_shape(self.steps, (*latent.shape[:2], 1, height, width))
                length = self.frames(segment.stop) - self.frames(segment.start)
                frames = new(torch.Size((*shape[:2], length, *shape[3:])))
                with around():
                    for index, tile in enumerate(grid):
                        lane = _Lane(self, carve, tile, latent.shape)
                        for item in range(items):
                            pasts = lane.pasts(item % chunks.caches, is_cold)
                            for done in lane.run(
                                latent[item], segment, is_cold, pasts, frames[item]
                            ):
                                before = (index * items + item) * len(segment)
                                progress(segment.start + (before + done) / lanes)
                yield Piece(segment.stop, frames)
                del frames

    def frames(self, latent_frames: int) -> int:
        return _shapes.frames(self.steps, latent_frames)


class _Lane:
    """One tile's tensors, in the block that all tiles share."""

    def __init__(self, clips: Clips, carve: Carve, tile: _tiles.Tile, shape: torch.Size) -> None:
        self._clips, self._carve, self._tile = clips, carve, tile
        self._steps = _tiles.with_queries(tile.steps, clips.chunks.queries)
        self._sides = shape[1], *shape[3:]
        self._work: dict[tuple[bool, int], tuple[Steps, list[Tensor]]] = {}

    def pasts(self, cache: int, is_cold: bool) -> Pasts:
        chunks, pasts = self._clips.chunks, {}
        offset = chunks.working_bytes + cache * chunks.cache_bytes
        for weight, past in list_pasts(self._steps, (1, *self._sides), self._clips.dtype).items():
            (pasts[weight],) = self._carve([(past.shape, past.dtype)], [offset])
            offset += aligned(past.size_bytes, ALIGNMENT_BYTES)
            if is_cold:
                pasts[weight].zero_()
        return pasts

    def run(
        self, latent: Tensor, segment: range, is_cold: bool, pasts: Pasts, frames: Tensor
    ) -> Generator[int, None, None]:
        """One item, without its batch axis. After each chunk it gives the latent frames done."""
        clips, (_, source, target) = self._clips, self._tile
        leads, before = _tiles.leads(self._steps), clips.frames(segment.start)
        if is_cold:
            first = max(0, segment.start - leads[0])
            for chunk in _tiles.chunks(first, segment.start, clips.chunks.length):
                depth = sum(segment.start - lead < chunk.stop for lead in leads)
                self._execute(latent, chunk, pasts, depth)
                yield 0
        for chunk in _tiles.chunks(segment.start, segment.stop, clips.chunks.length):
            times = slice(clips.frames(chunk.start) - before, clips.frames(chunk.stop) - before)
            into = frames[:, times, *target.slices].transpose(0, 1)
            into.copy_(self._execute(latent, chunk, pasts)[:, :, *source.slices])
            yield chunk.stop - segment.start

    def _execute(
        self, latent: Tensor, chunk: range, pasts: Pasts, depth: int | None = None
    ) -> Tensor:
        clips, kind = self._clips, (chunk.start == 0, len(chunk))
        part = latent[:, chunk.start : chunk.stop].transpose(0, 1).to(clips.device, clips.dtype)
        if kind not in self._work:
            steps = self._steps if chunk.start else _tiles.for_first_frame(self._steps)
            specs, _ = list_buffers(steps, part.shape, clips.dtype, clips.device)
            self._work[kind] = steps, self._carve(specs, clips.chunks.offsets)
        steps, buffers = self._work[kind]
        return execute(steps, clips.conv, part, buffers, pasts, depth)
