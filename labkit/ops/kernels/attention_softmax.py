"""A Triton softmax that reads fp32 scores and writes probabilities in the working precision."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit.ops.kernels import compiling

# Wide programs mean few rows in flight, so that a row is still in L2 when it is read again.
_BLOCK = 8192
_WARPS = 16


def softmax(scores: Tensor, count: int, dtype: torch.dtype, gain: float) -> Tensor:
    out = torch.empty_like(scores, dtype=dtype)
    columns = scores.shape[-1]
    grid = (scores.numel() // columns,)
    _softmax_kernel[grid](scores, out, count, columns, gain, BLOCK=_BLOCK, num_warps=_WARPS)
    return out


# `columns` is always a multiple of 16, so its specialization never changes.
@compiling.kernel
@triton.jit(do_not_specialize=["count"])
def _softmax_kernel(
    scores_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.int32,
    columns: tl.tensor,
    gain: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * columns
    # A row of any length is read twice, the second time from L2.
    top, total = float("-inf"), 0.0
    for start in range(0, columns, BLOCK):
        i = start + tl.arange(0, BLOCK)
        scores = tl.load(scores_ptr + row + i, i < columns, eviction_policy="evict_last")
        scores = tl.where(i < count, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(scores - new_top), 0)
        top = new_top
    for start in range(0, columns, BLOCK):
        i = start + tl.arange(0, BLOCK)
        scores = tl.load(scores_ptr + row + i, i < columns, eviction_policy="evict_first")
        weights = tl.where(i < count, tl.exp(scores - top) * (gain / total), 0.0)
        tl.store(out_ptr + row + i, weights, i < columns)
