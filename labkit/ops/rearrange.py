"""Each patch of the output is gathered from one patch of the input, by a table."""

from typing import NamedTuple

import torch
from torch import Tensor

from labkit import devices
from labkit.ops import strips

ZERO = -1  # in a table, in place of a source
_STRIP_SHARE = 1 / 4  # since a strip has several temporaries


class Table(NamedTuple):
    """A source is an index into the input's patch, of [frames, side, side, channels]."""

    sources: Tensor  # [terms, frames, side, side, channels]. Each output is the mean of its terms
    frames: int  # of the input's patch
    side: int
    has_zeros: bool


def rearrange(x: Tensor, table: Table, out: Tensor) -> Tensor:
    """Both are dense. Rows and columns that fill no patch are dropped."""
    if devices.runs_triton(x.device):
        from labkit.ops.kernels import gather_patches

        gather_patches.gather(x, table.sources, table.frames, table.side, out)
        return out
    into = _patches(out, *table.sources.shape[1:3])
    patches = _patches(x, table.frames, table.side)
    rows = _strip_rows(x.shape, table)
    for frame, target in zip(patches, into, strict=True):
        for strip, part in zip(frame.split(rows), target.split(rows), strict=True):
            part.copy_(_gathered(strip.flatten(2), table).view(part.shape))
    return out


def scratch_bytes(size: torch.Size, table: Table, device: torch.device) -> int:
    if devices.runs_triton(device):
        return 0
    rows = min(_strip_rows(size, table), size[1] // table.side)
    return 4 * 4 * rows * _row_elements(size, table) + 3 * 4 * table.sources[0].numel()


def _gathered(patches: Tensor, table: Table) -> Tensor:
    terms, patches = table.sources.flatten(1), patches.flatten(0, 1)
    if len(terms) == 1 and not table.has_zeros:
        return patches.index_select(1, terms[0])
    total = patches.new_zeros(len(patches), terms.shape[1], dtype=torch.float32)
    for sources in terms:
        total += patches.index_select(1, sources.clamp(0)).masked_fill_(sources == ZERO, 0)
    return total.div_(len(terms))


def _patches(x: Tensor, frames: int, side: int) -> Tensor:
    """A view of [in time, down, across, frames, side, side, channels]."""
    x = x[:, : x.shape[1] // side * side, : x.shape[2] // side * side]
    split = x.unflatten(2, (-1, side)).unflatten(1, (-1, side)).unflatten(0, (-1, frames))
    return split.permute(0, 2, 4, 1, 3, 5, 6)


def _row_elements(size: torch.Size, table: Table) -> int:
    patch = max(table.frames * table.side**2 * size[3], table.sources[0].numel())
    return patch * (size[2] // table.side)


def _strip_rows(size: torch.Size, table: Table) -> int:
    elements = _STRIP_SHARE * strips.elements(table.sources.device)
    return max(1, int(elements) // _row_elements(size, table))
