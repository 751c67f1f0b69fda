"""The graph: ops in the order that they run, and what follows from their windows."""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.vae.graph.op import HEIGHT, POINTWISE, TIME, Op, Shape, Value, Windows

INPUT: Value = 0
Shapes = dict[Value, Shape]
_PLAIN_FIELDS = {bool, int, float}


class Node(NamedTuple):
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    summary: Value | None = None

    def local_inputs(self) -> Iterator[tuple[Value, Windows]]:
        """Those that it does not need whole."""
        for index, value in enumerate(self.inputs):
            if index not in self.op.whole_inputs:
                yield value, POINTWISE if index else self.op.windows

    @property
    def whole_inputs(self) -> list[Value]:
        return [self.inputs[index] for index in self.op.whole_inputs]


class Graph:
    """From INPUT to the last node's first output.

    Its caller's tensors are [items, channels, height, width], or if it `has_time`, [items,
    channels, frames, height, width]. Clips have one frame more than a multiple of `frame_step`,
    and the host drops any others. If it `is_derived`, lowering has just computed some tensors.

    An op that looks ahead gives each frame late. So a clip takes `lag` more positions than it has
    latent frames, and at each position every tensor is so many frames behind as its `delays` say.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        channels: int,
        *,
        has_time: bool = False,
        frame_step: int = 1,
        is_derived: bool = False,
    ) -> None:
        self.nodes, self.channels = tuple(nodes), channels
        self.has_time, self.frame_step, self.is_derived = has_time, frame_step, is_derived
        self.output = self.nodes[-1].outputs[0]

    def with_nodes(self, nodes: Sequence[Node]) -> "Graph":
        return Graph(nodes, self.channels, has_time=self.has_time, frame_step=self.frame_step)

    @functools.cached_property
    def has_statistics(self) -> bool:
        """Of the whole image, as GroupNorm takes them."""
        return any(node.summary and node.op.has_statistics for node in self.nodes)

    @functools.cached_property
    def links_frames(self) -> bool:
        """If not, a clip's frames are only so many images."""
        return self.has_time and any(node.op.windows.past_frames for node in self.nodes)

    @functools.cached_property
    def spanning(self) -> list[Node]:
        """The nodes that read more frames the longer a clip is."""
        return [node for node in self.nodes if node.op.span != "frame"]

    @functools.cached_property
    def delays(self) -> dict[Value, int]:
        """Of each activation, in its own frames."""
        found = {INPUT: 0}
        for node in self.nodes:
            time, delay = node.op.windows.time, found[node.inputs[0]]
            others = [found[value] for value, _ in node.local_inputs()][1:]
            delay = (delay + time.after) * time.scale
            assert all(other == delay for other in others) and (time.stride == 1 or not delay)
            found.update(dict.fromkeys(node.outputs, delay))
        return found

    @functools.cached_property
    def lag(self) -> int:
        return -(-self.delays[self.output] // self.stretches[self.output])

    @functools.cached_property
    def readers(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = {INPUT: []}
        for node in self.nodes:
            for value in node.inputs:
                found.setdefault(value, []).append(node)
            found.update((value, []) for value in node.outputs)
        return found

    @functools.cached_property
    def scales(self) -> dict[Value, int]:
        """Each activation's pixels to one of the coarsest, which are the latent's, along a side."""
        return self._ratios(HEIGHT)

    @functools.cached_property
    def stretches(self) -> dict[Value, int]:
        """The same for frames. A clip's first frame is always one frame."""
        return self._ratios(TIME)

    @functools.cached_property
    def side_multiple(self) -> int:
        """Of the input's sides. An op that takes whole patches cannot drop part of one."""
        return max(
            self.scales[INPUT] // self.scales[node.outputs[0]]
            if window.size == window.stride > 1
            else 1
            for node in self.nodes
            for window in [node.op.windows.height]
        )

    @functools.cached_property
    def least_side(self) -> int:
        """Of the input. Every tensor must have a pixel, and one that is reflected two."""
        least: dict[Value, int] = {}
        for op, (x, *_), outputs, _ in reversed(self.nodes):
            window = op.windows.height
            read = window.reads(range(max(least.get(value, 1) for value in outputs)))
            reflected = 1 + window.before * (op.border == "reflect")
            least[x] = max(least.get(x, 1), read.stop - window.after, reflected)
        return least[INPUT]

    def frames(self, value: Value, latent_frames: int) -> int:
        return max(0, 1 + (latent_frames - 1) * self.stretches[value])

    def frames_done(self, position: int, latent_frames: int) -> int:
        """Of the output, before that position in a clip of this length."""
        done = self.frames(self.output, position) - self.delays[self.output]
        return min(max(done, 0), self.frames(self.output, latent_frames))

    def latent_frames(self, input_frames: int) -> int:
        if not self.has_time or not input_frames:
            return input_frames
        whole = (input_frames - 1) // self.frame_step * self.frame_step
        return 1 + whole // self.stretches[INPUT]

    def shapes(self, x: Shape, *, is_first: bool = True) -> Shapes:
        shapes = {INPUT: x}
        for op, inputs, outputs, summary in self.nodes:
            x = shapes[inputs[0]]
            if (windows := op.windows) is not POINTWISE:
                time, height, width = windows
                frames = x.frames if is_first else x.frames * time.scale // time.stride
                x = Shape(frames, height.length(x.height), width.length(x.width), *x[3:])
            shapes.update(zip(outputs, op.outputs(x), strict=True))
            if summary is not None:
                shapes[summary] = op.summary(shapes[outputs[0]])
        return shapes

    def output_size(self, input_size: Sequence[int]) -> torch.Size:
        """Both as the caller has them."""
        items, channels, *time, height, width = input_size
        y = self._output_frame(channels, height, width)
        if self.has_time:
            time = [self.frames(self.output, self.latent_frames(count)) for count in time]
        return torch.Size((items, y.channels, *time, y.height, y.width))

    def flattened(self) -> tuple[list[Hashable], list[Tensor]]:
        """All that it says apart from its tensors' contents, and those tensors."""
        structure: list[Hashable] = [self.frame_step]
        tensors: list[Tensor] = []
        for op, inputs, _, _ in self.nodes:
            structure += type(op), inputs
            for field in op.__dict__.values():
                if type(field) in _PLAIN_FIELDS or not isinstance(field, Tensor):  # which is slow
                    structure.append(field)
                else:
                    structure += field.shape, field.stride(), field.dtype, field.device
                    tensors.append(field)
        return structure, tensors

    @functools.cached_property
    def _output_frames(self) -> dict[tuple[int, int, int], Shape]:
        return {}

    def _output_frame(self, *size: int) -> Shape:
        """The last is remembered, since every call asks, and a small decode would notice."""
        channels, height, width = size
        if (key := (channels, height, width)) not in self._output_frames:
            x = Shape(1, height, width, channels, torch.float32)
            self._output_frames = {key: self.shapes(x)[self.output]}
        return self._output_frames[key]

    def _ratios(self, axis: int) -> dict[Value, int]:
        windows = [node.op.windows[axis] for node in self.nodes]
        ratios = {INPUT: math.prod(window.stride for window in windows)}  # so that all divide it
        for (_, inputs, outputs, _), window in zip(self.nodes, windows, strict=True):
            for value in outputs:
                ratios[value] = ratios[inputs[0]] * window.scale // window.stride
        least = min(ratios.values())
        return {value: ratio // least for value, ratio in ratios.items()}


def summary_of(output: Value) -> Value:
    """Of the op that a Builder gave this output."""
    return output + 1


class Builder:
    """Adds nodes in the order that they are to run."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, op: Op, *inputs: Value) -> Value:
        output = 2 * len(self.nodes) + 2
        summary = summary_of(output) if op.has_summary else None
        self.nodes.append(Node(op, inputs, (output,), summary))
        return output

    def chain(self, x: Value, *ops: Op) -> Value:
        for op in ops:
            x = self.add(op, x)
        return x
