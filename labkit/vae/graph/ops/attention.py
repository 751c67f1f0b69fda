"""Single-head self-attention over the pixels of each frame."""

from dataclasses import dataclass

from torch import Tensor

from labkit import devices
from labkit.ops import attention
from labkit.vae.graph.op import Call, Op, Packing, Shape, Site, Value
from labkit.vae.graph.ops.product import Linear


@dataclass(eq=False)
class SelfAttention(Op):
    """With its four projections, each [out, in]. Packing leaves two of them, around Attend."""

    whole_inputs = (1,)  # both inputs are the tokens

    query: Tensor
    query_bias: Tensor
    key: Tensor
    value: Tensor
    value_bias: Tensor
    out: Tensor
    out_bias: Tensor

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        """The key projection moves to the queries, and the value's to the output.

        The key's bias adds the same to all of a query's scores, which softmax ignores. The value's
        bias passes through whole, because the probabilities sum to one.
        """
        query, query_bias, key, value, value_bias, out, out_bias = (
            each.to(graph.device).float().flatten(min(1, each.ndim - 1))
            for each in vars(self).values()
        )
        to_keys = key.T * len(key) ** -0.5
        queries = Linear(to_keys @ query, to_keys @ query_bias).pack(graph, inputs[0])
        mixed = graph.add(Attend(), queries, inputs[1])
        return Linear(out @ value, out @ value_bias + out_bias).pack(graph, mixed)

    def run(self, call: Call) -> list[Tensor]:
        raise AssertionError("it runs only once it is packed")


@dataclass(eq=False)
class Attend(Op):
    """`softmax(queries @ tokens.T) @ tokens`, in chunks of queries."""

    whole_inputs = (1,)

    def flops(self, site: Site) -> float:
        return 4.0 * site.outputs[0].elements * _count(site)

    def workspace(self, site: Site) -> Shape | None:
        """Only Hopper's convolutions have no temporaries that the weights could take turns with."""
        chunks = _chunks(site)
        if chunks.weights_shape is None or site.mode.is_strip:
            return None
        shape = Shape(1, 1, chunks.most_rows, chunks.weights_shape[2], site.inputs[1].dtype)
        return shape if devices.runs_tma(site.mode.device) else None

    def scratch_bytes(self, site: Site) -> float:
        chunks = _chunks(site)
        if chunks.weights_shape is None or self.workspace(site) is not None:
            return chunks.scratch_bytes
        return chunks.scratch_bytes + chunks.weights_shape.numel() * site.inputs[1].dtype.itemsize

    def run(self, call: Call) -> list[Tensor]:
        (queries, tokens), (rows, shape, *_), weights = call.inputs, _chunks(call.site), None
        if shape is not None and call.workspace is not None:
            weights = call.workspace.view(-1)[: shape.numel()].view(shape)
        return [attention.attend(queries, tokens, call.out(), rows, weights)]


def _count(site: Site) -> int:
    return site.inputs[1].height * site.inputs[1].width


def _chunks(site: Site) -> attention.Chunks:
    (queries, tokens), mode = site.inputs, site.mode
    size, pixels = (tokens.frames, _count(site), tokens.channels), queries.height * queries.width
    return attention.plan_chunks(size, pixels, mode.device, tokens.dtype, mode.scratch_elements)
