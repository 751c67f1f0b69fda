"""Attention's weights in half precision, straight from the first matmul, on one scale for a row.

That scale, a row's *level*, is a power of two that a sample of the keys gives beforehand. The
sample's largest score is never above the row's, so no weight comes out too small. A tile whose
weights would be too large takes a level of its own, and then the rest of its row is scaled down
to match. So the second matmul is a plain one, and no fp32 score ever reaches memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit import devices
from labkit.ops.kernels import compiling

_DEPTH = 64
# The best sampled weight is about 2⁶, which lifts a long row's small ones out of fp16's subnormals.
_LIFT_BITS = tl.constexpr(6)
# The largest weight. bf16 leaves the rest of its range for the tokens that they are multiplied by.
_MOST_BITS = {torch.float16: 15, torch.bfloat16: 40}
_LOG2_E = tl.constexpr(1.4426950408889634)
_ALIGN_ROWS = 8  # whose levels fill one 32-byte sector
_ALIGN_TILES = 8  # that a program scales at once
_ALIGN_PROGRAMS = 8  # for each multiprocessor
_FINISH_ROWS = 32


def sampled_levels(queries: Tensor, tokens: Tensor, side: int) -> Tensor:
    """[batch, queries], from one tile of keys that are spread over the image."""
    count = tokens.shape[1]
    # An odd step seldom stays in a few columns of the image.
    sample = tokens[:, :: max(1, (count // side - 1) | 1)][:, :side]
    none = queries.new_full(queries.shape[:2], -torch.inf, dtype=torch.float32)
    return _tiles(queries, sample, none, queries[..., :0], side)[0][:, 0]


def weigh(queries: Tensor, tokens: Tensor, levels: Tensor, weights: Tensor, side: int) -> Tensor:
    """Fills `weights`, with zeros past the last key. Gives the sum of each row."""
    return _align(weights, *_tiles(queries, tokens, levels, weights, side), side)


def finish(mixed: Tensor, weights: Tensor, tokens: Tensor, totals: Tensor, out: Tensor) -> None:
    """`out = (mixed + weights @ tokens) / totals`, for fewer than 16 tokens."""
    batch, rows, channels = out.shape
    _divide_kernel[(-(-rows // _FINISH_ROWS), -(-channels // 128), batch)](
        mixed, weights, tokens, totals, out, rows, tokens.shape[1],
        weights.stride(1), tokens.stride(0), out.stride(0), channels, _FINISH_ROWS, 128,
    )  # fmt: skip


def _tiles(
    queries: Tensor, tokens: Tensor, levels: Tensor, weights: Tensor, side: int
) -> tuple[Tensor, Tensor]:
    """Each tile's level and sum for each row, as [batch, tiles, rows]."""
    (batch, rows, channels), count = queries.shape, tokens.shape[1]
    tiles = -(-count // side)
    tile_levels, tile_totals = (levels.new_empty(batch, tiles, rows) for _ in range(2))
    # Rows vary fastest, so that the queries stay in L2 and each key comes from memory once.
    _weights_kernel[(-(-rows // side), tiles, batch)](
        queries, tokens, levels, weights, tile_levels, tile_totals, rows, count, weights.shape[2],
        queries.stride(0), *tokens.stride()[:2], levels.stride(0),
        channels, channels % _DEPTH > 0, side, _DEPTH, _MOST_BITS[tokens.dtype],
        num_warps=8, num_stages=2 if devices.is_rocm() else 3,
        enable_fp_fusion=False,  # or a huge score would be rounded for its level but not its weight
    )  # fmt: skip
    return tile_levels, tile_totals


def _align(weights: Tensor, tile_levels: Tensor, tile_totals: Tensor, side: int) -> Tensor:
    (batch, rows, columns), tiles = weights.shape, tile_levels.shape[1]
    totals, blocks = tile_totals.new_empty(batch, rows), -(-rows // _ALIGN_ROWS)
    # A few rows are shared out by their tiles too, so that scaling them fills the GPU.
    programs = _ALIGN_PROGRAMS * devices.multiprocessors(weights.device)
    parts = min(-(-programs // blocks), -(-tiles // _ALIGN_TILES))
    _align_kernel[(blocks, parts, batch)](
        weights, tile_levels, tile_totals, totals, rows, tiles, columns,
        _ALIGN_ROWS, _ALIGN_TILES, side,
    )  # fmt: skip
    return totals


@compiling.kernel
@triton.jit(
    do_not_specialize=["rows", "count", "levels_stride"],
    do_not_specialize_on_alignment=["levels_ptr"],
)
def _weights_kernel(
    queries_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    tile_levels_ptr: tl.tensor,
    tile_totals_ptr: tl.tensor,
    rows: tl.int32,
    count: tl.int32,
    columns: tl.tensor,
    queries_stride: tl.tensor,
    tokens_stride: tl.tensor,
    key_stride: tl.tensor,
    levels_stride: tl.int32,
    channels: tl.tensor,
    RAGGED: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    MOST_BITS: tl.constexpr,
) -> None:
    first, tile, item = tl.program_id(0) * SIDE, tl.program_id(1), tl.program_id(2).to(tl.int64)
    i, c = tl.arange(0, SIDE), tl.arange(0, DEPTH)
    row, key = first + i, tile * SIDE + i
    queries_ptr += item * queries_stride + (tl.minimum(row, rows - 1) * channels)[:, None] + c
    tokens_ptr += item * tokens_stride + tl.minimum(key, count - 1) * key_stride + c[:, None]
    level = tl.load(levels_ptr + item * levels_stride + row, row < rows, 0.0)
    scores = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, channels, DEPTH):
        if RAGGED:
            queries = tl.load(queries_ptr + start, c[None, :] < channels - start, 0.0)
            tokens = tl.load(tokens_ptr + start, c[:, None] < channels - start, 0.0)
        else:
            queries, tokens = tl.load(queries_ptr + start), tl.load(tokens_ptr + start)
        scores = tl.dot(queries, tokens, scores)
    scores *= _LOG2_E
    if tile * SIDE + SIDE > count:
        scores = tl.where(key[None, :] < count, scores, float("-inf"))
    # A whole power of two, so that changing the level later rounds nothing.
    top = tl.ceil(tl.max(scores, 1))
    level = tl.where(top - level > MOST_BITS, top - _LIFT_BITS, level)
    weights = tl.exp2(scores - level[:, None]).to(weights_ptr.dtype.element_ty)
    weights_ptr += (item * rows + first) * columns + i[:, None] * columns + key
    tl.store(weights_ptr, weights, (row < rows)[:, None] & (key < columns))
    at = (item * tl.num_programs(1) + tile) * rows + row
    tl.store(tile_levels_ptr + at, level, row < rows)
    # Of the rounded weights, so that their rounding cancels where one key has nearly all of a row.
    tl.store(tile_totals_ptr + at, tl.sum(weights.to(tl.float32), 1), row < rows)


@compiling.kernel
@triton.jit(do_not_specialize=["rows", "tiles"])
def _align_kernel(
    weights_ptr: tl.tensor,
    tile_levels_ptr: tl.tensor,
    tile_totals_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Brings each row's tiles to its highest level. Most rows have only one, and are left alone."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    part, item = tl.program_id(1), tl.program_id(2).to(tl.int64)
    at = item * tiles * rows + tl.minimum(row, rows - 1)[:, None]
    level, lowest = (
        tl.full((ROWS,), float("-inf"), tl.float32),
        tl.full((ROWS,), float("inf"), tl.float32),
    )
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, tiles, 128):
        tile = start + tl.arange(0, 128)[None, :]
        levels = tl.load(tile_levels_ptr + at + tl.minimum(tile, tiles - 1) * rows)
        totals = tl.load(tile_totals_ptr + at + tile * rows, tile < tiles, 0.0)
        new = tl.maximum(level, tl.max(levels, 1))
        total = total * tl.exp2(level - new) + tl.sum(totals * tl.exp2(levels - new[:, None]), 1)
        level, lowest = new, tl.minimum(lowest, tl.min(levels, 1))
    if part == 0:
        tl.store(totals_ptr + item * rows + row, total, row < rows)
    if tl.max(level - lowest, 0) > 0:
        rows_ptr = weights_ptr + (item * rows + row)[:, None, None] * columns
        for start in range(TILES * part, tiles, TILES * tl.num_programs(1)):
            some = start + tl.arange(0, TILES)[None, :]
            own = tl.load(tile_levels_ptr + at + tl.minimum(some, tiles - 1) * rows)
            scale = tl.exp2(own - level[:, None])[:, :, None]
            key = some[:, :, None] * SIDE + tl.arange(0, SIDE)
            changes = (row < rows)[:, None, None] & (key < columns) & (scale < 1)
            weights = tl.load(rows_ptr + key, changes & (scale > 0), 0.0)
            tl.store(rows_ptr + key, weights.to(tl.float32) * scale, changes)


@compiling.kernel
@triton.jit(do_not_specialize=["rows", "count"])
def _divide_kernel(
    mixed_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int32,
    count: tl.int32,
    columns: tl.tensor,
    tokens_stride: tl.tensor,
    out_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    item = tl.program_id(2).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    c = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    key, line, inside = tl.arange(0, 16), item * rows + row, (row < rows) & (c < CHANNELS)
    weights = tl.load(weights_ptr + line * columns + key, (row < rows) & (key < count), 0.0)
    tokens_ptr += item * tokens_stride + key[:, None] * CHANNELS + c
    tokens = tl.load(tokens_ptr, (key[:, None] < count) & (c < CHANNELS), 0.0)
    mixed = tl.dot(weights, tokens, tl.load(mixed_ptr + line * CHANNELS + c, inside, 0.0))
    mixed /= tl.load(totals_ptr + line, row < rows, 1.0)
    tl.store(out_ptr + item * out_stride + row * CHANNELS + c, mixed, inside)
