"""What a primitive op says about itself. Plans and the interpreter know nothing else of it."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from labkit import devices
from labkit.ops import strips
from labkit.ops.conv.convolver import Convolver
from labkit.ops.conv.problem import Problem

TIME, HEIGHT, WIDTH = range(3)
Value = int  # names a tensor in a graph


class Shape(NamedTuple):
    """Activations are channels-last."""

    frames: int  # of a clip, or a batch of images
    height: int
    width: int
    channels: int
    dtype: torch.dtype

    @property
    def size(self) -> torch.Size:
        return torch.Size(self[:4])

    @property
    def pixels(self) -> int:
        return self.frames * self.height * self.width

    @property
    def elements(self) -> int:
        return self.pixels * self.channels

    @property
    def size_bytes(self) -> int:
        return self.elements * self.dtype.itemsize

    def length(self, axis: int) -> int:
        return self[:3][axis]

    def with_height(self, height: int) -> "Shape":
        return Shape(self.frames, height, self.width, self.channels, self.dtype)


class Window(NamedTuple):
    """How an op reads its input along one axis. Each position of it gives `scale` outputs."""

    size: int = 1
    stride: int = 1
    before: int = 0  # padding
    after: int = 0
    scale: int = 1

    def length(self, input_length: int) -> int:
        positions = (input_length + self.before + self.after - self.size) // self.stride + 1
        return positions * self.scale

    def makes(self, inputs: range) -> range:
        """The outputs of these inputs alone, if they are padded as the whole would be."""
        start = inputs.start // self.stride * self.scale
        return range(start, start + self.length(len(inputs)))

    def depends_on(self, outputs: range) -> range:
        """For a tile, which must begin at a whole stride. A filter after an upsampling spans so
        many of the finer pixels.
        """
        if self.scale == 1:
            read = self.reads(outputs)
            return range(read.start // self.stride * self.stride, read.stop)
        start, stop = outputs.start - self.before, outputs.stop - self.before + self.size - 1
        return range(start // self.scale, -(-stop // self.scale))

    @property
    def keeps_length(self) -> bool:
        return self.stride == self.scale and self.before + self.after == self.size - 1

    def reads(self, outputs: range) -> range:
        """The inputs that these outputs need. Those outside the tensor are padding."""
        first, last = outputs.start // self.scale, (outputs.stop - 1) // self.scale
        return range(
            first * self.stride - self.before, last * self.stride - self.before + self.size
        )


class Windows(NamedTuple):
    """What the window in time overlaps by is kept as the op's past.

    If it looks ahead, that is its `after`, and its output comes so many frames late.
    """

    time: Window = Window()
    height: Window = Window()
    width: Window = Window()

    @property
    def past_frames(self) -> int:
        return self.time.size - self.time.stride


POINTWISE = Windows()


class Mode(NamedTuple):
    """How a graph is being run."""

    device: torch.device
    half_sums: bool = False  # whether fp16 products may be summed in fp16
    is_first: bool = True  # each frame is a clip's first, as every image is
    # In a strip, an op's input comes with the rows above and below it, which may be padding.
    is_strip: bool = False
    scratch_elements: int | None = None  # of a frame: a limit for ops that work in chunks
    clip_frames: int = 1  # latent frames, for ops that span the clip


class Site(NamedTuple):
    """All that one call of an op depends on, apart from the numbers."""

    mode: Mode
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]  # without the summary
    into: bool  # whether the first output is given to the op
    summarizes: bool = False  # whether the op's summary is wanted


class Call(NamedTuple):
    site: Site
    inputs: list[Tensor]
    outs: list[Tensor | None]
    workspace: Tensor | None
    past: Tensor | None  # the frames before the first input's. The op brings them up to date
    running: Any  # in strips, what `Op.running_summary` gave. In a clip, the op's history
    convolver: Convolver

    def out(self, index: int = 0) -> Tensor:
        """Where that output goes."""
        if (given := self.outs[index]) is not None:
            return given
        shape = self.site.outputs[index]
        return torch.empty(shape.size, dtype=shape.dtype, device=self.site.mode.device)


class Packing(Protocol):
    """The graph that an op adds its packed form to."""

    dtype: torch.dtype  # that the op is to compute in
    device: torch.device
    is_coarsest: bool  # whether the op works at the latent's resolution
    is_last_product: bool  # whether no later op has weights
    has_statistics: bool  # as the graph's

    def add(self, op: "Op", *inputs: Value) -> Value: ...

    def follows_folded_upsampling(self, x: Value) -> bool: ...


@dataclasses.dataclass(eq=False)
class Op(ABC):
    """By default an op is pointwise, has one output like its first input, and needs no memory."""

    @abstractmethod
    def run(self, call: Call) -> Sequence[Tensor]:
        """The outputs, and then the summary if it is wanted. Only `overwrites` may be changed."""

    @property
    def whole_inputs(self) -> tuple[int, ...]:
        """Those that it reduces over in space, and so needs whole. That makes it a barrier."""
        return ()

    @property
    def windows(self) -> Windows:
        """Of the first input. The others are read pointwise, or whole."""
        return POINTWISE

    @property
    def border(self) -> str:
        """What lies beyond the image's borders: "zeros", "circular", "replicate" or "reflect"."""
        return "zeros"

    @property
    def wraps(self) -> bool:
        return self.border == "circular"

    @property
    def repeats_frames(self) -> bool:
        """Whether the clip's first and last frames lie beyond its ends, and not zeros."""
        return False

    @property
    def span(self) -> str:
        """The frames that its whole inputs are of: its own "frame", all the "past" ones too, or the
        whole "clip". For the last two it is given a `History`.
        """
        return "frame"

    @property
    def overwrites(self) -> int | None:
        """An input whose memory the first output may take."""
        return None

    def outputs(self, x: Shape) -> tuple[Shape, ...]:
        """`x` is the first input, with the frames, height and width that the windows give it."""
        return (x,)

    @property
    def has_summary(self) -> bool:
        """Whether it also gives a result that sums up the whole image, as statistics do."""
        return False

    @property
    def has_statistics(self) -> bool:
        """Whether that summary is a norm's."""
        return False

    def summary(self, y: Shape) -> Shape:
        """`y` is its first output."""
        raise NotImplementedError

    def running_summary(self) -> Any:
        """Gathers the summary over strips. Its `result()` is the whole image's."""
        raise NotImplementedError

    def flops(self, site: Site) -> float:
        """Of its matrix products."""
        return 0

    def convolution(self, site: Site) -> tuple[Problem, Tensor] | None:
        """What it hands to a solver, and the weight."""
        return None

    def workspace(self, site: Site) -> Shape | None:
        """A large temporary, which plans place among the activations.

        Fewer frames or pixels must not need more, since they get the place of the largest chunk's.
        """
        return None

    def scratch_bytes(self, site: Site) -> float:
        """The peak of its other temporaries, apart from a solver's."""
        return 0

    def still(self) -> "Op | None":
        """The op for clips of one frame. None if it then does nothing."""
        return self

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        """Add the ops that compute this one, with weights that share no memory with the host's."""
        return graph.add(self, *inputs)

    def taking_bias(self, index: int, bias: Tensor) -> "Op | None":
        """The op for an input that still lacks this bias, if making up for that is free."""
        return None


def elementwise_bytes(x: Shape, device: torch.device) -> float:
    """The scratch of a pass over `x`. Without Triton, that works on an fp32 copy of each strip."""
    if devices.runs_triton(device):
        return 0
    strip = min(x.elements, max(strips.elements(device), x.frames * x.channels))
    # On a CPU, an op on mixed dtypes also makes fp32 copies of its input and its output.
    widened_bytes = 0 if x.dtype == torch.float32 or device.type == "cuda" else 8
    return strip * (4 + 4 / x.channels + widened_bytes) + 128 * x.frames * x.channels


def in_fp32(vector: Tensor, device: torch.device) -> Tensor:
    """A copy. Biases and norms are packed in fp32, whatever the precision."""
    return vector.to(device, torch.float32, memory_format=torch.contiguous_format, copy=True)
