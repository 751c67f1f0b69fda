"""Padding that a convolution does not do itself, and its opposite."""

from dataclasses import dataclass

from torch import Tensor

from labkit.ops.moves import copy_pixels, pad
from labkit.vae.graph.op import Call, Op, Shape, Window, Windows


@dataclass(eq=False)
class Pad(Op):
    """So many pixels above and to the left, and below and to the right."""

    before: int
    after: int
    circular: bool = False

    @property
    def windows(self) -> Windows:
        side = Window(before=self.before, after=self.after)
        return Windows(height=side, width=side)

    @property
    def border(self) -> str:
        return "circular" if self.circular else "zeros"

    def run(self, call: Call) -> list[Tensor]:
        top = 0 if call.site.mode.is_strip else self.before
        return [pad(call.out(), call.inputs[0], top, self.before, self.border)]


@dataclass(eq=False)
class PadChannels(Op):
    """Adds channels of zeros, up to this count."""

    channels: int

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=self.channels),)

    def run(self, call: Call) -> list[Tensor]:
        x, out = call.inputs[0], call.out().zero_()
        out[..., : x.shape[3]] = x
        return [out]


@dataclass(eq=False)
class Crop(Op):
    """Crops a tile's halo."""

    rows: range
    columns: range

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(height=len(self.rows), width=len(self.columns)),)

    def run(self, call: Call) -> list[Tensor]:
        return [copy_pixels(call.out(), cropped(call.inputs[0], self.rows, self.columns))]


def cropped(x: Tensor, rows: range, columns: range) -> Tensor:
    return x[:, rows.start : rows.stop, columns.start : columns.stop]
