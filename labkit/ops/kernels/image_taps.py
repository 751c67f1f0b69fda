"""Triton kernels for the last convolution, which has too few outputs to fill a matrix unit.

The nine taps become extra outputs of one 1×1 product, and a second kernel adds them up, shifted.
So the activation is read once, and normalized on the way, instead of being written and reread.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit.ops.kernels.group_norm_passes import load_normalized

_TAPS_BLOCK_P = 128
_TAPS_BLOCK_C = 32  # wider tiles take so many registers that too few programs run at once
_SUM_BLOCK_P = 512


def to_image(x: Tensor, affine: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    batch, height, width, channels = x.shape
    pixels, outputs = height * width, weight.shape[0]
    taps = x.new_empty((batch, outputs * 9, pixels), dtype=torch.float32)
    _taps_kernel[(triton.cdiv(pixels, _TAPS_BLOCK_P), batch)](
        x, affine, weight.permute(0, 2, 3, 1).contiguous(), taps, pixels, channels,
        TAPS=outputs * 9, BLOCK_T=max(16, triton.next_power_of_2(outputs * 9)),
        BLOCK_P=_TAPS_BLOCK_P, BLOCK_C=_TAPS_BLOCK_C, num_stages=1,
    )  # fmt: skip
    image = x.new_empty((batch, outputs, height, width))
    grid = (triton.cdiv(pixels, _SUM_BLOCK_P), outputs, batch)
    _sum_taps_kernel[grid](taps, bias, image, height, width, BLOCK_P=_SUM_BLOCK_P)
    return image


@triton.jit(do_not_specialize=["pixels"])
def _taps_kernel(
    x_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    pixels: tl.int32,
    channels: tl.tensor,
    TAPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    item = tl.program_id(1).to(tl.int64)
    p = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    t = tl.arange(0, BLOCK_T)[None, :]
    taps = tl.zeros((BLOCK_P, BLOCK_T), tl.float32)
    for start in range(0, channels, BLOCK_C):
        c = start + tl.arange(0, BLOCK_C)
        y = load_normalized(x_ptr, affine_ptr, item, p, c, pixels, channels, True)
        inside = (t < TAPS) & (c < channels)[:, None]
        weight = tl.load(weight_ptr + t * channels + c[:, None], inside, 0.0)
        taps = tl.dot(y, weight, taps, input_precision="ieee")
    at = (item * TAPS + t) * pixels + p[:, None]
    tl.store(taps_ptr + at, taps, (t < TAPS) & (p < pixels)[:, None])


@triton.jit(do_not_specialize=["height", "width"])
def _sum_taps_kernel(
    taps_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    image_ptr: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    BLOCK_P: tl.constexpr,
) -> None:
    pixels = height * width
    plane = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    p = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    total = tl.zeros((BLOCK_P,), tl.float32) + tl.load(bias_ptr + tl.program_id(1))
    for tap in tl.static_range(9):
        row, column = p // width + (tap // 3 - 1), p % width + (tap % 3 - 1)
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        total += tl.load(taps_ptr + (plane * 9 + tap) * pixels + row * width + column, inside, 0.0)
    tl.store(image_ptr + plane * pixels + p, total, p < pixels)
