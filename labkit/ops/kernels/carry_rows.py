"""A strip's carried rows, in and out, in one launch: each copy alone is shorter than its launch."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit.ops.kernels import compiling

_BLOCK = 1024


def exchange(strip: Tensor, carry: Tensor, stop: int) -> None:
    strip, carry = strip.view(torch.int16), carry.view(torch.int16)  # one kernel for all dtypes
    _, height, width, channels = strip.shape
    carried, row_elements = carry.shape[1], width * channels
    grid = -(-row_elements // _BLOCK), min(carried, height - carried)
    _exchange_kernel[grid](strip, carry, carried, stop, height, row_elements, BLOCK=_BLOCK)


@functools.cache
def compile_for(device: torch.device) -> None:
    rows = torch.empty((1, 2, 1, 1), dtype=torch.int16, device=device)
    exchange(rows, torch.empty_like(rows[:, :1]), 1)


@compiling.kernel
@triton.jit(do_not_specialize=["carried", "stop", "height", "row_elements"])
def _exchange_kernel(
    strip_ptr: tl.tensor,
    carry_ptr: tl.tensor,
    carried: tl.int32,
    stop: tl.int32,
    height: tl.int32,
    row_elements: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, step = i < row_elements, row_elements.to(tl.int64)
    for row in range(tl.program_id(1), carried, height - carried):
        # With few new rows, the source is itself carried: the row that this program takes next.
        source = height - carried + row
        is_carried, is_new = source < carried, (source >= carried) & (source < stop)
        old = tl.load(carry_ptr + row * step + i, inside)
        kept = tl.load(carry_ptr + source * step + i, i < tl.where(is_carried, row_elements, 0), 0)
        new = tl.load(strip_ptr + source * step + i, i < tl.where(is_new, row_elements, 0), 0)
        tl.debug_barrier()
        tl.store(strip_ptr + row * step + i, old, inside)
        tl.store(carry_ptr + row * step + i, tl.where(is_carried, kept, new), inside)
    for row in range(stop + tl.program_id(1), height, tl.num_programs(1)):
        tl.store(strip_ptr + row * step + i, 0, inside)
