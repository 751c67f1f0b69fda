"""The tensors that the executor will ask for, in its order, and where in one block each goes."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.decode._shapes import Activation, activations
from labkit.decode._steps import (
    Cast,
    Conv,
    Crop,
    FoldedAttention,
    Fork,
    Residual,
    RmsNorm,
    Step,
    Steps,
    Stretch,
    ToFrames,
    Upsample,
    convolutions,
    next_norm,
)
from labkit.memory.planner import Buffer, Layout, lay_out
from labkit.memory.pool import ALIGNMENT_BYTES, Spec
from labkit.ops.attention import scratch_shape
from labkit.ops.causal import PAST_FRAMES


class Buffers(NamedTuple):
    specs: list[Spec]
    layout: Layout


def plan_buffers(
    steps: Steps, latent_shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Buffers:
    specs, buffers = list_buffers(steps, latent_shape, dtype, device)
    return Buffers(specs, lay_out(buffers, ALIGNMENT_BYTES))


def list_buffers(
    steps: Steps, latent_shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> tuple[list[Spec], list[Buffer]]:
    """From packed steps. This follows `execute` line by line, and a test holds the two together."""
    ledger = _Ledger(device)
    for index, (x, y) in enumerate(activations(steps, latent_shape, dtype)):
        ledger.follow(steps[index], x, y, isinstance(next_norm(steps, index), RmsNorm))
    ledger.free(ledger.x, ledger.activated)
    buffers = [
        Buffer(ledger.lowers[index], ledger.uppers[index], shape.numel() * dtype.itemsize)
        for index, (shape, dtype) in enumerate(ledger.specs)
    ]
    return [*ledger.specs], buffers


def list_pasts(
    steps: Steps, latent_shape: Sequence[int], dtype: torch.dtype
) -> dict[Tensor, Activation]:
    """The causal cache, by the weight that reads each part."""
    pasts = {}
    for step, (x, y) in zip(steps, activations(steps, latent_shape, dtype), strict=True):
        for weight, _ in convolutions(step):
            if weight.ndim == 5:
                pasts[weight] = x._replace(batch=PAST_FRAMES, channels=weight.shape[1])
            elif isinstance(step, ToFrames) and step.taps > 1:
                pasts[weight] = y._replace(batch=PAST_FRAMES)
    return pasts


class _Ledger:
    def __init__(self, device: torch.device) -> None:
        self._device, self._clock = device, itertools.count()
        self.specs: list[tuple[torch.Size, torch.dtype]] = []
        self.lowers: list[int] = []
        self.uppers: dict[int | None, int] = {}
        # The buffers that the executor holds between steps. The latent is not the pool's.
        self.x: int | None = None
        self.activated: int | None = None
        self._addend: int | None = None
        self._fork: tuple[int, Activation] | None = None

    def new(self, like: Activation, shape: torch.Size | None = None) -> int:
        self.specs.append((shape or like.shape, like.dtype))
        self.lowers.append(next(self._clock))
        return len(self.specs) - 1

    def free(self, *buffers: int | None) -> None:
        for buffer in buffers:
            self.uppers[buffer] = next(self._clock)

    def follow(self, step: Step, x: Activation, y: Activation, activates: bool) -> None:
        new, free = self.new, self.free
        free(self._addend)  # each step begins by adding it to x
        skip, self._addend = self.x, None
        match step:
            case Conv() | Upsample() | Cast():
                self.x = new(y)
                if isinstance(step, Upsample) and self._fork:
                    free(self._fork[0])
                    self._fork = None
                self.activated = new(y) if activates else None
                free(skip)
            case Residual(RmsNorm(), conv1):
                if step.shortcut is not None:
                    self.x = new(y)
                    free(skip)
                middle = new(y._replace(channels=len(conv1.weight)))
                free(self.activated)
                self.activated = new(y)
                free(middle)
                if not activates:
                    free(self.activated)
                    self.activated = None
            case Residual(_, conv1):
                normed, middle = new(x), new(y._replace(channels=len(conv1.weight)))
                free(normed)
                self.x, self._addend = new(y), skip if step.shortcut is None else None
                free(middle, None if step.shortcut is None else skip)
            case FoldedAttention():
                self._attend(step, x, y)
            case Stretch(conv):
                halves = new(x._replace(channels=len(conv.weight)) if conv else x)
                self.x = new(y)
                free(halves, skip)
            case Fork():
                self._fork = new(x), x
            case Crop():
                self.x = new(y)
                free(skip)
                if self._fork:
                    whole, like = self._fork
                    self._fork = new(like.cropped(step)), like.cropped(step)
                    free(whole)
            case ToFrames():
                free(new(y))

    def _attend(self, step: FoldedAttention, x: Activation, y: Activation) -> None:
        new, free, skip = self.new, self.free, self.x
        tokens, cropped, queries = new(x), new(y) if step.crop else None, new(y)
        free(cropped)
        mixed, tokens_shape = new(y), (x.batch, x.height * x.width, x.channels)
        scratch = scratch_shape(tokens_shape, self._device, x.dtype, step.queries)
        free(new(x, scratch) if scratch else None, tokens, queries)
        result = new(y)
        free(mixed)
        if not isinstance(step.norm, RmsNorm):
            self.x, self._addend = result, skip
            return
        self.activated = result
        if step.crop:
            self.x = new(y)
            free(skip)
