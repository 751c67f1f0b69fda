"""Single-head self-attention over the pixels of each frame."""

import math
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
        """Where the softmax is fused into the matmuls, which takes many queries to fill a GPU."""
        mode, tokens = site.mode, site.inputs[1]
        size = (tokens.frames, _count(site), tokens.channels)
        # It holds a score in 2 bytes, where the library's matmuls take 6 or 8.
        rows = mode.scratch_elements and _queries(site, 4 * mode.scratch_elements)
        scratch = attention.scratch_shape(size, mode.device, tokens.dtype, rows)
        if scratch is None or mode.is_strip:
            return None
        return Shape(scratch[0], 1, scratch[1], scratch[2], tokens.dtype)

    def scratch_bytes(self, site: Site) -> float:
        device, tokens = site.mode.device, site.inputs[1]
        if (scratch := self.workspace(site)) is not None:  # each tile's largest score, and its sum
            return 2 * 4 * scratch.pixels * -(-scratch.channels // attention.FUSED_TILE)
        keys, itemsize = attention.padded(_count(site)), tokens.dtype.itemsize
        # Scores in fp32, and then their softmax: by Triton rounded at once, else in fp32 first.
        score_bytes = 4 + (itemsize if devices.runs_triton(device) else 4 + itemsize % 4)
        query_bytes = keys * score_bytes + 12 * tokens.channels
        token_bytes = 4 if attention.widens_tokens(device, tokens.dtype) else 0
        if attention.copies_tokens(_count(site), device):
            token_bytes += itemsize
        return tokens.frames * (_queries(site) * query_bytes + keys * tokens.channels * token_bytes)

    def run(self, call: Call) -> list[Tensor]:
        (queries, tokens), out = call.inputs, call.out()
        if call.workspace is None:
            return [attention.attend_unfused(queries, tokens, out, _queries(call.site))]
        return [attention.attend_fused(queries, tokens, out, call.workspace[:, 0])]


def _count(site: Site) -> int:
    return site.inputs[1].height * site.inputs[1].width


def _queries(site: Site, most_scores: int | None = None) -> int:
    """In a chunk."""
    queries, most_scores = site.inputs[0], most_scores or site.mode.scratch_elements
    frames = 1 if most_scores else queries.frames  # that limit is for each frame
    most = attention.chunk_queries(frames, _count(site), site.mode.device, most_scores or math.inf)
    return min(most, queries.height * queries.width)
