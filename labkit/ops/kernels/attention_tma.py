"""Attention for Hopper in two matmuls, with no pass for the softmax between them.

The first writes each tile's weights relative to that tile's own largest score, in half precision.
The second brings the tiles to one scale as it goes. That is a third of the traffic of fp32 scores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit.ops.kernels.descriptor import described

_DEPTH = 64
# Two such programs share a multiprocessor, and one's exponentials hide behind the other's loop.
_OPTIONS = {"num_warps": 4, "num_stages": 3}


def attend(queries: Tensor, tokens: Tensor, out: Tensor, weights: Tensor, side: int) -> None:
    """All are [batch, rows, columns]. `weights` is scratch for a chunk of whole tiles."""
    batch, count, channels = tokens.shape
    rows, tiles = weights.shape[1], triton.cdiv(count, side)
    tops, totals = (tokens.new_empty((batch, tiles, rows), dtype=torch.float32) for _ in range(2))
    whole, deep, wide = [1, side, side], [1, side, _DEPTH], [1, _DEPTH, side]

    def tiled(x: Tensor, box: list[int]) -> object:
        return described(x, x.shape, box)

    for first in range(0, queries.shape[1], rows):
        blocks = triton.cdiv(min(rows, queries.shape[1] - first), side)
        _weights_kernel[(tiles, blocks, batch)](
            tiled(queries, deep), tiled(tokens, deep), tiled(weights, whole), tops, totals,
            first, rows, count, channels, **_OPTIONS,
        )  # fmt: skip
        _mix_kernel[(triton.cdiv(channels, side), blocks, batch)](
            tiled(weights, deep), tiled(tokens, wide), tiled(out, whole), tops, totals,
            first, rows, tiles, **_OPTIONS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["first", "rows", "count", "channels"])
def _weights_kernel(
    queries_desc: tl.tensor_descriptor,
    tokens_desc: tl.tensor_descriptor,
    weights_desc: tl.tensor_descriptor,
    tops_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    first: tl.int32,
    rows: tl.int32,
    count: tl.int32,
    channels: tl.int32,
) -> None:
    SIDE: tl.constexpr = queries_desc.block_shape[1]
    DEPTH: tl.constexpr = queries_desc.block_shape[2]
    key, row, item = tl.program_id(0) * SIDE, tl.program_id(1) * SIDE, tl.program_id(2)
    scores = tl.zeros((SIDE, SIDE), tl.float32)
    for c in range(0, channels, DEPTH):
        queries = queries_desc.load([item, first + row, c]).reshape(SIDE, DEPTH)
        scores = tl.dot(queries, tokens_desc.load([item, key, c]).reshape(SIDE, DEPTH).T, scores)
    i = tl.arange(0, SIDE)
    if key + SIDE > count:
        scores = tl.where(key + i[None, :] < count, scores, float("-inf"))
    # A whole power of two, so that changing the scale later rounds nothing.
    top = tl.ceil(tl.max(scores, 1) * 1.4426950408889634)
    weights = tl.exp2(scores * 1.4426950408889634 - top[:, None])
    weights_desc.store([item, row, key], weights.to(weights_desc.dtype).reshape(1, SIDE, SIDE))
    at = (item.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * rows + row + i
    tl.store(tops_ptr + at, top)
    tl.store(totals_ptr + at, tl.sum(weights, 1))


@triton.jit(do_not_specialize=["first", "rows", "tiles"])
def _mix_kernel(
    weights_desc: tl.tensor_descriptor,
    tokens_desc: tl.tensor_descriptor,
    out_desc: tl.tensor_descriptor,
    tops_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    first: tl.int32,
    rows: tl.int32,
    tiles: tl.int32,
) -> None:
    SIDE: tl.constexpr = weights_desc.block_shape[1]
    DEPTH: tl.constexpr = weights_desc.block_shape[2]
    c, row, item = tl.program_id(0) * SIDE, tl.program_id(1) * SIDE, tl.program_id(2)
    at = item.to(tl.int64) * tiles * rows + row + tl.arange(0, SIDE)
    top, total = tl.full((SIDE,), float("-inf"), tl.float32), tl.zeros((SIDE,), tl.float32)
    for start in range(0, tiles, 32):
        t = start + tl.arange(0, 32)[:, None]
        tops = tl.load(tops_ptr + at[None, :] + t * rows, t < tiles, float("-inf"))
        totals = tl.load(totals_ptr + at[None, :] + t * rows, t < tiles, 0.0)
        new_top = tl.maximum(top, tl.max(tops, 0))
        total = total * tl.exp2(top - new_top) + tl.sum(totals * tl.exp2(tops - new_top), 0)
        top = new_top

    y = tl.zeros((SIDE, SIDE), tl.float32)
    level = tl.zeros((SIDE,), tl.float32)
    for key in range(0, tiles * SIDE, DEPTH):
        # The sum moves to each tile's scale, so that the weights need not pass through registers.
        # A tile that is 2⁻⁶⁴ of the largest counts for nothing either way.
        new = tl.maximum(tl.load(tops_ptr + at + key // SIDE * rows) - top, -64.0)
        y *= tl.exp2(level - new)[:, None]
        level = new
        weights = weights_desc.load([item, row, key]).reshape(SIDE, DEPTH)
        y = tl.dot(weights, tokens_desc.load([item, key, c]).reshape(DEPTH, SIDE), y)
    y *= (tl.exp2(level) / total)[:, None]
    out_desc.store([item, first + row, c], y.to(out_desc.dtype).reshape(1, SIDE, SIDE))
