"""The Triton kernel of `rearrange`. A program writes part of one row of several patches."""

import triton
import triton.language as tl
from torch import Tensor

from labkit.ops.kernels import compiling

_BLOCK_ELEMENTS, _MOST_RUN = 2048, 256


def gather(x: Tensor, sources: Tensor, frames: int, side: int, out: Tensor) -> None:
    terms, out_frames, out_side, _, channels = sources.shape
    down, across, run = out.shape[1] // out_side, out.shape[2] // out_side, out_side * channels
    patches, block_r = len(x) // frames * down * across, min(_MOST_RUN, 1 << (run - 1).bit_length())
    block_p = _BLOCK_ELEMENTS // block_r
    programs = -(-patches // block_p) * out_frames * out_side * -(-run // block_r)
    _gather_kernel[(programs,)](
        x, sources, out, patches, down, across, *x.shape[1:], frames, side, out_frames, out_side,
        run, terms, BLOCK_P=block_p, BLOCK_R=block_r,
    )  # fmt: skip


_NUMBERS = "patches down across height width channels frames side out_frames out_side terms"


@compiling.kernel
@triton.jit(do_not_specialize=_NUMBERS.split(), do_not_specialize_on_alignment=["x_ptr"])
def _gather_kernel(
    x_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    out_ptr: tl.tensor,
    patches: tl.int32,
    down: tl.int32,
    across: tl.int32,
    height: tl.int32,
    width: tl.int32,
    channels: tl.int32,
    frames: tl.int32,
    side: tl.int32,
    out_frames: tl.int32,
    out_side: tl.int32,
    run: tl.tensor,
    terms: tl.int32,
    BLOCK_P: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    # Programs that read the same patches are neighbours, so all but one find them in the cache.
    blocks, rows = tl.cdiv(run, BLOCK_R), out_frames * out_side
    r, row = tl.program_id(0) % blocks * BLOCK_R + tl.arange(0, BLOCK_R), tl.program_id(0) // blocks
    p, row = row // rows * BLOCK_P + tl.arange(0, BLOCK_P), row % rows
    t, y, x = (p // across // down).to(tl.int64), p // across % down, p % across
    x_ptr += (((t * frames * height + y * side) * width + x * side) * channels)[:, None]
    inside = (p < patches)[:, None] & (r < run)[None, :]
    total = tl.zeros((BLOCK_P, BLOCK_R), tl.float32)
    for term in range(terms):
        source = tl.load(sources_ptr + (term * rows + row) * run + r, r < run, 0)
        line, within = source // (side * channels), source % (side * channels)
        at = ((line // side).to(tl.int64) * height + line % side) * width * channels + within
        total += tl.load(x_ptr + at[None, :], inside & (source >= 0)[None, :], 0.0).to(tl.float32)
    line = ((t * out_frames + row // out_side) * down + y) * out_side + row % out_side
    tl.store(out_ptr + ((line * across + x) * run)[:, None] + r[None, :], total / terms, inside)
