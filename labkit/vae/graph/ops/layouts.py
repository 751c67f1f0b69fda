"""The layouts of `Rearrange` that several families share, and two parts to build others from.

An order names the axes that a pixel's channels stand for, from the slowest: `c` for the channels
that remain, and `t`, `h` and `w` for the places in time, height and width.
"""

from torch import Tensor

from labkit.vae.graph.ops.resample import Patch, Rearrange


def to_places(channels: Tensor, patch: Patch, order: str = "cthw") -> Tensor:
    """One pixel's channels as a patch."""
    sizes = {"c": -1, "t": patch[0], "h": patch[1], "w": patch[1]}
    return channels.reshape([sizes[axis] for axis in order]).permute(*map(order.index, "cthw"))


def to_channels(patch: Tensor, order: str = "cthw") -> Tensor:
    """The opposite."""
    return patch.permute(*map("cthw".index, order)).reshape(-1, 1, 1, 1)


def means(channels: Tensor, count: int) -> Tensor:
    """One pixel's channels as so many, each the mean of a run of neighbours."""
    return channels.unflatten(0, (count, -1)).transpose(0, 1)


def repeated(patch: Tensor, op: Rearrange, is_first: bool) -> Tensor:
    """Depth to space, after each channel has been repeated as often as that needs, if at all."""
    count = op.channels * op.up[0] * op.up[1] ** 2 // op.inputs
    return to_places(patch.repeat_interleave(count, 0), op.up)


def averaged(patch: Tensor, op: Rearrange, is_first: bool) -> Tensor:
    """Space to depth, and then the means of as many neighbours as the channels need, if any."""
    return means(to_channels(patch), op.channels)


def patchify(side: int, colours: int) -> Rearrange:
    """Wan's and LTX's patches of pixels go by colour, then across, then down."""
    return Rearrange(_patchified, colours, colours * side**2, down=(1, side))


def unpatchify(side: int, channels: int) -> Rearrange:
    return Rearrange(_unpatchified, channels, channels // side**2, up=(1, side))


def _patchified(patch: Tensor, op: Rearrange, is_first: bool) -> Tensor:
    return to_channels(patch, "ctwh")


def _unpatchified(patch: Tensor, op: Rearrange, is_first: bool) -> Tensor:
    return to_places(patch, op.up, "ctwh")
