"""Exact tiles of a clip. Each computes its halo too, and drops it. Nothing is blended."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from labkit.vae.graph.network import INPUT, Graph, Node, Shapes
from labkit.vae.graph.op import HEIGHT, POINTWISE, WIDTH, Shape, Value, Windows
from labkit.vae.graph.ops.elementwise import Copy
from labkit.vae.graph.ops.pad import Crop
from labkit.vae.plan.regions import clipped, regions, shifted

Box = tuple[range, range]  # rows and columns
_Read = tuple[int, int]  # a node's index, and that of one of its inputs


class Tile(NamedTuple):
    graph: Graph
    source: Box  # what it reads of the input
    inner: Box  # the part of its result that is right
    target: Box  # where that goes in the output


class _Span(NamedTuple):
    """A tile along one axis."""

    source: range
    crops: dict[_Read, tuple[range, int]]  # what is taken of each input, and how long that is
    inner: range
    target: range


class Grid:
    """Tiles of about one size, and at most `side` latent pixels a side. None gives whole frames.

    All have the same ops, so that one layout of buffers serves them all.
    """

    def __init__(self, graph: Graph, x: Shape, side: int | None) -> None:
        self._graph, shapes = graph, graph.shapes(x)
        self._down, self._across = (_spans(graph, shapes, axis, side) for axis in (HEIGHT, WIDTH))
        self._cropped = {
            read
            for span in (*self._down, *self._across)
            for read, (taken, length) in span.crops.items()
            if len(taken) != length
        }

    def __len__(self) -> int:
        return len(self._down) * len(self._across)

    def __iter__(self) -> Iterator[Tile]:
        return itertools.starmap(self._tile, itertools.product(self._down, self._across))

    def largest(self) -> Tile:
        """No tile has a larger tensor than this one, which is only for sizing."""

        def longest(spans: list[_Span]) -> _Span:
            crops = {
                read: (range(max(len(span.crops[read][0]) for span in spans)), 0)
                for read in self._cropped
            }
            return max(spans, key=lambda span: len(span.source))._replace(crops=crops)

        return self._tile(longest(self._down), longest(self._across))

    def _tile(self, down: _Span, across: _Span) -> Tile:
        nodes, names = [], itertools.count(-1, -1)
        for index, node in enumerate(self._graph.nodes):
            inputs = list(node.inputs)
            for position, value in enumerate(node.inputs):
                if (read := (index, position)) in self._cropped:
                    inputs[position] = next(names)
                    crop = Crop(down.crops[read][0], across.crops[read][0])
                    nodes.append(Node(crop, (value,), (inputs[position],)))
            nodes.append(node._replace(inputs=tuple(inputs)))
        graph = self._graph.with_nodes(nodes) if self._cropped else self._graph
        boxes = ((getattr(down, name), getattr(across, name)) for name in Tile._fields[1:])
        return Tile(graph, *boxes)


def split_before_barrier(graph: Graph) -> tuple[Graph, Graph] | None:
    """Two graphs, cut where the first reaches the latent's resolution. None if it starts there.

    Every tile needs all that comes before a barrier. That is cheap at the latent's resolution, and
    would leave nothing to tile at any other. The graph is packed, and not yet fused.
    """
    if graph.scales[INPUT] == graph.stretches[INPUT] == 1:
        return None
    pending = {INPUT}
    for index, node in enumerate(graph.nodes):
        if node.whole_inputs:
            break
        (value,) = node.outputs
        later = {each for other in graph.nodes[index + 1 :] for each in other.inputs}
        pending = (pending | {value}) & later
        is_coarsest = graph.scales[value] == graph.stretches[value] == 1
        if pending == {value} and is_coarsest and node.op.windows.time == POINTWISE.time:
            rest = [Node(Copy(), (INPUT,), (value,)), *graph.nodes[index + 1 :]]
            return graph.with_nodes(graph.nodes[: index + 1]), graph.with_nodes(rest)
    return None


def _spans(graph: Graph, shapes: Shapes, axis: int, side: int | None) -> list[_Span]:
    scale = graph.scales[graph.output]
    size = shapes[graph.output].length(axis) // scale
    count = -(-size // (side or size))
    if count == 1:
        crops = {
            (index, position): (range(shapes[value].length(axis)), shapes[value].length(axis))
            for index, node in enumerate(graph.nodes)
            for position, value in enumerate(node.inputs)
        }
        return [_Span(range(shapes[INPUT].length(axis)), crops, *[range(size * scale)] * 2)]
    edges = [size * index // count * scale for index in range(count + 1)]
    trims = _trimming(graph)
    return [_span(graph, shapes, axis, range(*pair), trims) for pair in itertools.pairwise(edges)]


def _trimming(graph: Graph) -> set[Node]:
    """The nodes before which a tile drops the halo that it no longer needs.

    A crop is a copy, so there is one only where the size changes anyway, or as early before that
    as the halo is the same. Between them, ops pad the tile as if it were the image.
    """
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        time, height, width = node.op.windows
        readers = [each for value in node.outputs for each in graph.readers[value]]
        is_pointwise = Windows(height=height, width=width) == POINTWISE and len(node.inputs) == 1
        resizes = time.scale != time.stride or not height.keeps_length
        if resizes or node.whole_inputs or (is_pointwise and readers and found >= {*readers}):
            found.add(node)
    return found


def _span(graph: Graph, shapes: Shapes, axis: int, target: range, trims: set[Node]) -> _Span:
    made, read = regions(graph.nodes, axis, target, shapes, in_tiles=True)
    boxes: dict[Value, range] = {INPUT: clipped(read[INPUT], range(shapes[INPUT].length(axis)))}
    crops = {}
    for index, node in enumerate(graph.nodes):
        window, (first, *others) = node.op.windows[axis], (v for v, _ in node.local_inputs())
        box = boxes[first]
        if node in trims:
            needed = clipped(window.depends_on(made[node.outputs[0]]), box)
            # A pixel of padding that a tile does not need is not worth a copy.
            is_close = window.size > window.stride > 1 and needed.start == box.start
            box = box if is_close and box.stop - needed.stop <= 1 else needed
        if window.keeps_length:
            for value in others:
                box = clipped(box, boxes[value])
        out = window.makes(box)
        for position, value in enumerate(node.inputs):
            taken = boxes[value] if position in node.op.whole_inputs else out if position else box
            crops[index, position] = shifted(taken, boxes[value].start), len(boxes[value])
        boxes.update(dict.fromkeys(node.outputs, out))
    return _Span(boxes[INPUT], crops, shifted(target, boxes[graph.output].start), target)
