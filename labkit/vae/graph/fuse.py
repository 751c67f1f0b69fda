"""Merge packed ops, so that each activation is read and written as seldom as it can be.

A rule looks at one node and at what makes or reads its tensors. It returns nodes to put in place
of some of those, or nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from labkit.ops.epilogue import Activation
from labkit.vae.graph.network import Graph, Node
from labkit.vae.graph.op import Op, Value
from labkit.vae.graph.ops import to_image
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.graph.ops.elementwise import Add, Relu, Silu
from labkit.vae.graph.ops.norm import GroupNorm, Norm, RmsNorm, Statistics
from labkit.vae.graph.ops.pad import Pad
from labkit.vae.graph.ops.product import Linear, Product
from labkit.vae.graph.ops.resample import Nearest

_FUNCTIONS: dict[type[Op], str] = {Silu: "silu", Relu: "relu"}

Edits = list[tuple[Node, Node | None]]  # each node, and what takes its place


class _Editor:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node | None] = list(graph.nodes)
        self.output, self.has_statistics = graph.output, graph.has_statistics
        self._positions = {node: index for index, node in enumerate(graph.nodes)}
        self._makers = {value: node for node in graph.nodes for value in node.outputs}
        self.readers = {value: list(nodes) for value, nodes in graph.readers.items()}

    def maker(self, value: Value, kind: type, *, alone: bool = True) -> Any:
        """The node of that kind whose only output this is, and by default has no other reader."""
        node = self._makers.get(value)
        is_fit = node is not None and isinstance(node.op, kind) and node.outputs == (value,)
        return node if is_fit and (not alone or len(self.readers[value]) == 1) else None

    def apply(self, edits: Edits) -> None:
        for old, new in edits:
            self.nodes[position := self._positions.pop(old)] = new
            for value in old.inputs:
                self.readers[value].remove(old)
            if new is not None:
                self._positions[new] = position
                self._makers.update(dict.fromkeys(new.outputs, new))
                for value in new.inputs:
                    self.readers[value].append(new)


Rule = Callable[[_Editor, Node], Edits]


def activations(graph: _Editor, node: Node) -> Edits:
    function, norm = _FUNCTIONS.get(type(node.op)), graph.maker(node.inputs[0], Norm)
    if norm is None or function not in norm.op.FUNCTIONS or norm.op.function != "none":
        return []
    merged = Node(replace(norm.op, function=function), norm.inputs, node.outputs)
    return [(norm, None), (node, merged)]


def upsampling(graph: _Editor, node: Node) -> Edits:
    """Nearest 2× moves into the convolution after it, past any circular padding."""
    conv = node.op
    if not (isinstance(conv, Conv) and conv.weight.shape[2:] == (3, 3) and conv.stride == 1):
        return []
    if conv.padding_mode != "zeros":
        return []
    merged = _with(replace(conv, upsample=True), is_in_place=not graph.has_statistics)
    pad = graph.maker(node.inputs[0], Pad)
    is_padded = pad and not conv.padding and pad.op.before == pad.op.after == 1
    nearest = graph.maker((pad if is_padded else node).inputs[0], Nearest)
    if not (nearest and nearest.op.folds and (is_padded or conv.padding == 1)):
        return []
    if is_padded:
        moved = pad._replace(inputs=nearest.inputs)
        return [(nearest, None), (pad, moved), (node, node._replace(op=merged))]
    return [(nearest, None), (node, Node(merged, nearest.inputs, node.outputs))]


def residuals(graph: _Editor, node: Node) -> Edits:
    if isinstance(node.op, Add) and (product := graph.maker(node.inputs[0], Product)):
        op = _with(product.op, adds=True, is_in_place=not graph.has_statistics)
        merged = Node(op, (product.inputs[0], node.inputs[1]), node.outputs)
        return [] if product.op.fused.adds else [(product, None), (node, merged)]
    return []


def shortcuts(graph: _Editor, node: Node) -> Edits:
    """A block's 1×1 shortcut becomes part of its last convolution's sum."""
    op = node.op
    if not (isinstance(op, Conv) and op.fused.adds and not op.finishes and not op.upsample):
        return []
    if (linear := graph.maker(node.inputs[1], Linear)) is None or linear.op.fused.adds:
        return []
    op = replace(
        _with(op, shortcut=linear.op.weight[..., None, None]), bias=op.bias + linear.op.bias
    )
    return [(linear, None), (node, Node(op, (node.inputs[0], linear.inputs[0]), node.outputs))]


def statistics(graph: _Editor, node: Node) -> Edits:
    if isinstance(node.op, Statistics) and (product := graph.maker(node.inputs[0], Product)):
        merged = node._replace(op=_with(product.op, statistics=node.op), inputs=product.inputs)
        is_free = not (product.op.finishes or product.op.has_summary)
        return [(product, merged), (node, None)] if is_free else []
    return []


def rms_norms(graph: _Editor, node: Node) -> Edits:
    """Or an activation with no norm before it."""
    product, function = (
        graph.maker(node.inputs[0], Product, alone=False),
        _FUNCTIONS.get(type(node.op)),
    )
    if graph.has_statistics or product is None or product.op.fused.gain is not None:
        return []
    if isinstance(node.op, RmsNorm):
        gain, activation = node.op.gain, node.op.activation
    elif function is not None:
        gain, activation = torch.ones_like(product.op.bias), Activation(function, normalizes=False)
    else:
        return []
    # Strips keep a tensor whole only if it is its op's first output.
    if any(node.outputs[0] in each.whole_inputs for each in graph.readers[node.outputs[0]]):
        return []
    # With an addend, the sum is made in that one's place, whether or not it is read.
    keeps_sum = product.op.fused.adds or len(graph.readers[node.inputs[0]]) > 1
    op = _with(product.op, gain=gain, activation=activation, keeps_sum=keeps_sum, is_in_place=True)
    outputs = (*product.outputs, *node.outputs) if keeps_sum else node.outputs
    return [(node, None), (product, Node(op, product.inputs, outputs))]


def last_convolution(graph: _Editor, node: Node) -> Edits:
    """It comes after `biases`, since its first op reads the norm's input as the norm would."""
    conv = node.op
    if not isinstance(conv, Conv) or node.outputs != (graph.output,) or conv.bias is None:
        return []
    norm = graph.maker(node.inputs[0], GroupNorm)
    if not (norm and norm.op.function == "silu" and conv.makes_image(conv.weight.device)):
        return []
    multiply, add = (
        to_image.MultiplyTaps(conv.weight, applies_norm=True),
        to_image.AddTaps(conv.bias, conv.weight.dtype),
    )
    return [(norm, norm._replace(op=multiply)), (node, node._replace(op=add))]


def biases(graph: _Editor, node: Node) -> Edits:
    """A bias that would take a pass of its own is left to its readers, if all can take it."""
    op, value = node.op, node.outputs[0]
    if not isinstance(op, Product) or op.bias is None or op.finishes or value == graph.output:
        return []
    if (op.fused.adds and op.fused.shortcut is None) or getattr(op, "skips_first_frame", False):
        return []
    edits: Edits = [(node, node._replace(op=_with(op, defers_bias=True)))]
    for reader in graph.readers[value]:
        taker = reader.op.taking_bias(reader.inputs.index(value), op.bias)
        if taker is None or reader.inputs.count(value) > 1:
            return []
        edits.append((reader, reader._replace(op=taker)))
    return edits


def bare_biases(graph: _Editor, node: Node) -> Edits:
    """Any other bias is added by the kernels that finish a sum in place, if the graph uses them."""
    op = node.op
    if graph.has_statistics or not isinstance(op, Conv) or op.bias is None:
        return []
    return [] if op.fused.defers_bias else [(node, node._replace(op=_with(op, is_in_place=True)))]


RULES = (
    activations, upsampling, residuals, shortcuts, statistics, rms_norms, biases, bare_biases,
    last_convolution,
)  # fmt: skip


def fuse(graph: Graph, rules: Sequence[Rule] = RULES) -> Graph:
    editor = _Editor(graph)
    for rule in rules:
        for node in editor.nodes:  # with the edits made so far
            if node is not None and (edits := rule(editor, node)):
                editor.apply(edits)
    return graph.with_nodes([node for node in editor.nodes if node is not None])


def _with(op: Any, **changes: Any) -> Any:
    return replace(op, fused=op.fused._replace(**changes))
