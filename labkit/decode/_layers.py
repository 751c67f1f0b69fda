"""Packed steps as a chain of layers with one convolution each: what strips flow through."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.decode._steps import (
    Cast,
    Conv,
    FoldedAttention,
    Norm,
    Residual,
    Steps,
    ToImage,
    Upsample,
    latent_channels,
)
from labkit.ops.epilogue import joined, shortcut_bias


class Layer(NamedTuple):
    """It reads the layer before it. The first is the latent, and the last is the image."""

    name: str
    dtype: torch.dtype
    scale: int  # its pixels to a latent pixel, along one side
    channels: int
    owed: Tensor | None = None  # a bias that whoever reads it must add
    norm: Norm | None = None  # of its input
    conv: Conv | None = None
    upsample: bool = False
    attention: FoldedAttention | None = None
    opens: bool = False  # whether it is the middle of a residual block
    closes: bool = False  # whether it ends one, and so adds the layer two before it
    shortcut: Tensor | None = None  # a 1×1 weight that comes before that addition
    added: Tensor | None = None  # the bias that is added with an unchanged input
    wraps: bool = False  # the last layer says it for all

    @property
    def halo(self) -> int:
        """The input rows that it needs beyond its own, on each side."""
        return 0 if self.conv is None else self.conv.weight.shape[2] // 2

    @property
    def pixel_bytes(self) -> int:
        return self.channels * self.dtype.itemsize

    def row_bytes(self, latent_width: int) -> int:
        return latent_width * self.scale * self.pixel_bytes


Layers = tuple[Layer, ...]


def layers_of(steps: Steps) -> Layers:
    return tuple(_layers(steps))


def lags(layers: Layers, base: int, end: int) -> Iterator[int]:
    """By how many of its own rows each layer trails `base`: the receptive field's radius."""
    yield (lag := 0)
    for layer in layers[base + 1 : end + 1]:
        yield (lag := (lag + layer.halo) * (2 if layer.upsample else 1))


def margin(layers: Layers, base: int, end: int) -> int:
    """The latent pixels to add on every side, so that circular padding needs no other care.

    They are copies from the opposite side. What zero padding then spoils lies within them.
    """
    *_, lag = lags(layers, base, end)
    return -(-lag // layers[end].scale) if layers[-1].wraps else 0


def _layers(steps: Steps) -> Iterator[Layer]:
    assert isinstance(steps[0], Conv)
    dtype, scale = steps[0].weight.dtype, 1

    def convolved(conv: Conv, norm: Norm | None = None) -> Layer:
        return Layer(type(step).__name__, dtype, scale, len(conv.weight), conv.bias, norm, conv)

    yield (last := Layer("Latent", dtype, scale, latent_channels(steps)))
    for step in steps:
        match step:
            case Cast():
                dtype = step.dtype
                continue
            case Conv():
                last = convolved(step)
            case Upsample(conv):
                scale *= 2
                last = convolved(conv)._replace(upsample=True)
            case Residual(Norm() as norm1, conv1, Norm() as norm2, conv2, shortcut):
                yield convolved(conv1, norm1)._replace(opens=True)
                last = _closing(convolved(conv2, norm2), conv2.bias, shortcut, last.owed)
            case FoldedAttention(Norm() as norm):
                last = Layer(
                    type(step).__name__, dtype, scale, last.channels, norm=norm,
                    attention=step, added=joined(step.out.bias, last.owed),
                )  # fmt: skip
            case ToImage(norm, conv, wraps):
                last = convolved(conv, norm)._replace(wraps=wraps)
        yield last


def _closing(layer: Layer, bias: Tensor, shortcut: Conv | None, owed: Tensor | None) -> Layer:
    if shortcut is None:
        return layer._replace(closes=True, owed=None, added=joined(bias, owed))
    owed = shortcut_bias(*shortcut, owed) + bias
    return layer._replace(closes=True, owed=owed, shortcut=shortcut.weight)
