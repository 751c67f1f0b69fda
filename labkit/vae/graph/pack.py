"""Copy the host's weights into the layout and precision that the ops want.

Whatever is folded is folded wide, and rounded once. Biases and norms stay in fp32.
"""

from dataclasses import replace
from itertools import takewhile

import torch

from labkit.vae.graph import scaling
from labkit.vae.graph.network import INPUT, Builder, Graph, Node, summary_of
from labkit.vae.graph.op import POINTWISE, Value
from labkit.vae.graph.ops.attention import SelfAttention
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.graph.ops.elementwise import Copy
from labkit.vae.graph.ops.norm import Norm
from labkit.vae.graph.ops.product import Product
from labkit.vae.graph.ops.resample import Nearest
from labkit.vae.graph.ops.split import pack_unrounded

_FEW_CHANNELS = 4  # cuDNN often convolves so few in true fp32, even where tf32 is allowed


class Packed(Graph):
    """It also says what its `Scaling` could not mend."""

    def __init__(self, graph: Graph, nodes: list[Node], scaled: scaling.Scaling) -> None:
        super().__init__(
            nodes, graph.channels, has_time=graph.has_time, frame_step=graph.frame_step
        )
        self.underflows, self.cancels = scaled.underflows, scaled.cancels


def still(graph: Graph) -> Graph:
    """For clips of one frame, on which a filter over time comes to one over space alone."""
    if not graph.has_time:
        return graph
    nodes, same = [], dict[Value, Value]()
    for node in graph.nodes:
        inputs = tuple(same.get(value, value) for value in node.inputs)
        if (op := node.op.still()) is None:
            same[node.outputs[0]] = inputs[0]
        else:
            nodes.append(node._replace(op=op, inputs=inputs))
    return graph.with_nodes(nodes)


def unfolded(graph: Graph, count: int) -> Graph:
    """So many of the first upsamplings are not folded, if the graph has GroupNorms.

    Folded weights and Winograd's tiles round neighbouring pixels differently. On a flat latent the
    first GroupNorms have little else to divide by, and SDXL's decoder turns that into stripes.
    """
    nodes = list(graph.nodes)
    places = [index for index, node in enumerate(nodes) if isinstance(node.op, Nearest)]
    for index in places[:count] if graph.has_statistics else ():
        nodes[index] = nodes[index]._replace(op=Nearest(folds=False))
    return graph.with_nodes(nodes)


def pack(
    graph: Graph, device: torch.device, dtype: torch.dtype, latent_dtype: torch.dtype | None = None
) -> Packed:
    """With another `latent_dtype`, the ops that `_kept_wide` names compute in that.

    The packed graph begins by copying its input. On the meta device it is for counting work, so
    no channels are padded.
    """
    graph = _with_last_folded(graph, device)
    is_scaled = dtype == torch.float16 and device.type != "meta"
    scaled = scaling.for_fp16(graph, device) if is_scaled else scaling.Scaling()
    wide_dtype = latent_dtype or dtype
    wide, unrounded = _kept_wide(graph) if wide_dtype != dtype else (set(), set())
    packer, scales = _Packer(device, graph.has_statistics), graph.scales
    last_product = [node for node in graph.nodes if isinstance(node.op, Product)][-1]
    packed, dtypes = {INPUT: INPUT}, dict[Value, torch.dtype]()
    for node in graph.nodes:
        packer.is_coarsest = scales[node.inputs[0]] == scales[node.outputs[0]] == 1
        packer.is_last_product = node is last_product and device.type != "meta"
        packer.dtype = wide_dtype if node in wide else dtype
        inputs, input_dtype = [], wide_dtype if node in unrounded else packer.dtype
        for value in node.inputs:
            if value in scales and dtypes.get(value) != input_dtype:
                inputs.append(packer.cast(packed[value], input_dtype))
            else:
                inputs.append(packed[value])
        (output,), op = node.outputs, scaled.op(node, device)
        if isinstance(op, Conv) and node in unrounded:
            packed[output] = pack_unrounded(op, packer, *inputs)
        else:
            packed[output] = op.pack(packer, *inputs)
        dtypes[output] = packer.dtype
        if node.summary is not None:
            packed[node.summary] = summary_of(packed[output])
    return Packed(graph, packer.nodes, scaled)


def _kept_wide(graph: Graph) -> tuple[set[Node], set[Node]]:
    """The nodes whose rounding costs the published VAEs most, and little time to avoid.

    Those are at the latent's resolution, before the first convolution, and from the last norm on.
    Attention is not among them: its scores are fp32 in any case, and its matmuls would be slow.

    The second set has the convolutions of the few colours or latent channels. Rounding their
    operands, even to tf32, does more harm than in all other layers together.
    """
    nodes, scales = graph.nodes, graph.scales
    norms = [index for index, node in enumerate(nodes) if isinstance(node.op, Norm)] or [len(nodes)]
    wide = {
        node
        for node in nodes
        if scales[node.inputs[0]] == scales[node.outputs[0]] == 1
        and not isinstance(node.op, SelfAttention)
    }
    wide.update(takewhile(lambda node: not isinstance(node.op, Product), nodes), nodes[norms[-1] :])
    return wide, {
        node
        for node in nodes[: norms[0]]
        if isinstance(node.op, Conv) and node.op.weight.shape[1] <= _FEW_CHANNELS
    }


def _with_last_folded(graph: Graph, device: torch.device) -> Graph:
    """Two convolutions at the end become one if the second is 1×1, which rounds half as often."""
    *nodes, first, last = graph.nodes
    a, b = first.op, last.op
    if not (isinstance(a, Conv) and isinstance(b, Conv) and last.inputs == first.outputs):
        return graph
    if b.windows != POINTWISE or a.skips_first_frame or a.bias is None or b.bias is None:
        return graph
    mixing, weight, bias, last_bias = (
        each.to(device).float() for each in (b.weight.flatten(1), a.weight, a.bias, b.bias)
    )
    folded = replace(a, weight=torch.tensordot(mixing, weight, 1), bias=mixing @ bias + last_bias)
    return graph.with_nodes([*nodes, Node(folded, first.inputs, last.outputs)])


class _Packer(Builder):
    dtype: torch.dtype
    is_coarsest: bool
    is_last_product: bool

    def __init__(self, device: torch.device, has_statistics: bool) -> None:
        super().__init__()
        self.device, self.has_statistics = device, has_statistics
        self._casts: dict[tuple[Value, torch.dtype], Value] = {}

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if (x, dtype) not in self._casts:
            self._casts[x, dtype] = self.add(Copy(dtype), x)
        return self._casts[x, dtype]

    def follows_folded_upsampling(self, x: Value) -> bool:
        maker = next((node for node in reversed(self.nodes) if x in node.outputs), None)
        return maker is not None and isinstance(maker.op, Nearest) and maker.op.folds
