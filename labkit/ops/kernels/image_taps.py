"""Triton kernels for the last convolution, which has too few outputs to fill a matrix unit.

The nine taps become extra outputs of one 1×1 product, and a second kernel adds them up, shifted.
So the activation is read once, and any GroupNorm is applied on the way.
"""

import triton
import triton.language as tl
from torch import Tensor

from labkit.ops.kernels import compiling
from labkit.ops.kernels.group_norm_passes import load_normalized

_TAPS_BLOCK_P = 128
_TAPS_BLOCK_C = 32  # wider tiles take so many registers that too few programs run at once
_SUM_BLOCK_P = 512


def multiply_taps(x: Tensor, affine: Tensor | None, weight: Tensor, taps: Tensor) -> Tensor:
    """Fill `taps`, which is like `x` but for its channels. In memory a row is [taps, width]."""
    batch, height, width, channels = x.shape
    pixels, count = height * width, taps.shape[3]
    _taps_kernel[(-(-pixels // _TAPS_BLOCK_P), batch)](
        x, affine, weight.permute(0, 2, 3, 1).contiguous(), taps, pixels, width, channels,
        TAPS=count, BLOCK_T=max(16, triton.next_power_of_2(count)),
        BLOCK_P=_TAPS_BLOCK_P, BLOCK_C=_TAPS_BLOCK_C, num_stages=1,
    )  # fmt: skip
    return taps


def add_taps(taps: Tensor, bias: Tensor, image: Tensor) -> Tensor:
    """Fill `image`, [batch, height, width, outputs]. `taps` may bring a row above and below."""
    batch, height, width, outputs = image.shape
    steps = (outputs, 1) if image.is_contiguous() else (1, height * width)
    _sum_taps_kernel[(-(-height * width // _SUM_BLOCK_P), outputs, batch)](
        taps, bias, image, height, width, (taps.shape[1] - height) // 2, *steps,
        BLOCK_P=_SUM_BLOCK_P,
    )  # fmt: skip
    return image


@compiling.kernel
@triton.jit(do_not_specialize=["pixels", "width"], do_not_specialize_on_alignment=["taps_ptr"])
def _taps_kernel(
    x_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    pixels: tl.int32,
    width: tl.int32,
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
        if affine_ptr is None:
            at = (item * pixels + p)[:, None] * channels + c[None, :]
            y = tl.load(x_ptr + at, (p < pixels)[:, None] & (c < channels)[None, :], 0.0)
        else:
            y = load_normalized(x_ptr, affine_ptr, item, p, c, pixels, channels, True)
        inside = (t < TAPS) & (c < channels)[:, None]
        weight = tl.load(weight_ptr + t * channels + c[:, None], inside, 0.0)
        taps = tl.dot(y, weight, taps, input_precision="ieee")
    at = ((item * pixels + p - p % width) * TAPS + p % width)[:, None] + t * width
    tl.store(taps_ptr + at, taps, (t < TAPS) & (p < pixels)[:, None])


@compiling.kernel
@triton.jit(
    do_not_specialize=["height", "width", "halo", "pixel_step", "output_step"],
    do_not_specialize_on_alignment=["taps_ptr"],
)
def _sum_taps_kernel(
    taps_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    image_ptr: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    halo: tl.int32,
    pixel_step: tl.int32,
    output_step: tl.int32,
    BLOCK_P: tl.constexpr,
) -> None:
    output, outputs, item = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    pixels, rows = height * width, height + 2 * halo
    p = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    total = tl.zeros((BLOCK_P,), tl.float32) + tl.load(bias_ptr + output)
    for tap in tl.static_range(9):
        row, column = p // width + halo + (tap // 3 - 1), p % width + (tap % 3 - 1)
        inside = (row >= 0) & (row < rows) & (column >= 0) & (column < width)
        at = (((item * rows + row) * outputs + output) * 9 + tap) * width + column
        total += tl.load(taps_ptr + at, inside, 0.0)
    at = item * outputs * pixels + output.to(tl.int64) * output_step + p.to(tl.int64) * pixel_step
    tl.store(image_ptr + at, total, p < pixels)
