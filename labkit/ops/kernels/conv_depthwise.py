"""A convolution of each channel alone, and the gate that may follow it, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from labkit.ops.kernels import compiling
from labkit.ops.kernels.group_norm_passes import silu

_BLOCK_P, _BLOCK_C = 32, 128


def convolve(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> None:
    """`weight` is [side, side, channels]. `x` may bring its rows of padding.

    If `out` has half of the channels, the SiLU of the second half multiplies the first.
    """
    batch, height, width, outputs = out.shape
    side = len(weight)
    _depthwise_kernel[(-(-outputs // _BLOCK_C) * -(-height * width // _BLOCK_P), batch)](
        x, weight, bias, out, height, width, (x.shape[1] - height) // 2, outputs,
        SIDE=side, GATES=outputs < x.shape[3], BLOCK_P=_BLOCK_P, BLOCK_C=_BLOCK_C,
    )  # fmt: skip


@compiling.kernel
@triton.jit(do_not_specialize=["height", "width", "halo"])
def _depthwise_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    halo: tl.int32,
    outputs: tl.tensor,
    SIDE: tl.constexpr,
    GATES: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    blocks, item = tl.cdiv(outputs, BLOCK_C), tl.program_id(1).to(tl.int64)
    c = tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    p = tl.program_id(0) // blocks * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    rows, inputs, in_c = height + 2 * halo, outputs * (1 + GATES), c < outputs
    top, left = p // width + halo - SIDE // 2, p % width - SIDE // 2
    x_ptr += ((item * rows + top) * width + left) * inputs + c
    y = tl.zeros((BLOCK_P, BLOCK_C), tl.float32) + tl.load(bias_ptr + c, in_c)
    if GATES:
        gate = tl.zeros((BLOCK_P, BLOCK_C), tl.float32) + tl.load(bias_ptr + outputs + c, in_c)
    for dy in range(SIDE):
        for dx in tl.static_range(SIDE):
            inside = (top + dy >= 0) & (top + dy < rows) & (left + dx >= 0) & (left + dx < width)
            pixel_ptr = x_ptr + (dy * width + dx) * inputs
            tap_ptr = weight_ptr + (dy * SIDE + dx) * inputs + c
            y += tl.load(pixel_ptr, inside & in_c, 0.0).to(tl.float32) * tl.load(tap_ptr, in_c)
            if GATES:
                x = tl.load(pixel_ptr + outputs, inside & in_c, 0.0).to(tl.float32)
                gate += x * tl.load(tap_ptr + outputs, in_c)
    if GATES:
        y *= silu(gate)
    tl.store(out_ptr + (item * height * width + p) * outputs + c, y, (p < height * width) & in_c)
