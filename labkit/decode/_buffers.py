"""The tensors that the executor will ask for, in its order, and where in one block each goes."""

import itertools
from typing import NamedTuple

import torch

from labkit.decode._steps import Cast, Conv, FoldedAttention, Residual, Steps, Upsample
from labkit.memory._planner import Buffer, Layout, lay_out
from labkit.memory._pool import ALIGNMENT_BYTES, Spec
from labkit.ops._attention import scratch_shape


class Buffers(NamedTuple):
    specs: list[Spec]
    layout: Layout


def plan_buffers(
    steps: Steps, latent_shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Buffers:
    specs, buffers = list_buffers(steps, latent_shape, dtype, device)
    return Buffers(specs, lay_out(buffers, ALIGNMENT_BYTES))


def list_buffers(
    steps: Steps, latent_shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> tuple[list[Spec], list[Buffer]]:
    """From packed steps. This follows `execute` line by line, and a test holds the two together."""
    batch, channels, height, width = latent_shape
    clock = itertools.count()
    specs: list[tuple[torch.Size, torch.dtype]] = []
    lowers: list[int] = []
    uppers: dict[int | None, int] = {}

    def new(shape: torch.Size | None = None) -> int:
        specs.append((shape or torch.Size((batch, height, width, channels)), dtype))
        lowers.append(next(clock))
        return len(specs) - 1

    def free(*buffers: int | None) -> None:
        for buffer in buffers:
            uppers[buffer] = next(clock)

    x = addend = None  # the latent is not the pool's
    for step in steps:
        free(addend)  # each step begins by adding it to x
        skip, addend = x, None
        match step:
            case Conv(weight, _):
                channels = weight.shape[0]
                x = new()
            case Upsample(Conv(weight, _)):
                height, width, channels = 2 * height, 2 * width, weight.shape[0]
                x = new()
            case Cast():
                dtype = step.dtype
                x = new()
            case Residual(_, conv1, _, conv2, shortcut):
                normed, channels = new(), conv1.weight.shape[0]
                middle, channels = new(), conv2.weight.shape[0]
                free(normed)
                x, addend = new(), skip if shortcut is None else None
                free(middle)
            case FoldedAttention():
                tokens, queries, mixed = new(), new(), new()
                scratch = scratch_shape((batch, height * width, channels), device, dtype)
                free(new(scratch) if scratch else None, tokens, queries)
                x, addend = new(), skip
                free(mixed)
        if addend is None:
            free(skip)
    buffers = [
        Buffer(lowers[index], uppers[index], shape.numel() * dtype.itemsize)
        for index, (shape, dtype) in enumerate(specs)
    ]
    return [*specs], buffers
