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
        is_planned = devices.runs_tma(site.mode.device) and not site.mode.is_strip
        return _weights(site) if is_planned else None

    def scratch_bytes(self, site: Site) -> float:
        weights = _weights(site) if self.workspace(site) is None else None
        return _chunks(site).scratch_bytes + (0 if weights is None else weights.size_bytes)

    def run(self, call: Call) -> list[Tensor]:
        (queries, tokens), rows = call.inputs, _chunks(call.site).rows
        weights = None if call.workspace is None else call.workspace[:, 0]
        return [attention.attend(queries, tokens, call.out(), rows, weights)]


def _count(site: Site) -> int:
    return site.inputs[1].height * site.inputs[1].width


def _chunks(site: Site) -> attention.Chunks:
    (queries, tokens), mode = site.inputs, site.mode
    size, pixels = (tokens.frames, _count(site), tokens.channels), queries.height * queries.width
    return attention.plan_chunks(size, pixels, mode.device, tokens.dtype, mode.scratch_elements)


def _weights(site: Site) -> Shape | None:
    size = _chunks(site).weights_shape
    return None if size is None else Shape(size[0], 1, size[1], size[2], site.inputs[1].dtype)
