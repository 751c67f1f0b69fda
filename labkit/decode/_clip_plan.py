"""Plans for causal VAEs: chunks of whole frames if their cache fits, and else tiles."""

import bisect
import functools
from collections import Counter
from typing import Any

import torch

from labkit import units
from labkit.decode import _footprint, _shapes, _tiles
from labkit.decode._buffers import list_buffers, list_pasts
from labkit.decode._plan import (
    MAX_BATCH,
    MAX_SHAPES,
    Chunks,
    Plan,
    Planner,
    Solvers,
    halvings,
    weight_bytes,
    why_frames,
)
from labkit.decode._steps import Steps, convolutions, latent_channels
from labkit.memory.planner import aligned, lay_out
from labkit.memory.pool import ALIGNMENT_BYTES
from labkit.ops import attention
from labkit.ops.conv.problem import Problem

CHUNKS = (1, 2, 4, 8)

# A chunk's largest tensor. On a GPU its kernels then outlast their launches. On a CPU it pays for
# reading the weights.
_CHUNK_BYTES = {"cuda": 384 * 2**20, "cpu": 64 * 2**20}
_RULE_CHUNK = 4  # at most, so that working memory is the same from five latent frames on
# A smaller tile saves next to nothing, since its margin is 14 latent pixels on every side.
_LEAST_SIDE = 4
# Building a cache up again costs about six latent frames, and a segment is held until it is whole.
_SEGMENT, _SEGMENT_SHARE = 16, 0.2
_SCORES_SHARE = 1 / 8  # of the largest tensor's elements, as attention holds several bytes of each


class ClipPlanner(Planner):
    """Shapes are [items, channels, frames, height, width]; for stills they have no frames.

    `chunk` is the user's, if any. With `streams`, frames are handed over as they are made.
    """

    _TUNABLE = ("batch", "chunk")

    def __init__(self, *arguments: Any, chunk: int | None, streams: bool = False) -> None:
        super().__init__(*arguments)
        self._chunk, self._streams = chunk, streams
        self._sized = functools.lru_cache(MAX_SHAPES)(self._size)

    def by_rule(self, shape: torch.Size, allowed_bytes: float) -> Plan | None:
        if len(shape) == 5:
            length = self._chunk or self._fastest_length(shape)
            lengths = [length] if self._chunk else list(halvings(length))
            return self._first_fit(shape, allowed_bytes, lengths)
        fastest = self._fastest_batch(shape)
        for large_weights in (True, False):
            for batch in halvings(fastest):
                if (plan := self._stills(shape, batch, large_weights)).size_bytes <= allowed_bytes:
                    return plan._replace(why=why_frames(shape[0], fastest, batch))
        return self._first_fit(shape, allowed_bytes, [1])

    def least_bytes(self, shape: torch.Size) -> int:
        sides = (None, _LEAST_SIDE)
        plans = [self._chunked(shape, self._chunk or 1, side, False) for side in sides]
        if len(shape) == 4:
            plans.append(self._stills(shape, 1, False))
        return min(plan.size_bytes for plan in plans)

    def for_one_pixel(self, plan: Plan) -> Plan:
        if plan.chunks is None:
            return super().for_one_pixel(plan)
        chunks, _ = self._sized((1, latent_channels(self._steps), 1, 1), None, plan.solvers)
        return Plan(1, 0, plan.solvers, chunks=chunks)

    def returned_shape(self, shape: torch.Size) -> torch.Size:
        if not self._streams:
            return super().returned_shape(shape)
        return super().returned_shape(torch.Size((*shape[:2], 1 + _RULE_CHUNK, *shape[3:])))

    def problems(self, shape: torch.Size, plan: Plan) -> Counter[Problem]:
        if plan.chunks is None:
            return super().problems(shape, plan)
        found: Counter[Problem] = Counter()
        for tile in [*_tiles.Grid(self._steps, shape[-2], shape[-1], plan.chunks.side)] * shape[0]:
            for chunk in _tiles.chunks(0, latent_frames(shape), plan.chunks.length):
                steps = tile.steps if chunk.start else _tiles.for_first_frame(tile.steps)
                found.update(self._problems(steps, (len(chunk), shape[1], *shape[-2:])))
        return found

    def _identity(self, shape: torch.Size) -> tuple[object, list[int]]:
        """A chunk's length suits clips of any length, and any number of them."""
        widths = [len(conv.weight) for step in self._steps for conv in convolutions(step)]
        return widths, list(shape if len(shape) == 4 else shape[-2:])

    def _wanted(self, shape: torch.Size) -> list[tuple[str, int]]:
        if len(shape) == 4:
            return [("batch", batch) for batch in halvings(min(shape[0], MAX_BATCH))]
        return [("chunk", length) for length in CHUNKS if length < shape[2]]

    def _named(self, kind: str, size: int, shape: torch.Size, allowed_bytes: float) -> Plan | None:
        if kind == "chunk" and len(shape) == 5 and not self._chunk:
            return self._first_fit(shape, allowed_bytes, [size])
        if kind != "batch" or len(shape) == 5:
            return None
        plans = (self._stills(shape, size, large_weights) for large_weights in (True, False))
        return next((plan for plan in plans if plan.size_bytes <= allowed_bytes), None)

    def _fastest_length(self, shape: torch.Size) -> int:
        largest = self._largest(self._steps, (1, shape[1], *shape[-2:]))
        most_bytes = _CHUNK_BYTES["cuda" if self.device.type == "cuda" else "cpu"]
        return max(1, min(_RULE_CHUNK, most_bytes // largest.size_bytes))

    def _first_fit(
        self, shape: torch.Size, allowed_bytes: float, lengths: list[int]
    ) -> Plan | None:
        for large_weights in (True, False):
            for length in lengths:
                plan = self._chunked(shape, length, None, large_weights, side_by_side=True)
                if plan.size_bytes <= allowed_bytes:
                    return plan._replace(why="whole frames fit")
        why = f"whole frames would take {units.size(plan.size_bytes)}"
        for spare_bytes in (_SEGMENT_SHARE * allowed_bytes, 0):
            sized = functools.partial(
                self._chunked, shape, lengths[-1], large_weights=False, spare_bytes=spare_bytes
            )
            if sized(None).size_bytes <= allowed_bytes:
                return sized(None)._replace(why=why)
            sides = range(_LEAST_SIDE, max(shape[-2:]))
            if sides and sized(sides[0]).size_bytes <= allowed_bytes:
                # The side that this finds has been seen to fit, even if sizes rise unevenly.
                end = bisect.bisect(
                    sides, allowed_bytes, 1, key=lambda side: sized(side).size_bytes
                )
                return sized(sides[end - 1])._replace(why=why)
        return None

    def _stills(self, shape: torch.Size, batch: int, large_weights: bool) -> Plan:
        part, solvers = torch.Size((batch, *shape[1:])), Solvers(large_weights)
        size_bytes = self.buffers(part).layout.size_bytes
        size_bytes += sum(self._beside_block(self._steps, part, solvers))
        return Plan(batch, size_bytes, solvers, graph=self._may_graph(shape, batch))

    def _chunked(
        self,
        shape: torch.Size,
        length: int,
        side: int | None,
        large_weights: bool,
        *,
        side_by_side: bool = False,
        spare_bytes: float = 0,
    ) -> Plan:
        """In a stream, each item has a cache `side_by_side`, or a segment has `spare_bytes`."""
        height, width = shape[-2:]
        length = max(1, min(length, latent_frames(shape) - 1))
        if side is not None and side >= max(height, width):
            side = None
        elif side is not None:  # the same grid, by its largest tile
            side = max(-(-size // -(-size // side)) for size in (height, width))
        solvers = Solvers(large_weights)
        chunks, size_bytes = self._sized((length, shape[1], height, width), side, solvers)
        if self._streams and side is None and (side_by_side or shape[0] == 1):
            chunks = chunks._replace(segment=length, caches=shape[0])
        elif self._streams:
            # In fp32, which the image's dtype is at most.
            frame = _shapes.image_shape(self._steps, (*shape[:2], 1, height, width))
            frame_bytes = 4 * frame.numel() * _shapes.stretch(self._steps)
            more = int(min(max(0, _SEGMENT - length), spare_bytes // frame_bytes))
            chunks = chunks._replace(segment=length + more)
            size_bytes += more * frame_bytes
        tile = side and side * _shapes.scale(self._steps)
        return Plan(1, size_bytes + chunks.block_bytes, solvers, chunks=chunks, tile=tile)

    def _size(
        self, part: tuple[int, int, int, int], side: int | None, solvers: Solvers
    ) -> tuple[Chunks, int]:
        """For one item, and what it needs beside its block."""
        frames, _, height, width = part
        dtype, pixels = self.precision.first_dtype, height * width
        steps = _tiles.Grid(self._steps, height, width, side).bounding_steps()
        most_scores = _SCORES_SHARE * self._largest(steps, part).shape.numel()
        queries = attention.chunk_queries(frames, pixels, self.device, most_scores)
        steps = _tiles.with_queries(steps, queries)
        layout = lay_out(list_buffers(steps, part, dtype, self.device)[1], ALIGNMENT_BYTES)
        pasts = list_pasts(steps, part, dtype).values()
        cache_bytes = sum(aligned(past.size_bytes, ALIGNMENT_BYTES) for past in pasts)
        packed_bytes, temporary_bytes = self._beside_block(steps, part, solvers)
        sizes = tuple(layout.offsets), layout.size_bytes, cache_bytes, temporary_bytes
        return Chunks(frames, side, None, 1, queries, *sizes), packed_bytes + temporary_bytes

    def _beside_block(
        self, steps: Steps, part: tuple[int, ...], solvers: Solvers
    ) -> tuple[int, int]:
        """The solvers' larger weights, and the temporaries."""
        solved = self._solved(steps, part, solvers)
        dtype = self.precision.first_dtype
        live_bytes = _footprint.chunk_bytes(steps, part, dtype, solved, self.device)
        return weight_bytes(solved), _footprint.reserved_bytes(live_bytes, self.device)

    def _largest(self, steps: Steps, part: tuple[int, ...]) -> _shapes.Activation:
        pairs = _shapes.activations(steps, part, self.precision.first_dtype)
        return max((y for _, y in pairs), key=lambda y: y.size_bytes)


def latent_frames(shape: torch.Size) -> int:
    return shape[2] if len(shape) == 5 else 1
