"""Plans for a graph with a past: chunks of whole frames if their cache fits, and else tiles."""

import bisect
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from labkit import units
from labkit.memory.planner import aligned
from labkit.memory.pool import ALIGNMENT_BYTES, Spec
from labkit.vae.graph.network import INPUT, Graph
from labkit.vae.graph.op import Mode, Shape
from labkit.vae.plan import memory, tiles
from labkit.vae.plan.planner import MAX_SHAPES, Chunks, Plan, Planner, Stage, halvings
from labkit.vae.plan.program import Program, pasts, program, within_clip

CHUNKS = (1, 2, 4, 8)
ENDLESS_FRAMES = 2**20  # stands for the length of a clip that is still being read
_USUAL_LATENT_FRAMES = 32  # the history that such a clip is planned for

# A chunk's largest tensor. On a GPU its kernels then outlast their launches. On a CPU it pays for
# reading the weights.
_CHUNK_BYTES = {"cuda": 384 * 2**20, "cpu": 64 * 2**20}
_RULE_CHUNK = 4  # at most, so that working memory is the same from five latent frames on
# Where a latent frame stands for more frames than this, the coarsest layers have so few pixels that
# a GPU mostly reads their weights. Those chunks are up to twice as long, and thrice as large.
_USUAL_STRETCH, _LONGER, _LARGER = 4, 2, 3
# Every chunk reads all the weights, so its largest tensor may also be this share of their size.
_WEIGHTS_SHARE = 2 / 3
# Winograd gains less than the launches of much shorter chunks would cost.
_MOST_SHORTENING = 4
# A smaller tile saves next to nothing, since its halo is over ten latent pixels on every side.
_LEAST_SIDE = 4
# Building a cache up again costs six to ten latent frames, and a segment is held until it is whole.
_SEGMENT, _SEGMENT_SHARE = 16, 0.2
# Of the memory. If Winograd took more, the halos of the smaller tiles would cost all that it saves.
_LARGE_WEIGHTS_SHARE = 0.25
_SCRATCH_SHARE = 1 / 8  # of the largest tensor's elements, as attention holds several bytes of each


class ClipPlanner(Planner):
    """Sizes are [items, channels, frames, height, width].

    `chunk` is the user's, if any. With `streams`, frames are handed over as they are made.
    """

    def __init__(self, *arguments: Any, chunk: int | None, streams: bool = False) -> None:
        super().__init__(*arguments)
        self._chunk, self._streams = chunk, streams
        self._whole = self._policy.fuse(self.graph)
        self._graphs: dict[tuple[bool, bool], list[Graph]] = {}
        self._sized: dict[object, tuple[Chunks, int]] = {}

    def by_rule(self, size: torch.Size, allowed_bytes: float) -> Plan | None:
        lengths = [self._chunk] if self._chunk else list(halvings(self._fastest_length(size)))
        return self._first_fit(size, allowed_bytes, lengths)

    def least_bytes(self, size: torch.Size) -> int:
        sides = (None, _LEAST_SIDE)
        return min(self._chunked(size, self._chunk or 1, side, False).size_bytes for side in sides)

    def returned_size(self, size: torch.Size) -> torch.Size:
        if self._streams:
            size = torch.Size((*size[:2], self.graph.frames(INPUT, 1 + self._limits[0]), *size[3:]))
        return super().returned_size(size)

    def programs(self, size: torch.Size, plan: Plan) -> Iterator[tuple[Program, int]]:
        assert plan.chunks is not None
        total, x = self.graph.latent_frames(size[2]), self.shape(1, *size[3:])
        spans = chunks(0, total + self.graph.lag, plan.chunks.length)
        kinds = Counter(alike(self.graph, span, total) for span in spans)
        for stage in plan.chunks.stages:
            for tile in tiles.Grid(stage.graph, x, stage.side):
                for (span, frames), count in kinds.items():
                    steps = chunk_program(stage, tile, x, span, self.mode)
                    yield within_clip(steps, tile.graph, span, frames), count * size[0]
            x = stage.graph.shapes(x)[stage.graph.output]

    def named(self, kind: str, number: int, size: torch.Size, allowed_bytes: float) -> Plan | None:
        is_open = kind == "chunk" and not self._chunk
        return self._first_fit(size, allowed_bytes, [number]) if is_open else None

    def _worth_timing(self, size: torch.Size) -> list[tuple[str, int]]:
        return [("chunk", n) for n in CHUNKS if n < self.graph.latent_frames(size[2])]

    def _fastest_length(self, size: torch.Size) -> int:
        x = self.shape(self.graph.stretches[INPUT], *size[3:])
        most, most_bytes = self._limits
        return max(1, min(most, most_bytes // _largest(self._whole, x).size_bytes))

    @functools.cached_property
    def _limits(self) -> tuple[int, int]:
        """Of the rule's chunks: their latent frames, and the bytes of their largest tensor."""
        most_bytes = _CHUNK_BYTES[self.device.type]
        if self.device.type != "cuda":
            return _RULE_CHUNK, most_bytes
        if max(self.graph.stretches.values()) > _USUAL_STRETCH:
            return _LONGER * _RULE_CHUNK, _LARGER * most_bytes
        weight_bytes = sum(weight.nbytes for weight in self.graph.flattened()[1])
        return _RULE_CHUNK, max(most_bytes, int(_WEIGHTS_SHARE * weight_bytes))

    def _first_fit(self, size: torch.Size, allowed_bytes: float, lengths: list[int]) -> Plan | None:
        long_enough = [length for length in lengths if _MOST_SHORTENING * length >= lengths[0]]
        for large_weights in (True, False):
            for length in long_enough if large_weights else lengths:
                plan = self._chunked(size, length, None, large_weights, side_by_side=True)
                if plan.size_bytes <= allowed_bytes:
                    return self._replayed(plan, allowed_bytes)._replace(why="whole frames fit")
        why = f"whole frames would take {units.size(plan.size_bytes)}"
        sides = range(_LEAST_SIDE, max(size[3:]) // self.graph.scales[INPUT])
        for spare_bytes in (_SEGMENT_SHARE * allowed_bytes, 0):
            sized = functools.partial(self._chunked, size, lengths[-1], spare_bytes=spare_bytes)
            if (whole := sized(None, False)).size_bytes <= allowed_bytes:
                return whole._replace(why=why)
            added_bytes = sized(None, True).size_bytes - whole.size_bytes
            is_small = 0 < added_bytes <= _LARGE_WEIGHTS_SHARE * allowed_bytes
            for large_weights in (True, False) if is_small else (False,):
                tiled = functools.partial(sized, large_weights=large_weights)
                if found := _largest_fit(tiled, sides, allowed_bytes):
                    return found._replace(why=why)
        return None

    def _replayed(self, plan: Plan, allowed_bytes: float) -> Plan:
        """If it may be. A CUDA graph has temporaries of its own, which it keeps between calls."""
        assert plan.chunks is not None
        size_bytes = plan.size_bytes + plan.chunks.temporary_bytes
        has_room = self._budget_bytes is None and size_bytes <= allowed_bytes
        if has_room and self.device.type == "cuda":
            return plan._replace(graph=True, size_bytes=size_bytes)
        return plan

    def _chunked(
        self,
        size: torch.Size,
        length: int,
        side: int | None,
        large_weights: bool,
        *,
        side_by_side: bool = False,
        spare_bytes: float = 0,
    ) -> Plan:
        """In a stream, each item has a cache `side_by_side`, or a segment has `spare_bytes`."""
        graph, items = self.graph, size[0]
        length = max(1, min(length, graph.latent_frames(size[2]) - 1))
        latent_sides = [max(1, each // graph.scales[INPUT]) for each in size[3:]]
        if side is not None and side >= max(latent_sides):
            side = None
        elif side is not None:  # the same grid, by its largest tile
            side = max(-(-each // -(-each // side)) for each in latent_sides)
        total = graph.latent_frames(size[2]) if graph.spanning else 1
        total = _USUAL_LATENT_FRAMES if graph.spanning and size[2] == ENDLESS_FRAMES else total
        if (key := (length, size[3:], side, large_weights, total)) not in self._sized:
            if len(self._sized) == MAX_SHAPES:
                self._sized.clear()
            self._sized[key] = self._size(*key)
        found, size_bytes = self._sized[key]
        first, *others = found.stages
        if others and _needs_whole_clip(graph):  # so the last stage waits for all of the first
            between_bytes = aligned(total * found.between_bytes, ALIGNMENT_BYTES)
            found = found._replace(between_bytes=between_bytes)
        elif self._streams and side is None and (side_by_side or items == 1):
            found = found._replace(segment=length, stages=(first._replace(caches=items),))
        elif self._streams or others:
            piece_bytes = 0
            if self._streams:  # in fp32, which the result's dtype is at most
                frame = graph.output_size((*size[:2], 1, *size[3:]))
                piece_bytes = 4 * frame.numel() * graph.stretches[graph.output]
                others = [stage._replace(caches=items) for stage in others]
            more = min(_SEGMENT - length, spare_bytes // (piece_bytes + found.between_bytes))
            segment = length + max(0, int(more))
            size_bytes += (segment - length) * piece_bytes
            between_bytes = aligned(segment * found.between_bytes, ALIGNMENT_BYTES)
            found = Chunks(length, (first, *others), found.temporary_bytes, segment, between_bytes)
        size_bytes += sum(stage.caches * stage.history_bytes for stage in found.stages)
        tile = side and side * max(graph.scales.values())
        return Plan(1, size_bytes + found.block_bytes, large_weights, chunks=found, tile=tile)

    def _stage_graphs(self, is_tiled: bool, large_weights: bool) -> list[Graph]:
        """Only the first stage is tiled."""
        if (key := (is_tiled, large_weights)) not in self._graphs:
            if large_weights:
                found = list(map(self.with_prologues, self._stage_graphs(is_tiled, False)))
            elif (is_tiled or _needs_whole_clip(self.graph)) and (
                parts := tiles.split_before_barrier(self.graph)
            ):
                found = list(map(self._policy.fuse, parts))
            else:
                found = [self._whole]
            self._graphs[key] = found
        return self._graphs[key]

    def _size(
        self, length: int, sides: torch.Size, side: int | None, large_weights: bool, total: int
    ) -> tuple[Chunks, int]:
        """For one item and a segment of one latent frame; and what comes beside the block."""
        footprint, x = self._footprints[large_weights], self.shape(1, *sides)
        stages: list[Stage] = []
        scratch_bytes, weight_bytes, between_bytes = 0.0, 0, 0
        for graph in self._stage_graphs(side is not None, large_weights):
            between_bytes = x.size_bytes if stages else 0
            tile = tiles.Grid(graph, x, None if stages else side).largest()
            chunk = x._replace(frames=graph.stretches[INPUT], **_sides(tile))
            scratch_elements = math.ceil(_SCRATCH_SHARE * _largest(tile.graph, chunk).elements)
            stage = Stage(graph, None if stages else side, scratch_elements, (), (), 0, 0, total)
            steps = chunk_program(stage, tile, x, range(1, 1 + length), self.mode)
            if not pasts(steps):  # then it is a graph for single frames, which are all first
                steps = chunk_program(stage, tile, x, range(1), self.mode)
            specs, layout = memory.plan_buffers(steps)
            places = tuple(layout.offsets), tuple(map(memory.spec_bytes, specs))
            cache_bytes = sum(aligned(p.size_bytes, ALIGNMENT_BYTES) for p in pasts(steps).values())
            shapes = tile.graph.shapes(x._replace(**_sides(tile)))
            history_bytes = total * sum(shapes[n.inputs[1]].size_bytes for n in tile.graph.spanning)
            sizes = layout.size_bytes, cache_bytes, total, history_bytes
            stages.append(Stage(*stage[:3], *places, *sizes))
            scratch_bytes = max(scratch_bytes, footprint.scratch_bytes(steps))
            weight_bytes += footprint.weight_bytes(steps)
            x = graph.shapes(x)[graph.output]
        temporary_bytes = memory.reserved_bytes(scratch_bytes, self.device)
        found = Chunks(length, tuple(stages), temporary_bytes, None, between_bytes)
        return found, weight_bytes + temporary_bytes


def _largest_fit(tiled: Callable[[int], Plan], sides: range, allowed_bytes: float) -> Plan | None:
    if not sides or tiled(sides[0]).size_bytes > allowed_bytes:
        return None
    # The side that this finds has been seen to fit, even if sizes rise unevenly.
    end = bisect.bisect(sides, allowed_bytes, 1, key=lambda side: tiled(side).size_bytes)
    return tiled(sides[end - 1])


def chunk_program(stage: Stage, tile: tiles.Tile, x: Shape, span: range, mode: Mode) -> Program:
    """For these latent frames. `x` is a frame of the stage's input."""
    frames = len(span) * stage.graph.stretches[INPUT] if span.start else 1
    mode = mode._replace(is_first=not span.start, scratch_elements=stage.scratch_elements)
    mode = mode._replace(clip_frames=stage.clip_frames)
    return program(tile.graph, x._replace(frames=frames, **_sides(tile)), mode, pooled=True)


def alike(graph: Graph, span: range, latent_frames: int) -> tuple[range, int]:
    """The first chunk that has the same program, and the length of a clip for it.

    Only chunks that hold an end of the clip in some tensor have one of their own.
    """
    if span.stop > latent_frames:
        return span, latent_frames
    start = min(span.start, graph.lag + 1)
    return range(start, start + len(span)), ENDLESS_FRAMES


def chunk_buffers(stage: Stage, steps: Program) -> list[Spec]:
    """Those of a chunk's program. One that outgrew its place would overwrite another."""
    specs = memory.buffer_specs(steps)
    if any(map(operator.gt, map(memory.spec_bytes, specs), stage.sizes_bytes)):
        raise AssertionError("a buffer of a smaller chunk is larger than planned")
    return specs


def chunks(start: int, stop: int, length: int) -> Iterator[range]:
    """Of positions. The first frame is unlike the others, so it goes alone."""
    if start == 0 < stop:
        yield range(start := 1)
    for first in range(start, stop, length):
        yield range(first, min(first + length, stop))


def _needs_whole_clip(graph: Graph) -> bool:
    return any(node.op.span == "clip" for node in graph.spanning)


def _sides(tile: tiles.Tile) -> dict[str, Any]:
    return {"height": len(tile.source[0]), "width": len(tile.source[1])}


def _largest(graph: Graph, x: Shape) -> Shape:
    shapes = graph.shapes(x, is_first=False)
    return max((shapes[node.outputs[0]] for node in graph.nodes), key=lambda y: y.size_bytes)
