"""Single-head self-attention over all of an image's pixels, as matmuls over chunks of queries.

A VAE's one head is 512 wide. Flash kernels cannot hold such an accumulator in registers, and the
kernel that SDPA falls back to is over twice as slow as two plain matmuls.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops import strips

# Scores held at once. With their probabilities this is 384 MiB: under the convolutions' peak from
# 1024×1024 up, and enough rows for the second matmul to fill a large GPU.
_CHUNK_SCORES = 2**26
# Matrix libraries use their fast kernels only on rows that start on aligned addresses.
_KEY_ALIGNMENT = 16
# Lifts probabilities of 1/tokens out of fp16's subnormals. A power of two, so it rounds nothing.
_GAIN = 64.0
FUSED_TILE = 128
_FUSED_CHUNK_TILES = 66  # of queries: with 512 channels, two programs for each of 132 processors


def attend_fused(queries: Tensor, tokens: Tensor, out: Tensor, scratch: Tensor) -> Tensor:
    """`softmax(queries @ tokens.T) @ tokens` over the pixels. All are [batch, ..., channels].

    `scratch` has the shape of `scratch_shape`.
    """
    from labkit.ops.kernels import attention_tma

    queries, tokens, mixed = (x.flatten(1, -2) for x in (queries, tokens, out))
    attention_tma.attend(queries, tokens, mixed, scratch, FUSED_TILE)
    return out


def attend_unfused(queries: Tensor, tokens: Tensor, out: Tensor, rows: int) -> Tensor:
    """The same by the library's matmuls, in chunks of so many queries."""
    queries, tokens, mixed = (x.flatten(1, -2) for x in (queries, tokens, out))
    count = tokens.shape[1]
    if copies_tokens(count, tokens.device):
        tokens = F.pad(tokens, (0, 0, 0, padded(count) - count))
    for chunk, into in zip(queries.split(rows, 1), mixed.split(rows, 1), strict=True):
        # In fp16, a sum over thousands of keys would lose its small terms.
        with devices.fp32_sums():
            weights = _softmax(_scores(chunk, tokens), count, tokens.dtype)
            into.baddbmm_(weights, tokens, beta=0, alpha=1 / _GAIN)
        del weights
    return out


def copies_tokens(count: int, device: torch.device) -> bool:
    """Whether `attend_unfused` pads so many tokens, which only a GPU gains by."""
    return padded(count) > count and (device.type == "cuda" or devices.runs_triton(device))


def scratch_shape(
    tokens_shape: Sequence[int], device: torch.device, dtype: torch.dtype, rows: int | None = None
) -> torch.Size | None:
    """Of one chunk's weights, where the softmax is fused into the matmuls. Else None."""
    batch, count, channels = tokens_shape
    if dtype.itemsize != 2 or channels % 8 or not devices.runs_tma(device):
        return None
    tiles = -(-count // FUSED_TILE)
    chunks = -(-batch * tiles // _FUSED_CHUNK_TILES)
    tiles = -(-tiles // chunks) if rows is None else -(-rows // FUSED_TILE)
    return torch.Size((batch, tiles * FUSED_TILE, padded(count)))


def padded(count: int) -> int:
    return count + -count % _KEY_ALIGNMENT


def chunk_queries(
    batch: int, count: int, device: torch.device, most_scores: float = math.inf
) -> int:
    usual = _CHUNK_SCORES if device.type == "cuda" else strips.elements(device)
    return -(-count // math.ceil(batch * count * count / min(usual, most_scores)))


def widens_tokens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether scores in fp32 take an fp32 copy of the tokens."""
    lacks_dtype = dtype == torch.bfloat16 and devices.is_before_ampere(device)
    return dtype != torch.float32 and (device.type != "cuda" or devices.is_rocm() or lacks_dtype)


def _scores(queries: Tensor, tokens: Tensor) -> Tensor:
    """In fp32: bf16 would round a score of 40 by 1/8, and so its probability by 13%."""
    if queries.dtype != torch.float32 and not widens_tokens(queries.device, queries.dtype):
        return torch.bmm(queries, tokens.mT, out_dtype=torch.float32)
    return torch.bmm(queries.float(), tokens.float().mT)


def _softmax(scores: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """`_GAIN` times the softmax of the first `count` columns; the others are zero."""
    if devices.runs_triton(scores.device):
        from labkit.ops.kernels import attention_softmax

        return attention_softmax.softmax(scores, count, dtype, _GAIN)
    scores[..., count:] = -torch.inf
    return scores.softmax(-1).mul_(_GAIN).to(dtype)
