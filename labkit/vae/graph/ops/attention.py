"""Single-head self-attention over the pixels of a frame or of a clip, and linear attention."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from labkit import devices
from labkit.ops import attention, linear_attention, strips
from labkit.ops.causal import History
from labkit.vae.graph.op import Call, Op, Packing, Shape, Site, Value
from labkit.vae.graph.ops.elementwise import InPlace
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
    across: str = "frame"  # as `Op.span`

    @property
    def span(self) -> str:
        return self.across

    def still(self) -> Op:
        return replace(self, across="frame")

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        """The key projection moves to the queries, and the value's to the output.

        The key's bias adds the same to all of a query's scores, which softmax ignores. The value's
        bias passes through whole, because the probabilities sum to one.
        """
        query, query_bias, key, value, value_bias, out, out_bias = (
            each.to(graph.device).float().flatten(min(1, each.ndim - 1))
            for each in vars(self).values()
            if isinstance(each, Tensor)
        )
        to_keys = key.T * len(key) ** -0.5
        queries = Linear(to_keys @ query, to_keys @ query_bias).pack(graph, inputs[0])
        mixed = graph.add(Attend(self.across), queries, inputs[1])
        return Linear(out @ value, out @ value_bias + out_bias).pack(graph, mixed)

    def run(self, call: Call) -> list[Tensor]:
        raise AssertionError("it runs only once it is packed")


@dataclass(eq=False)
class Attend(Op):
    """`softmax(queries @ tokens.T) @ tokens`, in chunks of queries."""

    whole_inputs = (1,)

    across: str

    @property
    def span(self) -> str:
        return self.across

    def flops(self, site: Site) -> float:
        frames = {
            "frame": 1,
            "past": (site.mode.clip_frames + 1) / 2,
            "clip": site.mode.clip_frames,
        }
        return 4.0 * site.outputs[0].elements * _count(site) * frames[self.across]

    def workspace(self, site: Site) -> Shape | None:
        """Only Hopper's convolutions have no temporaries that the weights could take turns with."""
        chunks = self._chunks(site)
        if chunks.weights_shape is None or site.mode.is_strip or self.across != "frame":
            return None
        shape = Shape(1, 1, chunks.most_rows, chunks.weights_shape[2], site.inputs[1].dtype)
        return shape if devices.runs_tma(site.mode.device) else None

    def scratch_bytes(self, site: Site) -> float:
        chunks = self._chunks(site)
        if chunks.weights_shape is None or self.workspace(site) is not None:
            return chunks.scratch_bytes
        return chunks.scratch_bytes + chunks.weights_shape.numel() * site.inputs[1].dtype.itemsize

    def run(self, call: Call) -> list[Tensor]:
        if call.running is not None:
            return [self._across_frames(call, call.running)]
        (queries, tokens), (rows, shape, *_), weights = call.inputs, self._chunks(call.site), None
        if shape is not None and call.workspace is not None:
            weights = call.workspace.view(-1)[: shape.numel()].view(shape)
        return [attention.attend(queries, tokens, call.out(), rows, weights)]

    def _across_frames(self, call: Call, history: History) -> Tensor:
        (queries, tokens), out = call.inputs, call.out()
        if not history.is_complete:
            history.add(tokens)
        if self.across == "clip" and not history.is_complete:
            return out  # this pass only fills the history
        rows = self._chunks(call.site, len(history.frames)).rows
        for index, back in enumerate(reversed(range(len(queries)))):
            seen = history.frames[: len(history.frames) - (back if self.across == "past" else 0)]
            attention.attend(queries[index, None], seen[None], out[index, None], rows)
        return out

    def _chunks(self, site: Site, seen_frames: int = 0) -> attention.Chunks:
        """Across frames, those for the clip's last frame, which take the most memory."""
        (queries, tokens), mode = site.inputs, site.mode
        size, pixels = (
            (tokens.frames, _count(site), tokens.channels),
            queries.height * queries.width,
        )
        if self.across != "frame":
            size = 1, max(seen_frames, mode.clip_frames) * _count(site), tokens.channels
        return attention.plan_chunks(size, pixels, mode.device, tokens.dtype, mode.scratch_elements)


@dataclass(eq=False)
class Projections(Op):
    """Three matmuls without a bias, whose outputs lie side by side. Packing makes them one."""

    query: Tensor
    key: Tensor
    value: Tensor

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=3 * len(self.query)),)

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        return Linear(torch.cat([self.query, self.key, self.value]), None).pack(graph, *inputs)

    def run(self, call: Call) -> list[Tensor]:
        raise AssertionError("it runs only once it is packed")


@dataclass(eq=False)
class SumKeys(InPlace):
    """Passes its input on. Its summary is linear attention's, for heads of this width."""

    width: int

    @property
    def has_summary(self) -> bool:
        return True

    def summary(self, y: Shape) -> Shape:
        heads = y.channels // (3 * self.width)
        return Shape(y.frames, heads, self.width, self.width + 1, torch.float32)

    def running_summary(self) -> "_RunningSum":
        return _RunningSum()

    def scratch_bytes(self, site: Site) -> float:
        return (
            _linear_bytes(site)
            + linear_attention.MOST_RUNS * self.summary(site.inputs[0]).size_bytes
        )

    def run(self, call: Call) -> list[Tensor]:
        x = self.start(call)
        if not call.site.summarizes:
            return [x]
        sums = linear_attention.sums(x, self.width)
        if call.running is None:
            return [x, sums]
        call.running.total += sums
        return [x]


@dataclass(eq=False)
class AttendLinearly(Op):
    """Its second input is the summary of SumKeys."""

    whole_inputs = (1,)

    eps: float

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=x.channels // 3),)

    def scratch_bytes(self, site: Site) -> float:
        return _linear_bytes(site)

    def run(self, call: Call) -> list[Tensor]:
        x, sums = call.inputs
        return [linear_attention.attend(x, sums, self.eps, call.out())]


class _RunningSum:
    total: Tensor | int = 0

    def result(self) -> Tensor | int:
        return self.total


def _linear_bytes(site: Site) -> float:
    """Without kernels, a strip's queries, keys and values have two copies each in fp32."""
    return 2 * 4 * min(site.inputs[0].elements, strips.elements(site.mode.device))


def _count(site: Site) -> int:
    return site.inputs[1].height * site.inputs[1].width
