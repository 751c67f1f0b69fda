"""A sweep: part of a graph, run on strips of full rows from top to bottom.

Each tensor carries its last rows over to the next strip. So no row is computed twice, and each op
trails the one before it by its halo.
"""

import functools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from labkit.vae.graph.network import Graph, Node, Shapes
from labkit.vae.graph.op import HEIGHT, Call, Mode, Op, Shape, Value, Window
from labkit.vae.graph.ops.elementwise import Copy
from labkit.vae.plan import program
from labkit.vae.plan.program import Program, Rows
from labkit.vae.plan.regions import Spans, clipped, regions, shifted

_SCRATCH_SHARE = 8  # of the last tensor's elements, so that attention's chunks grow with the strip
_SMALL_LAG_SHARE = 1 / 16  # of a strip's rows


@dataclass(eq=False)
class Load(Op):
    """A strip of a tensor that is kept on the host. Its input is that tensor's reader."""

    def run(self, call: Call) -> list[Tensor]:
        reader: Any = call.inputs[0]
        reader.read(out := call.out())
        return [out]


@dataclass(eq=False)
class Store(Op):
    """The opposite. Its output is that tensor's writer."""

    def run(self, call: Call) -> list[Tensor]:
        writer: Any = call.outs[0]
        writer.write(call.inputs[0])
        return [writer]


_COPY, _LOAD, _STORE = Copy(), Load(), Store()


class Strip(NamedTuple):
    steps: Program  # most strips share one, since it counts rows from `origins`
    origins: dict[Value, int]  # a row of each given tensor
    spills: dict[Value, range]  # the rows that it reads or writes of each tensor on the host


class Sweep:
    """Makes the last node's outputs from the `kept` tensors and from summaries, which are given.

    `outside` are those that an op cannot read or write where they lie, and those of them that are
    `spilled` lie on the host. With `stores`, the first output is given too. So is the last node's
    running summary, if it has one.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: Shapes,
        last: Node,
        kept: Collection[Value],
        outside: Collection[Value],
        spilled: Collection[Value],
        *,
        stores: bool,
    ) -> None:
        self.last, self._shapes, self._scales = last, dict(shapes), graph.scales
        self.shape = shapes[last.outputs[0]]
        self.height = self.shape.height
        nodes = ancestors(graph, last, kept)
        self.wraps = any(node.op.wraps for node in nodes)
        self._given = {*kept, *(value for node in nodes for value in node.whole_inputs)}
        self.nodes = self._with_loads(nodes, kept, outside, spilled)
        if stores:
            self._given.add(target := last.outputs[0])
            if target in outside:
                self.nodes[-1] = self.nodes[-1]._replace(outputs=(self._twin(target),))
                store = _STORE if target in spilled else _COPY
                self.nodes.append(Node(store, (self._twin(target),), (target,)))
        self.spilled = [
            node.inputs[0] if node.op is _LOAD else node.outputs[0]
            for node in self.nodes
            if node.op in (_LOAD, _STORE)
        ]
        self._strips: dict[tuple[int, Mode], list[Strip]] = {}

    @property
    def is_possible(self) -> bool:
        """Carries begin as zeros. With circular padding, rows repeat without end instead, and
        zeros would have to come between them.
        """
        if any(node.op.border not in ("zeros", "circular") for node in self.nodes):
            return False
        return not self.wraps or all(
            node.op.wraps or not (node.op.windows.height.before or node.op.windows.height.after)
            for node in self.nodes
        )

    @functools.cached_property
    def carries(self) -> dict[Value, Shape]:
        """The rows that each tensor keeps for the next strip. Before the first they are zeros."""
        made, read = regions(self.nodes, HEIGHT, range(1), None)
        oldest: dict[Value, int] = {}
        for node in self.nodes:
            after = range(stop := made[node.outputs[0]].stop, stop + 1)
            for value, windows in node.local_inputs():
                start = windows.height.reads(after).start
                oldest[value] = min(start, oldest.get(value, start))
        found = {}
        for op, _, outputs, _ in self.nodes:
            # An upsampling may make a row more than is wanted of it.
            stop = max(read[v].stop for v in outputs if v in read) + op.windows.height.scale - 1
            for value in oldest.keys() & outputs:
                padding = self._extents[0][outputs[0]].start - self._extents[1][value].start
                if rows := max(stop - oldest[value], padding):
                    found[value] = self._shapes[value].with_height(rows)
        return found

    @functools.cached_property
    def lag(self) -> int:
        """By how many of its own rows the last tensor trails all others."""
        lag = 0
        while True:
            stops = self._stops(-lag)
            ahead = max(
                (stops[value].stop - extent.start) * self.height / self._shapes[value].height
                for value, extent in self._extents[0].items()
            )
            if ahead <= 0:
                return lag
            lag += math.ceil(ahead)

    def count(self, rows: int) -> int:
        """Of the strips, if each has so many rows of the last tensor."""
        return -(-(self.height + self._head_start(rows)) // rows)

    def strips(self, rows: int, mode: Mode) -> list[Strip]:
        """Remembered, since deriving a step takes longer than launching it."""
        if (rows, mode) not in self._strips:
            self._strips[rows, mode] = list(self._derive_strips(rows, self._mode(rows, mode)))
        return self._strips[rows, mode]

    def tallest(self, rows: int, mode: Mode) -> Program:
        """No strip has a larger tensor than this one, which is only for sizing."""
        (extents, reads), strip = self._extents, {}
        # Without a head start, the other tensors have that much further to go in the first strip.
        advances = {self.nodes[-1].outputs[0]: rows + self.lag - self._head_start(rows)}
        for node in reversed(self.nodes):
            window, extent = node.op.windows.height, extents[node.outputs[0]]
            positions = -(-max(advances.get(v, 0) for v in node.outputs) // window.scale)
            advance = positions * window.scale
            for index, (value, _) in enumerate(node.local_inputs()):
                more = advance if index else positions * window.stride
                advances[value] = max(more, advances.get(value, 0))
            for value in node.outputs:
                most = max(extent.stop, reads.get(value, extent).stop) - extent.start
                held = range(-self._carried(value), min(advance, most))
                strip[value] = Rows(held, range(min(advance, len(extent))))
        return self._program(strip, self._mode(rows, mode))

    def held_bytes(self, tallest: Program) -> int:
        """What it takes beside a strip's program: the carries, and rows gathered across a seam."""
        gathered = [
            8 * shape.elements  # the caller's input may be in any dtype
            for step in (tallest if self.wraps else ())
            if step.site is not None
            for (value, rows), shape in zip(step.inputs, step.site.inputs, strict=True)
            if rows is not None and value in self._given and step.op is not _LOAD
        ]
        return sum(shape.size_bytes for shape in self.carries.values()) + max(gathered, default=0)

    def staging_bytes(self, tallest: Program) -> int:
        """A further strip of each spilled tensor, which crosses the bus while the ops run."""
        return sum(
            step.site.outputs[0].size_bytes
            for step in tallest
            if step.site is not None and step.op in (_LOAD, _STORE)
        )

    def _head_start(self, rows: int) -> int:
        """The rows that the last tensor's first strip goes without, so that no other is taller.

        They cost a further strip at the bottom, which is not worth a few rows of memory.
        """
        return 0 if self.lag <= _SMALL_LAG_SHARE * rows else self.lag

    def _rows_of_strips(self, rows: int) -> Iterator[dict[Value, Rows]]:
        extents, reads = self._extents
        done = {value: extent.start for value, extent in extents.items()}
        for index in range(1, self.count(rows) + 1):
            stops, strip = self._stops(min(index * rows - self._head_start(rows), self.height)), {}
            for node in self.nodes:
                first = node.outputs[0]
                start, stop = done[first], max(done[first], stops[first].stop)
                new = clipped(range(start, stop), extents[first])
                for value in node.outputs:
                    end = max(extents[first].stop, reads.get(value, new).stop)
                    held = range(min(start, end) - self._carried(value), min(stop, end))
                    strip[value] = Rows(held, new or range(min(start, end), min(start, end)))
                done[first] = stop
            yield strip

    def _derive_strips(self, rows: int, mode: Mode) -> Iterator[Strip]:
        """A program depends only on where its tensors' rows lie relative to each other."""
        local = {value for node in self.nodes for value, _ in node.local_inputs()}
        local.update(value for node in self.nodes for value in node.outputs)
        scales = {value: self._scales[max(value, ~value)] for value in local}
        coarsest, target = math.gcd(*scales.values()), self.nodes[-1].outputs[0]
        programs: dict[tuple[int, ...], Program] = {}
        for index, strip in enumerate(self._rows_of_strips(rows)):
            top = index * rows * coarsest // scales[target]
            origins = {value: top * scale // coarsest for value, scale in scales.items()}
            relative = {
                value: Rows(shifted(held, origins[value]), shifted(new, origins[value]))
                for value, (held, new) in strip.items()
            }
            # Not the ranges themselves, since all empty ones are equal.
            key = tuple(n for pair in relative.values() for r in pair for n in (r.start, r.stop))
            if key not in programs:
                programs[key] = self._program(relative, mode)
            yield Strip(
                programs[key],
                {value: origins[value] for value in local & self._given},
                {value: strip[value if value == target else ~value].new for value in self.spilled},
            )

    @functools.cached_property
    def _extents(self) -> tuple[Spans, Spans]:
        return regions(self.nodes, HEIGHT, range(self.height), None if self.wraps else self._shapes)

    def _program(self, strip: dict[Value, Rows], mode: Mode) -> Program:
        running = self.last.summary
        return program.steps(
            self.nodes, self._shapes, mode, self._given, strip=strip, running=running
        )

    def _stops(self, stop: int) -> Spans:
        return regions(self.nodes, HEIGHT, range(stop - 1, stop), None)[0]

    def _carried(self, value: Value) -> int:
        return self.carries[value].height if value in self.carries else 0

    def _mode(self, rows: int, mode: Mode) -> Mode:
        strip = self.shape.with_height(min(rows, self.height))
        return mode._replace(is_strip=True, scratch_elements=_SCRATCH_SHARE * strip.elements)

    def _with_loads(
        self,
        nodes: list[Node],
        kept: Collection[Value],
        outside: Collection[Value],
        spilled: Collection[Value],
    ) -> list[Node]:
        """A kept tensor is copied if it lies outside, or if a halo needs rows of padding."""
        loaded = {
            value
            for node in nodes
            for value, windows in node.local_inputs()
            if value in kept
            and (value in spilled or not isinstance(node.op, Copy))
            and (value in outside or _has_halo(windows.height))
        }
        found, waiting = [], set(loaded)
        for node in nodes:
            inputs = list(node.inputs)
            for index, value in enumerate(node.inputs):
                if value in loaded and index not in node.op.whole_inputs:
                    inputs[index] = self._twin(value)
                    if value in waiting:
                        waiting.remove(value)
                        load = _LOAD if value in spilled else _COPY
                        found.append(Node(load, (value,), (inputs[index],)))
            found.append(node._replace(inputs=tuple(inputs)))
        return found

    def _twin(self, value: Value) -> Value:
        """A name for the strips of a tensor that is also kept whole."""
        self._shapes[~value] = self._shapes[value]
        return ~value


def ancestors(graph: Graph, last: Node, kept: Collection[Value]) -> list[Node]:
    """What must run to make `last`, and then that. All that is needed whole is there already."""
    nodes, wanted = [], {last.outputs[0]}
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            nodes.append(node)
            wanted.update(value for value, _ in node.local_inputs() if value not in kept)
    return nodes[::-1]


def _has_halo(window: Window) -> bool:
    return window.size > window.stride or window.before > 0 or window.after > 0
