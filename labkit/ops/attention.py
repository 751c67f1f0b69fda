"""Single-head self-attention over all of an image's pixels, as matmuls over chunks of queries.

A VAE's one head is 512 wide. Flash kernels cannot hold such an accumulator in registers, and the
kernel that SDPA falls back to is over twice as slow as two plain matmuls. In half precision,
with Triton, the softmax is fused into the first of them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops import strips

# Scores held at once. With their probabilities this is 384 MiB: under the convolutions' peak from
# 1024×1024 up, and enough rows for the second matmul to fill a large GPU.
_CHUNK_SCORES = 2**26
# Queries at once where the softmax is fused. With 512 channels they stay in L2, and the second
# matmul has a tile for each of 132 processors.
_FUSED_CHUNK_QUERIES = 8448
_FUSED_TILE = 128
# Matrix libraries use their fast kernels only on rows that start on aligned addresses.
_KEY_ALIGNMENT = 16
# Lifts probabilities of 1/tokens out of fp16's subnormals. A power of two, so it rounds nothing.
_GAIN = 64.0


class Chunks(NamedTuple):
    """How `attend` goes through the queries of each item, and the memory that this takes."""

    rows: int
    weights_shape: torch.Size | None  # where the softmax is fused, of its half-precision weights
    scratch_bytes: int  # beside those weights
    # Of those weights, for all items. It also covers fewer items or queries, whose chunks can be
    # larger, since they are evened out.
    most_rows: int = 0


def plan_chunks(
    tokens_shape: Sequence[int],
    queries: int,
    device: torch.device,
    dtype: torch.dtype,
    most_scores: int | None = None,
) -> Chunks:
    """`most_scores` limits an item's memory to that of so many fp32 scores and their softmax."""
    batch, count, channels = tokens_shape
    keys, itemsize = _padded(count), dtype.itemsize
    usual_scores = _CHUNK_SCORES if device.type == "cuda" else strips.elements(device)
    scores = min(usual_scores, most_scores) if most_scores else usual_scores / batch
    rows = min(queries, -(-count // math.ceil(count * count / scores)))
    # Scores in fp32, and then their softmax: by Triton rounded at once, else in fp32 first.
    score_bytes = 4 + (itemsize if devices.runs_triton(device) else 4 + itemsize % 4)
    row_bytes = keys * score_bytes + 12 * channels
    widened_bytes = 4 * keys if widens_tokens(device, dtype) else 0  # of a row or a channel
    token_bytes = widened_bytes * channels
    if not _fuses(channels, device, dtype):
        token_bytes += itemsize * keys * channels if _pads_tokens(count, device) else 0
        return Chunks(rows, None, batch * (rows * row_bytes + token_bytes))

    # Each tile's level and sum, and the row's result in fp32 with its sum.
    other_bytes = 8 * -(-count // _FUSED_TILE) + 4 * channels + 4 + widened_bytes
    sample_bytes = 12 * queries
    most_rows, bound = max(1, _FUSED_CHUNK_QUERIES // batch), queries
    # Only Hopper's cards are sure to have the memory for the fastest chunks.
    if most_scores or not devices.runs_tma(device):
        fitting = (rows * row_bytes - sample_bytes) // (keys * itemsize + other_bytes)
        most_rows = max(1, min(most_rows, fitting))
        bound = max(1, min(bound, rows * row_bytes // (keys * itemsize + other_bytes)))
    rows = _even_rows(queries, most_rows)
    scratch_bytes = batch * (rows * other_bytes + sample_bytes + token_bytes)
    bound = min(batch * bound, max(batch, _FUSED_CHUNK_QUERIES))
    return Chunks(rows, torch.Size((batch, rows, keys)), scratch_bytes, bound)


def attend(
    queries: Tensor, tokens: Tensor, out: Tensor, rows: int, weights: Tensor | None = None
) -> Tensor:
    """`softmax(queries @ tokens.T) @ tokens` over the pixels, so many queries at a time.

    All are [batch, ..., channels], with dense items. `weights` is scratch of the planned shape.
    """
    queries, tokens, mixed = (x.flatten(1, -2) for x in (queries, tokens, out))
    batch, count, channels = tokens.shape
    if not _fuses(channels, tokens.device, tokens.dtype):
        _attend_unfused(queries, tokens, mixed, rows)
        return out
    if weights is None:
        weights = tokens.new_empty(batch, rows, _padded(count))
    _attend_fused(queries, tokens, mixed, weights)
    return out


def widens_tokens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a product in fp32 takes fp32 copies of its operands."""
    lacks_dtype = dtype == torch.bfloat16 and devices.is_before_ampere(device)
    return dtype != torch.float32 and (device.type != "cuda" or devices.is_rocm() or lacks_dtype)


def _fuses(channels: int, device: torch.device, dtype: torch.dtype) -> bool:
    # With other widths, some image sizes would have unaligned strides, and compile anew.
    return dtype.itemsize == 2 and channels % 16 == 0 and devices.runs_triton(device)


def _attend_fused(queries: Tensor, tokens: Tensor, out: Tensor, scratch: Tensor) -> None:
    from labkit.ops.kernels import attention_weights

    (batch, rows, keys), count = scratch.shape, tokens.shape[1]
    # The library gets an aligned number of keys, and the last kernel adds the few that are left.
    aligned = count - count % _KEY_ALIGNMENT
    most, rest = tokens[:, :aligned], tokens[:, aligned:]
    levels = attention_weights.sampled_levels(queries, tokens, _FUSED_TILE)
    for chunk, level, into in zip(*(x.split(rows, 1) for x in (queries, levels, out)), strict=True):
        weights = scratch.view(-1, keys)[: batch * chunk.shape[1]].view(batch, -1, keys)
        totals = attention_weights.weigh(chunk, tokens, level, weights, _FUSED_TILE)
        with devices.fp32_sums():
            mixed = _product(weights[..., :aligned], most) if aligned else into.float().zero_()
        attention_weights.finish(mixed, weights[..., aligned:], rest, totals, into)
        del mixed, totals


def _attend_unfused(queries: Tensor, tokens: Tensor, out: Tensor, rows: int) -> None:
    count = tokens.shape[1]
    if _pads_tokens(count, tokens.device):
        tokens = F.pad(tokens, (0, 0, 0, _padded(count) - count))
    for chunk, into in zip(queries.split(rows, 1), out.split(rows, 1), strict=True):
        # In fp16, a sum over thousands of keys would lose its small terms.
        with devices.fp32_sums():
            weights = _softmax(_product(chunk, tokens.mT), count, tokens.dtype)
            into.baddbmm_(weights, tokens, beta=0, alpha=1 / _GAIN)
        del weights


def _pads_tokens(count: int, device: torch.device) -> bool:
    """Only a GPU gains by that."""
    return _padded(count) > count and (device.type == "cuda" or devices.runs_triton(device))


def _padded(count: int) -> int:
    return count + -count % _KEY_ALIGNMENT


def _even_rows(queries: int, most_rows: int) -> int:
    """Of the fewest chunks, in whole tiles where there is room for one."""
    if queries <= most_rows:
        return queries
    step = _FUSED_TILE if most_rows >= _FUSED_TILE else 1
    steps = -(-queries // step)
    chunks = -(-steps // (most_rows // step))
    return -(-steps // chunks) * step


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In fp32: bf16 would round a score of 40 by 1/8, and so its probability by 13%."""
    if left.dtype != torch.float32 and not widens_tokens(left.device, left.dtype):
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def _softmax(scores: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """`_GAIN` times the softmax of the first `count` columns; the others are zero."""
    if devices.runs_triton(scores.device):
        from labkit.ops.kernels import attention_softmax

        return attention_softmax.softmax(scores, count, dtype, _GAIN)
    scores[..., count:] = -torch.inf
    return scores.softmax(-1).mul_(_GAIN).to(dtype)
