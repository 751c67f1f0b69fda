"""Ops without weights that change the resolution."""

from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.vae.graph.op import Call, Op, Shape, Site, Window, Windows
from labkit.vae.graph.ops.elementwise import copy_pixels


@dataclass(eq=False)
class Nearest(Op):
    """Upsamples by 2×2."""

    folds: bool = True  # whether it may become part of the convolution after it

    @property
    def windows(self) -> Windows:
        return _upsampling(2)

    def run(self, call: Call) -> list[Tensor]:
        x, out = call.inputs[0], call.out()
        places = _patches(out, 2).movedim(3, -1)
        copy_pixels(places, x[:, :, :, None, None].expand_as(places))
        return [out]


@dataclass(eq=False)
class DepthToSpace(Op):
    """A pixel's channels become a patch. They are ordered by colour, then across, then down."""

    side: int

    @property
    def windows(self) -> Windows:
        return _upsampling(self.side)

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=x.channels // self.side**2),)

    def run(self, call: Call) -> list[Tensor]:
        x, out = call.inputs[0], call.out()
        _patches(out, self.side).mT.copy_(x.unflatten(3, (-1, self.side, self.side)))
        return [out]


@dataclass(eq=False)
class SpaceToDepth(Op):
    """The inverse of DepthToSpace."""

    side: int

    @property
    def windows(self) -> Windows:
        return _downsampling(self.side)

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=x.channels * self.side**2),)

    def run(self, call: Call) -> list[Tensor]:
        x, out = call.inputs[0], call.out()
        out.unflatten(3, (-1, self.side, self.side)).copy_(_patches(x, self.side).mT)
        return [out]


@dataclass(eq=False)
class Repeat(Op):
    """A shortcut past an upsampling by 2×2 pixels and by `frames`, which is 1 or 2.

    Several input channels become one of its `channels`, and each is repeated over its share of
    those places. A clip's first frame is not stretched, and takes the last of its frames.
    """

    channels: int
    frames: int

    @property
    def windows(self) -> Windows:
        return _upsampling(2, self.frames)

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=self.channels),)

    def run(self, call: Call) -> list[Tensor]:
        x, out = call.inputs[0], call.out()
        halves = 1 + self.frames  # each halving of the places is an axis: time, down and across
        varying = (x.shape[3] // self.channels).bit_length() - 1
        places = x.unflatten(3, (self.channels, *[2] * varying, *[1] * (halves - varying)))
        places = places if self.frames == 2 else places.unsqueeze(4)
        places = places[:, :, :, :, -1:] if call.site.mode.is_first else places
        # Picking channels apart is slow, so only the first of places that are alike is filled so.
        places = places.movedim(3, -1)
        patches = _patches(out, 2).unflatten(0, (len(x), -1)).permute(0, 2, 3, 1, 5, 6, 4)
        filled = [slice(count) for count in places.shape[3:6]]
        copy_pixels(patches[:, :, :, *filled], places)
        for axis in range(3):
            source, filled[axis] = patches[:, :, :, *filled], slice(None)
            if source.shape[3 + axis] < patches.shape[3 + axis]:
                copy_pixels(patches[:, :, :, *filled].narrow(3 + axis, 1, 1), source)
        return [out]


@dataclass(eq=False)
class Mean(Op):
    """A shortcut past a downsampling by `side` pixels and by `frames`, each of which is 1 or 2.

    Each input channel becomes several of its `channels`, which are the means of their shares of
    those places. Before a clip's first frame comes one of zeros.
    """

    channels: int
    frames: int
    side: int

    @property
    def windows(self) -> Windows:
        return _downsampling(self.side, self.frames)

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=self.channels),)

    def scratch_bytes(self, site: Site) -> float:
        x, y = site.inputs[0], site.outputs[0]
        is_widened = site.mode.device.type == "cpu" and x.dtype != torch.float32
        return 4 * (x.elements + y.elements) if is_widened else 0

    def run(self, call: Call) -> list[Tensor]:
        x, out = call.inputs[0], call.out()
        places, shares = _patches(x, self.side), self.channels // x.shape[3]
        target = out.unflatten(3, (-1, shares))
        if self.frames == 1:
            _mean(places, target)
        elif not call.site.mode.is_first:
            _mean(places.unflatten(0, (-1, 2)).movedim(1, 4), target)
        elif shares == 1:
            _mean(places, target).mul_(0.5)
        else:
            target[..., : shares // 2] = 0
            _mean(places, target[..., shares // 2 :])
        return [out]


def _mean(places: Tensor, target: Tensor) -> Tensor:
    """`places` ends in axes of 2 or 1. The first of them become `target`'s last, which is split."""
    kept = target.shape[4].bit_length() - 1
    places = places.squeeze(tuple(range(4, places.ndim))).unsqueeze(-1)
    split = target.unflatten(4, (*[2] * kept, 1)).squeeze(-1)
    torch.mean(places, tuple(range(4 + kept, places.ndim)), out=split)
    return target


def _patches(x: Tensor, side: int) -> Tensor:
    """A view of [frames, rows, columns, channels, down, across]."""
    return x.unflatten(2, (-1, side)).unflatten(1, (-1, side)).permute(0, 1, 3, 5, 2, 4)


def _upsampling(side: int, frames: int = 1) -> Windows:
    return Windows(Window(scale=frames), Window(scale=side), Window(scale=side))


def _downsampling(side: int, frames: int = 1) -> Windows:
    return Windows(Window(frames, frames), Window(side, side), Window(side, side))
