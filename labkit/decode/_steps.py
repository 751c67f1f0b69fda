"""The steps that every VAE is lowered to. They hold the host's tensors until they are packed."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor


class Conv(NamedTuple):
    """Stride 1, and padding that keeps the size."""

    weight: Tensor  # [out, in, k, k]; or if it is causal in time, [out, in, 3, k, k]
    bias: Tensor


class Linear(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor


class Norm(NamedTuple):
    """GroupNorm."""

    weight: Tensor
    bias: Tensor
    groups: int
    eps: float


class RmsNorm(NamedTuple):
    """`x / |x| * scale * weight`, over each pixel's channels. Packing makes the scale 1."""

    weight: Tensor
    scale: float


class Residual(NamedTuple):
    """`shortcut(x) + conv2(silu(norm2(conv1(silu(norm1(x))))))`."""

    norm1: Norm | RmsNorm
    conv1: Conv
    norm2: Norm | RmsNorm
    conv2: Conv
    shortcut: Conv | None


class Attention(NamedTuple):
    """`x +` single-head self-attention over `norm(x)`. Packing turns it into FoldedAttention."""

    norm: Norm | RmsNorm
    query: Linear
    key: Linear
    value: Linear
    out: Linear


class Crop(NamedTuple):
    """Only tiles have it."""

    rows: range
    columns: range

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)


class FoldedAttention(NamedTuple):
    """`x + out(softmax(query(n) @ n.T) @ n)`, where `n = norm(x)`."""

    norm: Norm | RmsNorm
    query: Linear
    out: Linear
    crop: Crop | None = None  # of the result: all pixels are still attended to
    queries: int | None = None  # in a chunk, if not the op's own choice


class Upsample(NamedTuple):
    """Nearest 2×, then a 3×3 convolution. Solvers fold the two into one."""

    conv: Conv
    joins: int = 0  # if it adds what the last Fork set aside: the frames that each of those becomes


class Stretch(NamedTuple):
    """Two frames from each: the halves of a convolution's channels. The first frame has none."""

    conv: Conv | None


class Fork(NamedTuple):
    """Sets a copy aside, for the next upsampling."""


class Cast(NamedTuple):
    """The steps after it compute in another dtype. Only packing adds it."""

    dtype: torch.dtype


class ToImage(NamedTuple):
    """`conv(silu(norm(x)))`, channels first: the last step."""

    norm: Norm
    conv: Conv
    wraps: bool = False  # whether every step pads circularly, for a seamless texture


class ToFrames(NamedTuple):
    """As ToImage, within −1..1. A pixel's channels are a patch of so many pixels a side.

    Packing makes the convolution 2-D, with outputs for each of its `taps` in time.
    """

    norm: RmsNorm
    conv: Conv
    patch: int
    taps: int = 3


Step = (
    Conv | Residual | Attention | FoldedAttention | Upsample | Stretch | Fork | Crop | Cast
    | ToImage | ToFrames
)  # fmt: skip
Steps = tuple[Step, ...]


class Lowered(NamedTuple):
    """A host's VAE as it is just now."""

    steps: Steps
    structure: list[Hashable]
    tensors: list[Tensor]
    device: torch.device  # where the host would compute, wherever the tensors lie
    dtype: torch.dtype  # of the host's image
    stays: bool  # whether the host keeps the tensors on that device between calls


def flatten(steps: Steps) -> tuple[list[Hashable], list[Tensor]]:
    """All that the steps say apart from their tensors' contents, and those tensors."""
    structure: list[Hashable] = []
    tensors: list[Tensor] = []
    todo: list[object] = [steps]
    while todo:
        node = todo.pop()
        if isinstance(node, tuple):
            structure.append(type(node))
            todo.extend(node)
        elif isinstance(node, Tensor):
            structure.append((node.shape, node.stride(), node.dtype, node.device))
            tensors.append(node)
        else:
            structure.append(node)
    return structure, tensors


def next_norm(steps: Steps, index: int) -> Norm | RmsNorm | None:
    """The norm that a step's output goes straight into. An RMS norm counts only with its SiLU."""
    match steps[index + 1] if index + 1 < len(steps) else None:
        case Fork():
            return next_norm(steps, index + 1)
        case Residual(norm) | ToImage(norm) | ToFrames(norm) | FoldedAttention(Norm() as norm):
            return norm
    return None


def is_causal(steps: Steps) -> bool:
    """Whether they are of the family that decodes clips."""
    return isinstance(steps[-1], ToFrames)


def convolutions(step: Step) -> tuple[Conv, ...]:
    """Those that the activation passes one after another."""
    match step:
        case Conv():
            return (step,)
        case Residual():
            return step.conv1, step.conv2
        case Upsample(conv) | Stretch(Conv() as conv) | ToImage(_, conv) | ToFrames(_, conv):
            return (conv,)
    return ()


def latent_channels(steps: Steps) -> int:
    assert isinstance(steps[0], Conv)
    return steps[0].weight.shape[1]
