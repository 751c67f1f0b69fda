"""The steps that every VAE is lowered to. They hold the host's tensors until they are packed."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor


class Conv(NamedTuple):
    """Stride 1, and padding that keeps the size."""

    weight: Tensor  # [out, in, k, k]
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


class Residual(NamedTuple):
    """`shortcut(x) + conv2(silu(norm2(conv1(silu(norm1(x))))))`."""

    norm1: Norm
    conv1: Conv
    norm2: Norm
    conv2: Conv
    shortcut: Conv | None


class Attention(NamedTuple):
    """`x +` single-head self-attention over `norm(x)`. Packing turns it into FoldedAttention."""

    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    out: Linear


class FoldedAttention(NamedTuple):
    """`x + out(softmax(query(n) @ n.T) @ n)`, where `n = norm(x)`."""

    norm: Norm
    query: Linear
    out: Linear


class Upsample(NamedTuple):
    """Nearest 2×, then a 3×3 convolution. Solvers fold the two into one."""

    conv: Conv


class Cast(NamedTuple):
    """The steps after it compute in another dtype. Only packing adds it."""

    dtype: torch.dtype


class ToImage(NamedTuple):
    """`conv(silu(norm(x)))`, channels first: the last step."""

    norm: Norm
    conv: Conv
    wraps: bool = False  # whether every step pads circularly, for a seamless texture


Step = Conv | Residual | Attention | FoldedAttention | Upsample | Cast | ToImage
Steps = tuple[Step, ...]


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


def is_normed(steps: Steps, index: int) -> bool:
    """Whether a step's output goes straight into a norm."""
    return index + 1 < len(steps) and not isinstance(steps[index + 1], Conv | Upsample | Cast)


def latent_channels(steps: Steps) -> int:
    assert isinstance(steps[0], Conv)
    return steps[0].weight.shape[1]
