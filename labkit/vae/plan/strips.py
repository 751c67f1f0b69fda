"""A sweep: part of a graph, run on strips of full rows from top to bottom.

Each tensor carries its last rows over to the next strip. So no row is computed twice, and each op
trails the one before it by its halo.
"""

import functools
import math
from collections.abc import Collection, Iterator

from labkit.vae.graph.network import Graph, Node, Shapes
from labkit.vae.graph.op import HEIGHT, Mode, Shape, Value, Window
from labkit.vae.graph.ops.elementwise import Copy
from labkit.vae.plan import program
from labkit.vae.plan.program import Program, Rows
from labkit.vae.plan.regions import Spans, clipped, regions

_COPY = Copy()
_SCRATCH_SHARE = 8  # of the last tensor's elements, so that attention's chunks grow with the strip


class Sweep:
    """Makes the last node's outputs from the `kept` tensors and from summaries, which are given.

    `outside` are those that an op cannot read or write where they lie. With `stores`, the first
    output is given too. So is the last node's running summary, if it has one.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: Shapes,
        last: Node,
        kept: Collection[Value],
        outside: Collection[Value],
        *,
        stores: bool,
    ) -> None:
        self.last, self._shapes = last, dict(shapes)
        self.shape = shapes[last.outputs[0]]
        self.height = self.shape.height
        nodes = ancestors(graph, last, kept)
        self.wraps = any(node.op.wraps for node in nodes)
        self._given = {*kept, *(value for node in nodes for value in node.whole_inputs)}
        self.nodes = self._with_loads(nodes, kept, outside)
        if stores:
            self._given.add(target := last.outputs[0])
            if target in outside:
                self.nodes[-1] = self.nodes[-1]._replace(outputs=(self._twin(target),))
                self.nodes.append(Node(_COPY, (self._twin(target),), (target,)))

    @property
    def is_possible(self) -> bool:
        """With circular padding, rows repeat without end. Zeros would have to come between them."""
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
        return -(-(self.height + self.lag) // rows)

    def programs(self, rows: int, mode: Mode) -> Iterator[Program]:
        mode, (extents, reads) = self._mode(rows, mode), self._extents
        done = {value: extent.start for value, extent in extents.items()}
        for index in range(1, self.count(rows) + 1):
            stops, strip = self._stops(min(index * rows - self.lag, self.height)), {}
            for node in self.nodes:
                first = node.outputs[0]
                start, stop = done[first], max(done[first], stops[first].stop)
                new = clipped(range(start, stop), extents[first])
                for value in node.outputs:
                    end = max(extents[first].stop, reads.get(value, new).stop)
                    held = range(min(start, end) - self._carried(value), min(stop, end))
                    strip[value] = Rows(held, new or range(min(start, end), min(start, end)))
                done[first] = stop
            yield self._program(strip, mode)

    def tallest(self, rows: int, mode: Mode) -> Program:
        """No strip has a larger tensor than this one, which is only for sizing."""
        (extents, reads), strip = self._extents, {}
        advances = {self.nodes[-1].outputs[0]: rows}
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
            if rows is not None and value in self._given
        ]
        return sum(shape.size_bytes for shape in self.carries.values()) + max(gathered, default=0)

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
        self, nodes: list[Node], kept: Collection[Value], outside: Collection[Value]
    ) -> list[Node]:
        """A kept tensor is copied if it lies outside, or if a halo needs rows of padding."""
        loaded = {
            value
            for node in nodes
            for value, windows in node.local_inputs()
            if value in kept
            and not isinstance(node.op, Copy)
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
                        found.append(Node(_COPY, (value,), (inputs[index],)))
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
