"""The part of each tensor that a part of the output depends on."""

from collections.abc import Sequence
from fractions import Fraction

from labkit.vae.graph.network import Graph, Node, Shapes
from labkit.vae.graph.op import Value

Spans = dict[Value, range]

FROM_THE_START = 2**30  # a lead that no clip is as long as


def regions(
    nodes: Sequence[Node], axis: int, span: range, shapes: Shapes | None, *, in_tiles: bool = False
) -> tuple[Spans, Spans]:
    """Along one axis, for this span of the last node's outputs.

    Gives what each node must make, by its first output, and what is read of each tensor, padding
    included. Without `shapes`, tensors have no ends. `in_tiles`, ops pad whatever they are given,
    so one that resizes makes a little more than is wanted, and its other inputs must cover that.
    """
    made: Spans = {}
    read = {nodes[-1].outputs[0]: span}
    for node in reversed(nodes):
        first, *others = (read[value] for value in node.outputs if value in read)
        wanted = hull(first, *others) if others else first
        if shapes is not None:
            wanted = clipped(wanted, range(shapes[node.outputs[0]].length(axis)))
            read.update((value, range(shapes[value].length(axis))) for value in node.whole_inputs)
        if (scale := node.op.windows[axis].scale) > 1 and not in_tiles:
            wanted = range(wanted.start // scale * scale, -(-wanted.stop // scale) * scale)
        made[node.outputs[0]] = wanted
        for index, (value, windows) in enumerate(node.local_inputs()):
            window = windows[axis]
            needed = window.depends_on(wanted) if in_tiles else window.reads(wanted)
            if in_tiles and not index and not window.keeps_length:
                wanted = hull(wanted, window.makes(needed))
            read[value] = hull(read[value], needed) if value in read else needed
    return made, read


def leads(graph: Graph) -> list[int]:
    """How many latent frames early each node must start, for all later pasts to be right."""
    needed: dict[Value, Fraction] = {}
    found = []
    for op, inputs, outputs, _ in reversed(graph.nodes):
        lead = max(needed.get(value, Fraction(0)) for value in outputs)
        lead += Fraction(op.windows.past_frames, graph.stretches[inputs[0]])
        if op.span == "past":
            lead += FROM_THE_START
        needed.update((value, max(lead, needed.get(value, lead))) for value in inputs)
        found.append(-(-lead.numerator // lead.denominator))
    return found[::-1]


def hull(*spans: range) -> range:
    return range(min(span.start for span in spans), max(span.stop for span in spans))


def clipped(span: range, bounds: range) -> range:
    start, stop = (min(max(end, bounds.start), bounds.stop) for end in (span.start, span.stop))
    return range(start, stop)


def shifted(span: range, origin: int) -> range:
    return range(span.start - origin, span.stop - origin)
