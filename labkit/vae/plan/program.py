"""A program is the steps that the interpreter takes: each an op, and where its tensors are.

Whole frames, a tile's chunk and a strip are all programs. Lifetimes, memory, the convolutions to
tune and the FLOPs are read off the same steps that run.
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from labkit.vae.graph.network import INPUT, Graph, Node, Shapes
from labkit.vae.graph.op import Mode, Op, Shape, Site, Value
from labkit.vae.plan.regions import clipped, shifted


class Rows(NamedTuple):
    """A tensor in one strip. Carried rows come before the new ones, and zeros after them."""

    held: range
    new: range


class Output(NamedTuple):
    value: Value
    shape: Shape  # of the tensor that it lies in
    rows: range | None = None  # of that tensor, if the op writes only those
    over: Value | None = None  # a tensor that exists already: an input, or this one if it is given


class Frames(NamedTuple):
    """Where a chunk holds an end of its clip. All are indices into the chunk's tensors."""

    first: int | None  # of the clip's first frame, if that is to fill the op's past
    kept: range  # these only enter the past, since the op looks ahead of them
    beyond: range  # these lie past the clip's end, and are to repeat its last frame
    read: range
    written: range


class Step(NamedTuple):
    op: Op
    site: Site | None  # None if a strip has no new rows for it, or a chunk no frames
    inputs: tuple[tuple[Value, range | None], ...]  # with the rows that it reads, if not all
    outputs: tuple[Output, ...]
    workspace: Shape | None
    summary: Value | None  # if it is wanted
    frees: tuple[Value, ...]
    past: Shape | None = None  # the frames that it keeps of its input
    frames: Frames | None = None


Program = list[Step]


def program(graph: Graph, x: Shape, mode: Mode, *, pooled: bool) -> Program:
    """For whole frames. If it is `pooled`, the interpreter gives the ops their outputs."""
    shapes = graph.shapes(x, is_first=mode.is_first)
    return steps(graph.nodes, shapes, mode, {INPUT}, pooled=pooled, result=graph.output)


def steps(
    nodes: Sequence[Node],
    shapes: Shapes,
    mode: Mode,
    given: Container[Value],
    *,
    pooled: bool = False,
    result: Value | None = None,
    strip: Mapping[Value, Rows] | None = None,
    running: Value | None = None,
) -> Program:
    """`given` tensors exist before and after. A strip adds to the `running` summary alone."""
    last_use = {
        value: node
        for node in nodes
        for value in (*node.outputs, *node.inputs)
        if value not in given and value != result
    }
    found = []
    for node in nodes:
        op, site = node.op, None
        frees = tuple(
            value for value in {*node.inputs, *node.outputs} if last_use.get(value) is node
        )
        if strip is None:
            inputs: tuple[tuple[Value, range | None], ...] = tuple((v, None) for v in node.inputs)
            outputs = [Output(value, shapes[value]) for value in node.outputs]
            in_shapes = tuple(shapes[value] for value in node.inputs)
            out_shapes = tuple(output.shape for output in outputs)
        else:
            new = strip[node.outputs[0]].new
            inputs = _strip_inputs(node, new, strip, given) if new else ()
            outputs = [_strip_output(v, shapes[v], strip[v], v in given) for v in node.outputs]
            in_shapes = tuple(
                shapes[value] if rows is None else shapes[value].with_height(len(rows))
                for value, rows in inputs
            )
            out_shapes = tuple(shapes[value].with_height(len(new)) for value in node.outputs)
        summary = node.summary if strip is None or node.summary == running else None
        if inputs:
            if (over := _overwritten(node, outputs[0], frees, shapes, strip)) is not None:
                outputs[0] = outputs[0]._replace(over=over)
            into = pooled or outputs[0].rows is not None or outputs[0].over is not None
            site = Site(mode, in_shapes, out_shapes, into, summary is not None)
        workspace = site and op.workspace(site)
        past_frames = op.windows.past_frames
        past = in_shapes[0]._replace(frames=past_frames) if past_frames else None
        found.append(Step(op, site, inputs, tuple(outputs), workspace, summary, frees, past))
    return found


def within_clip(steps: Program, graph: Graph, span: range, latent_frames: int) -> Program:
    """A chunk's program for these positions. Each op takes only the frames that its clip has."""
    found = []
    for step in steps:
        (x, _), site, ahead = step.inputs[0], step.site, step.op.windows.time.after
        assert site is not None
        count, end = site.inputs[0].frames, graph.frames(x, latent_frames)
        origin = graph.frames(x, span.start) - graph.delays[x]
        opening, kept, beyond, read = (
            clipped(shifted(range(*ends), origin), range(count))
            for ends in ((0, 1), (0, ahead), (end, end + ahead), (ahead, end + ahead))
        )
        first = opening.start if opening and step.op.repeats_frames else None
        if first is None and len(read) == count and not beyond:
            found.append(step)
            continue
        written = range(*(n * site.outputs[0].frames // count for n in (read.start, read.stop)))
        x_shape, *others = site.inputs
        inputs = (
            x_shape._replace(frames=len(read)),
            *(y._replace(frames=len(written)) for y in others),
        )
        outputs = tuple(y._replace(frames=len(written)) for y in site.outputs)
        site = site._replace(inputs=inputs, outputs=outputs) if read else None
        found.append(step._replace(site=site, frames=Frames(first, kept, beyond, read, written)))
    return found


def _strip_inputs(
    node: Node, new: range, strip: Mapping[Value, Rows], given: Container[Value]
) -> tuple[tuple[Value, range | None], ...]:
    inputs: list[tuple[Value, range | None]] = []
    for index, value in enumerate(node.inputs):
        rows = new if index else node.op.windows.height.reads(new)
        if index in node.op.whole_inputs:
            inputs.append((value, None))
        else:
            inputs.append(
                (value, rows if value in given else shifted(rows, strip[value].held.start))
            )
    return tuple(inputs)


def _strip_output(value: Value, shape: Shape, rows: Rows, is_given: bool) -> Output:
    if is_given:
        return Output(value, shape, rows.new, value)
    written = None if rows.new == rows.held else shifted(rows.new, rows.held.start)
    return Output(value, shape.with_height(len(rows.held)), written)


def _overwritten(
    node: Node,
    output: Output,
    frees: tuple[Value, ...],
    shapes: Shapes,
    strip: Mapping[Value, Rows] | None,
) -> Value | None:
    """The input that is read for the last time here, and is just like the output."""
    if (index := node.op.overwrites) is None or output.rows is not None:
        return None
    value = node.inputs[index]
    if value not in frees or node.inputs.count(value) > 1 or shapes[value] != shapes[output.value]:
        return None
    is_alike = strip is None or strip[value].held == strip[value].new == strip[output.value].new
    return value if is_alike else None


def pasts(steps: Program) -> dict[Value, Shape]:
    """The causal cache: the frames that each step keeps of its input, by its first output."""
    return {step.outputs[0].value: step.past for step in steps if step.past is not None}


def flops(steps: Program) -> float:
    return sum(step.op.flops(step.site) for step in steps if step.site is not None)
