"""Ops without weights that change the resolution, or regroup the channels."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from labkit.ops import rearrange
from labkit.ops.moves import copy_pixels
from labkit.vae.graph.op import Call, Op, Packing, Shape, Site, Value, Window, Windows

Patch = tuple[int, int]  # frames, and pixels a side
# Gives the output's patch from the input's, both [channels, frames, down, across]. A further axis
# in front holds terms to take the mean of. It is also given the op, and whether this is a clip's
# first frame.
Layout = Callable[[Tensor, "Rearrange", bool], Tensor]


@dataclass(eq=False)
class Nearest(Op):
    """Upsamples by 2×2."""

    folds: bool = True  # whether it may become part of the convolution after it

    @property
    def windows(self) -> Windows:
        return Windows(height=Window(scale=2), width=Window(scale=2))

    def run(self, call: Call) -> list[Tensor]:
        x, out = call.inputs[0], call.out()
        places = out.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        copy_pixels(places, x[:, :, None, :, None].expand_as(places))
        return [out]


@dataclass(eq=False)
class Rearrange(Op):
    """Any move of numbers between channels, space and time, with any repeats and means.

    Packing runs `layout` on one patch of indices, and keeps the result as a table. A clip's first
    frame stands for all of its patch's frames, and gives only the last of the output's.
    """

    layout: Layout
    inputs: int  # channels
    channels: int
    down: Patch = (1, 1)  # of the input
    up: Patch = (1, 1)  # of the output
    tables: tuple[rearrange.Table, ...] = ()  # for later frames, and for the first

    @property
    def windows(self) -> Windows:
        time, side = (Window(n, n, scale=m) for n, m in zip(self.down, self.up, strict=True))
        return Windows(time, side, side)

    def outputs(self, x: Shape) -> tuple[Shape]:
        return (x._replace(channels=self.channels),)

    def scratch_bytes(self, site: Site) -> float:
        table = self.tables[site.mode.is_first]
        return rearrange.scratch_bytes(site.inputs[0].size, table, site.mode.device)

    def pack(self, graph: Packing, *inputs: Value) -> Value:
        tables = tuple(self._table(is_first, graph.device) for is_first in (False, True))
        return graph.add(replace(self, tables=tables), *inputs)

    def run(self, call: Call) -> list[Tensor]:
        table = self.tables[call.site.mode.is_first]
        return [rearrange.rearrange(call.inputs[0], table, call.out())]

    def _table(self, is_first: bool, device: torch.device) -> rearrange.Table:
        frames, side = 1 if is_first else self.down[0], self.down[1]
        count = frames * side**2 * self.inputs
        patch = torch.arange(count, dtype=torch.int32, device="cpu").view(frames, side, side, -1)
        sources = self.layout(patch.expand(self.down[0], -1, -1, -1).movedim(3, 0), self, is_first)
        sources = (sources if sources.ndim == 5 else sources[None]).movedim(1, 4)
        sources = sources[:, -1:] if is_first else sources
        assert sources.shape[2:] == (self.up[1], self.up[1], self.channels)
        has_zeros = bool((sources == rearrange.ZERO).any())
        return rearrange.Table(sources.contiguous().to(device), frames, side, has_zeros)
