"""A pass after fusion, which tells convolutions of the norm before them, or merges it into them.

That pays only with a solver that makes use of it. For any other, a GroupNorm is better off as an op
of its own, which can work in place.
"""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from labkit.ops.epilogue import Prologue
from labkit.vae.graph.network import Graph, Node
from labkit.vae.graph.op import Op, Value
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.graph.ops.norm import GroupNorm, RmsNorm, Statistics
from labkit.vae.graph.ops.product import Fused, Product
from labkit.vae.graph.ops.resample import Nearest


def with_prologues(graph: Graph, gains: Callable[[Conv, str], bool]) -> Graph:
    """For whole frames. `gains` says whether a convolution is to have that kind of prologue.

    None has one before an upsampling that is `unfolded`, where equal pixels are to round alike.
    """
    makers: dict[Value | None, Node] = {node.outputs[-1]: node for node in graph.nodes}
    makers |= {node.summary: node for node in graph.nodes}
    changed: dict[Node, Node | None] = {}
    for node in graph.nodes:
        if isinstance(node.op, Nearest) and not node.op.folds:
            changed.clear()
        conv, maker = node.op, makers.get(node.inputs[0])
        if not isinstance(conv, Conv) or maker is None:
            continue
        if isinstance(maker.op, GroupNorm):
            is_alone = len(graph.readers[node.inputs[0]]) == 1
            if maker.op.function == "silu" and is_alone and gains(conv, "norm"):
                x, summary = maker.inputs
                conv = replace(conv, prologue=_of_group_norm(makers[summary].op), applies_norm=True)
                changed[node] = node._replace(op=conv, inputs=(x, *node.inputs[1:], summary))
                changed[maker] = None
        elif (norm := _rms_norm(maker.op)) is not None and gains(conv, "normed"):
            changed[node] = node._replace(op=replace(conv, prologue=_of_rms_norm(*norm)))
        # Images are not measured, since one bound would pass an item's NaN on to the whole batch.
        elif conv.taps > 1 and gains(conv, "normed"):
            changed[node] = node._replace(op=replace(conv, prologue=Prologue()))
    if not changed:
        return graph
    return graph.with_nodes([new for node in graph.nodes if (new := changed.get(node, node))])


def _of_group_norm(op: Op) -> Prologue:
    """A normalized item has a mean square of at most 1, and SiLU only shrinks what it is given."""
    norm = op.fused.statistics if isinstance(op, Product) else op
    assert isinstance(norm, Statistics)
    return Prologue.of(norm.weight.abs().max() + norm.bias.abs().max())


def _of_rms_norm(gain: Tensor, shift: Tensor | None) -> Prologue:
    most_rms = gain.abs().max() * len(gain) ** -0.5
    return Prologue.of(most_rms if shift is None else most_rms + shift.abs().max())


def _rms_norm(op: Op) -> tuple[Tensor, Tensor | None] | None:
    """The gain and the shift of any RMS norm that gives the op's last output."""
    norm = op.fused if isinstance(op, Product) else op
    if not isinstance(norm, Fused | RmsNorm) or norm.gain is None or not norm.activation.normalizes:
        return None
    return norm.gain, norm.activation.shift
