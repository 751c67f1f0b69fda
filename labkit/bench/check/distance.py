"""How far a tensor is from the reference's: as a whole, and at its worst element."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Roomy for another order of summation; far too tight for a wrong index or a missing term.
TOLERANCES = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 5e-3,
    torch.bfloat16: 2e-2,
}
# Among millions of rounding errors the largest is six times the typical one. A dropped row or tile
# is forty times the tolerance or more.
ELEMENT_FACTOR = 8
_NEIGHBOURS = 64  # an element that is small by chance has the rounding of the large ones beside it
# A deep network has spots that magnify any rounding. They get up to this many times the room.
_MOST_SENSITIVITY = 4
_ELEMENT_ROUNDINGS = 4  # of a tensor that is updated in place, in a few steps
# These bound the float64 copies. On a CPU they then stay in the cache.
_CHUNK_ELEMENTS, _CPU_CHUNK_ELEMENTS = 2**22, 2**15


class Distance(NamedTuple):
    whole: float  # ‖got − want‖ / ‖want‖
    element: float  # the largest |got − want| / (|want| + the typical size of want)
    worst: int  # that element's index, as if the tensor were flat
    has_other_nans: bool

    def is_within(self, tolerance: float) -> bool:
        is_near = self.whole <= tolerance and self.element <= ELEMENT_FACTOR * tolerance
        return is_near and not self.has_other_nans


class _Chunk(NamedTuple):
    start: int
    gap: Tensor
    size: Tensor  # what the gap is held against
    rounding: Tensor | float  # so much of the gap does not count
    has_other_nans: Tensor


class _Norms(NamedTuple):
    gap: float
    size: float
    rounding: float
    # Over the elements that are not zero, or a mask would make the others' rounding look large.
    typical: float
    has_other_nans: bool


def distance(
    got: Tensor, want: Tensor, before: Tensor | None, room: Tensor | None = None
) -> Distance:
    """If `want` is an update of `before`, errors count against the update: beside a large weight,
    a small step in the wrong direction would look right. `room` is from `sensitivity`.
    """
    before = _if_nearer_than_zero(before, want)
    norms, worst, at = _norms(got, want, before), 0.0, 0
    for chunk, errors in _errors(got, want, before, norms.typical):
        if room is not None:
            rows = _blocks(errors)
            own = room[chunk.start // _NEIGHBOURS :][: len(rows), None]
            errors = (rows / own).flatten()[: len(errors)]
        if (error := errors.max().item()) > worst:
            worst, at = error, chunk.start + int(errors.argmax())
    gap = max(0.0, norms.gap - norms.rounding)
    return Distance(gap / norms.size if norms.size else gap, worst, at, norms.has_other_nans)


def sensitivity(nudged: Tensor, want: Tensor, before: Tensor | None) -> Tensor:
    """For each block of neighbours: how much more than is usual it moved when the inputs did."""
    before = _if_nearer_than_zero(before, want)
    chunks = _errors(nudged, want, before, _norms(nudged, want, before).typical)
    moved = torch.cat([_blocks(errors).amax(1) for _, errors in chunks]).nan_to_num(0, 0)
    return (moved / moved.mean()).nan_to_num(1).clamp(1, _MOST_SENSITIVITY)


def extent(got: Tensor, want: Tensor, before: Tensor | None, tolerance: float) -> str:
    """Where the elements lie that are out of tolerance, such as "rows 8 to 8 of 9"."""
    count, lows, highs = 0, list(want.shape), [0] * want.ndim
    before = _if_nearer_than_zero(before, want)
    for chunk, errors in _errors(got, want, before, _norms(got, want, before).typical):
        is_bad = (errors > ELEMENT_FACTOR * tolerance) | chunk.has_other_nans
        if len(places := chunk.start + is_bad.nonzero().flatten()):
            count += len(places)
            for axis in reversed(range(want.ndim)):
                places, along = places // want.shape[axis], places % want.shape[axis]
                lows[axis] = min(lows[axis], int(along.min()))
                highs[axis] = max(highs[axis], int(along.max()))
    names = {1: ["elements"], 2: ["rows", "columns"]}.get(want.ndim)
    spans = [
        f"{names[axis] if names else f'dim {axis}:'} {low} to {high} of {side}"
        for axis, (low, high, side) in enumerate(zip(lows, highs, want.shape, strict=True))
        if high - low + 1 < side
    ]
    if not count or want.numel() == 1:
        return ""
    text = f"{count:,} of {want.numel():,} elements"
    return f"{text} ({', '.join(spans)})" if spans else text


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _if_nearer_than_zero(before: Tensor | None, want: Tensor) -> Tensor | None:
    """What was there before says nothing about a buffer that was simply overwritten."""
    if before is None or before.shape != want.shape or not is_inexact(want):
        return None
    norms = _norms(before, want, None)
    return before if 0 < norms.gap < norms.size / 2 and not norms.has_other_nans else None


def _norms(got: Tensor, want: Tensor, before: Tensor | None) -> _Norms:
    gap = size = rounding = 0.0
    count, has_other_nans = 0, False
    for chunk in _chunks(got, want, before):
        gap = math.hypot(gap, chunk.gap.norm().item())
        size = math.hypot(size, chunk.size.norm().item())
        rounding = math.hypot(rounding, torch.as_tensor(chunk.rounding).norm().item())
        count += int(chunk.size.count_nonzero())
        has_other_nans |= bool(chunk.has_other_nans.any())
    typical = size / math.sqrt(count) if size else 1.0
    return _Norms(gap, size, rounding, typical, has_other_nans)


def _errors(
    got: Tensor, want: Tensor, before: Tensor | None, typical: float
) -> Iterator[tuple[_Chunk, Tensor]]:
    for chunk in _chunks(got, want, before):
        blocks = _blocks(chunk.size)
        nearby = (blocks.norm(dim=1, keepdim=True) / _NEIGHBOURS**0.5).clamp(min=typical)
        scale = (blocks + nearby).flatten()[: len(chunk.size)]
        errors = (chunk.gap - _ELEMENT_ROUNDINGS * chunk.rounding).clamp(min=0) / scale
        yield chunk, errors.masked_fill(chunk.has_other_nans, math.inf)


def _blocks(flat: Tensor) -> Tensor:
    return F.pad(flat, (0, -len(flat) % _NEIGHBOURS)).view(-1, _NEIGHBOURS)


def _chunks(got: Tensor, want: Tensor, before: Tensor | None) -> Iterator[_Chunk]:
    wide = torch.complex128 if got.is_complex() or want.is_complex() else torch.float64
    flat = [tensor.flatten() for tensor in (got, want, before) if tensor is not None]
    length = _CPU_CHUNK_ELEMENTS if want.device.type == "cpu" else _CHUNK_ELEMENTS
    for start in range(0, want.numel(), length):
        narrow = [tensor[start : start + length].to(want.device) for tensor in flat]
        new, right, *old = (tensor.to(wide) for tensor in narrow)
        gap = (new - right).abs()
        size = (right - old[0] if old else right).abs()
        rounding = _epsilon(got, want) * right.abs().nan_to_num(0, 0) if old else 0.0
        if not is_inexact(got) and not is_inexact(want):  # float64 rounds large integers
            gap = gap.maximum((narrow[0].long() != narrow[1].long()).double())
        has_other_nans = torch.zeros((), dtype=torch.bool, device=want.device)
        if not gap.sum().isfinite():
            has_other_nans = ~(gap.isfinite() | (new == right) | (new.isnan() & right.isnan()))
            gap, size = gap.nan_to_num(0, 0), size.nan_to_num(0, 0)
        yield _Chunk(start, gap, size, rounding, has_other_nans)


def _epsilon(*tensors: Tensor) -> float:
    return max(torch.finfo(tensor.dtype).eps for tensor in tensors if is_inexact(tensor))
