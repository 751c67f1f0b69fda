"""Takes clips through the interpreter: segment by segment, tile by tile, chunk by chunk."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.memory.planner import aligned
from labkit.memory.pool import ALIGNMENT_BYTES
from labkit.ops.causal import History
from labkit.ops.conv.convolver import Convolver
from labkit.vae.graph.network import INPUT, Graph
from labkit.vae.graph.op import Mode, Shape, Value
from labkit.vae.graph.ops.pad import cropped
from labkit.vae.plan import program
from labkit.vae.plan.clips import alike, chunk_buffers, chunk_program, chunks
from labkit.vae.plan.planner import Chunks, Stage
from labkit.vae.plan.regions import leads
from labkit.vae.plan.tiles import Box, Grid, Tile
from labkit.vae.run.clip_source import ClipSource
from labkit.vae.run.graphs.lent import LentGraphs
from labkit.vae.run.interpreter import Progress, execute
from labkit.vae.run.workspace import Carve

# One item's frames from a start to a stop, within a box, channels-last.
_Read = Callable[[int, int, Box], Tensor]


class Piece(NamedTuple):
    stop: int  # the position after it
    frames: Tensor  # [items, channels, frames, height, width]


class Means(NamedTuple):
    """What a run works with."""

    mode: Mode
    convolver: Convolver
    carve: Carve  # cuts up its block
    graphs: LentGraphs | None


class _Cache(NamedTuple):
    """What one tile of one item keeps from chunk to chunk."""

    pasts: dict[Value, Tensor]
    histories: dict[Value, History]


class Clips:
    """One run of a plan's chunks, on a clip of this `size`. `x` is one of its frames."""

    def __init__(
        self, graph: Graph, plan: Chunks, x: Shape, size: torch.Size, means: Means
    ) -> None:
        self._total = graph.latent_frames(size[2])
        self._histories: dict[tuple[int, int], dict[Value, History]] = {}  # by stage and cache
        self._graph, self._plan, self._carve = graph, plan, means.carve
        self._offset = max(stage.working_bytes for stage in plan.stages)
        self._lanes: list[list[_Lane]] = []
        for stage in plan.stages:
            grid = Grid(stage.graph, x, stage.side)
            self._lanes.append(
                [_Lane(stage, tile, x, self._total, means, self._offset) for tile in grid]
            )
            self._offset += stage.caches * stage.cache_bytes
            x = stage.graph.shapes(x)[stage.graph.output]

    def pieces(
        self,
        source: ClipSource,
        start: int,
        new: Callable[[range], Tensor],
        progress: Progress,
        around: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> Generator[Piece, None, None]:
        """From the position `start` on. `new` makes the piece for a span of those.

        Its work is done `around`. `progress` counts positions, and a tile as its share of them.
        """
        # Only the first stage can look back at its input. So any other must see its lead go by.
        begin = max(0, start - sum(leads(stage.graph)[0] for stage in self._plan.stages[1:]))
        first, items = begin, source.size[0]
        while segment := self._segment(source, first, start):
            frames = new(segment)
            with around():
                for item in range(items):
                    for done in self._run(source, item, segment, first == begin, frames[item]):
                        progress(segment.start + len(segment) * (item + done) / items)
            if (first := segment.stop) > start and frames.shape[2]:
                yield Piece(segment.stop, frames)
            del frames

    def _segment(self, source: ClipSource, first: int, start: int) -> range:
        length = self._plan.segment
        stop = 2**62 if length is None else first + length if first else 1
        return range(
            first, source.positions(self._graph, min(stop, start) if first < start else stop)
        )

    def _run(
        self, source: ClipSource, item: int, segment: range, is_new: bool, frames: Tensor
    ) -> Iterator[float]:
        """One item's segment into `frames`. After each chunk it gives the share that is done."""
        read: _Read = lambda *where: source.frames(*where)[item].movedim(0, -1)  # noqa: E731
        for index, lanes in enumerate(self._lanes):
            stage, into = self._plan.stages[index], frames.movedim(0, -1)
            if index + 1 < len(self._lanes):
                between = self._lanes[index + 1][0].x._replace(frames=len(segment))
                (into,) = self._carve([(between.size, between.dtype)], [self._offset])
            is_cold = is_new or stage.caches < source.size[0] * len(lanes)
            for number, lane in enumerate(lanes):
                place = index, item % stage.caches
                if is_cold:
                    self._histories[place] = {
                        node.outputs[0]: History(stage.clip_frames) for node in stage.graph.spanning
                    }
                cache = _Cache(lane.pasts(place[1], is_cold), self._histories[place])
                if is_cold:
                    lane.fill_histories(read, self._plan.length, cache)
                if is_cold and not index:
                    lane.warm(read, segment.start, self._plan.length, cache)
                for done in lane.run(read, segment, self._plan.length, cache, into):
                    yield 1 if index else (number + done) / len(lanes)
            read = functools.partial(_read_between, into, segment.start)


def _read_between(x: Tensor, first: int, start: int, stop: int, box: Box) -> Tensor:
    return cropped(x[start - first : stop - first], *box)


class _Lane:
    """One tile's programs and tensors, in the block that all tiles share."""

    def __init__(
        self, stage: Stage, tile: Tile, x: Shape, total: int, means: Means, caches_offset: int
    ) -> None:
        self._total = total  # the clip's latent frames
        self._programs: dict[tuple[range, int], program.Program] = {}
        self._stage, self._tile, self.x, self._caches_offset = stage, tile, x, caches_offset
        self._mode, self._convolver, self._carve, self._graphs = means
        self._work: dict[tuple[bool, int], tuple[program.Program, list[Tensor]]] = {}

    def pasts(self, index: int, is_cold: bool) -> dict[Value, Tensor]:
        offset, found = self._caches_offset + index * self._stage.cache_bytes, {}
        for value, past in program.pasts(self._program(range(1))[0]).items():
            (found[value],) = self._carve([(past.size, past.dtype)], [offset])
            offset += aligned(past.size_bytes, ALIGNMENT_BYTES)
            if is_cold:
                found[value].zero_()
        return found

    def fill_histories(self, read: _Read, length: int, cache: _Cache) -> None:
        """Those that are of the whole clip. That takes a pass of its own, as far as their op."""
        for depth, node in enumerate(self._tile.graph.nodes, 1):
            if node.op.span == "clip":
                for span in chunks(0, self._total, length):
                    self._execute(read, span, cache, depth)
                cache.histories[node.outputs[0]].is_complete = True
                for past in cache.pasts.values():
                    past.zero_()

    def warm(self, read: _Read, start: int, length: int, cache: _Cache) -> None:
        """Builds the cache up from the frames before `start`. Each node runs only for its lead."""
        needed = leads(self._tile.graph) if start else [0]
        for span in chunks(max(0, start - needed[0]), start, length):
            due = [index for index, lead in enumerate(needed) if start - lead < span.stop]
            self._execute(read, span, cache, due[-1] + 1)

    def run(
        self, read: _Read, segment: range, length: int, cache: _Cache, into: Tensor
    ) -> Iterator[float]:
        graph, (_, _, inner, target) = self._stage.graph, self._tile
        before = graph.frames_done(segment.start, self._total)
        for span in chunks(segment.start, segment.stop, length):
            start, stop = (graph.frames_done(end, self._total) for end in (span.start, span.stop))
            origin = graph.frames(graph.output, span.start) - graph.delays[graph.output]
            result = self._result(read, span, cache)
            if start < stop:
                result = cropped(result[start - origin : stop - origin], *inner)
                cropped(into[start - before : stop - before], *target).copy_(result)
            yield (span.stop - segment.start) / len(segment)

    def _result(self, read: _Read, span: range, cache: _Cache) -> Tensor:
        if self._graphs is None:
            return self._execute(read, span, cache)[self._stage.graph.output]
        (steps, buffers), x = self._program(span), self._input(read, span)
        name = self._stage, self.x, alike(self._stage.graph, span, self._total)
        return self._graphs.execute(name, steps, x, self._convolver, buffers, *cache)

    def _execute(
        self, read: _Read, span: range, cache: _Cache, depth: int | None = None
    ) -> dict[Value, Any]:
        (steps, buffers), values = self._program(span), {INPUT: self._input(read, span)}
        device = self._mode.device
        execute(steps[:depth], values, self._convolver, device, buffers=buffers, **cache._asdict())
        return values

    def _input(self, read: _Read, span: range) -> Tensor:
        """Past the clip's end it is the last frames, which no step then reads."""
        ends = min(span.start, self._total - 1), min(span.stop, self._total)
        start, stop = (self._stage.graph.frames(INPUT, end) for end in ends)
        return read(start, stop, self._tile.source)

    def _program(self, span: range) -> tuple[program.Program, list[Tensor]]:
        if (kind := (span.start == 0, len(span))) not in self._work:
            steps = chunk_program(self._stage, self._tile, self.x, span, self._mode)
            specs = chunk_buffers(self._stage, steps)
            self._work[kind] = steps, self._carve(specs, self._stage.offsets)
        steps, buffers = self._work[kind]
        if (key := alike(self._stage.graph, span, self._total)) not in self._programs:
            self._programs[key] = program.within_clip(steps, self._tile.graph, *key)
        return self._programs[key], buffers
