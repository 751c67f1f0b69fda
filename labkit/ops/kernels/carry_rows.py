"""A strip's carried rows, in and out, in one launch: each copy alone is shorter than its launch."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def exchange(strip: Tensor, carry: Tensor, stop: int) -> None:
    _, height, width, channels = strip.shape
    _exchange_kernel[(-(-width * channels // _BLOCK),)](
        strip, carry, carry.shape[1], stop, height, width * channels, BLOCK=_BLOCK
    )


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
    for row in range(carried):
        # With few new rows, the source is itself carried: a later row, which is not yet replaced.
        source = height - carried + row
        is_carried, is_new = source < carried, (source >= carried) & (source < stop)
        old = tl.load(carry_ptr + row * step + i, inside)
        kept = tl.load(
            carry_ptr + source * step + i, i < tl.where(is_carried, row_elements, 0), 0.0
        )
        new = tl.load(strip_ptr + source * step + i, i < tl.where(is_new, row_elements, 0), 0.0)
        tl.debug_barrier()
        tl.store(strip_ptr + row * step + i, old, inside)
        tl.store(carry_ptr + row * step + i, tl.where(is_carried, kept, new), inside)
    for row in range(stop, height):
        tl.store(strip_ptr + row * step + i, 0.0, inside)
