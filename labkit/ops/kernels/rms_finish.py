"""The Triton kernel that ends a convolution with an RMS norm. A program takes whole pixels."""

import triton
import triton.language as tl
from torch import Tensor

from labkit.ops.epilogue import LEAST_SQUARES, Epilogue
from labkit.ops.kernels import compiling
from labkit.ops.kernels.group_norm_passes import silu

_BLOCK_ELEMENTS = 4096  # 32 for each thread


def finish(y: Tensor, epilogue: Epilogue, out: Tensor) -> None:
    channels = y.shape[-1]
    pixels, block_c = y.numel() // channels, triton.next_power_of_2(channels)
    block_p = max(1, _BLOCK_ELEMENTS // block_c)
    function, normalizes, eps, shift = epilogue.activation
    _finish_kernel[(triton.cdiv(pixels, block_p),)](
        y, epilogue.bias, epilogue.gain, shift, epilogue.total, out, pixels, channels,
        eps, LEAST_SQUARES, ADDS=epilogue.adds, FUNCTION=function, NORMALIZES=normalizes,
        BLOCK_P=block_p, BLOCK_C=block_c,
    )  # fmt: skip


@compiling.kernel
@triton.jit(do_not_specialize=["pixels"])
def _finish_kernel(
    y_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    total_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pixels: tl.int64,
    channels: tl.tensor,
    eps: tl.float32,
    least_squares: tl.float32,
    ADDS: tl.constexpr,
    FUNCTION: tl.constexpr,
    NORMALIZES: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    p = tl.program_id(0).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    c = tl.arange(0, BLOCK_C)[None, :]
    at, inside = p * channels + c, (p < pixels) & (c < channels)
    y = tl.load(y_ptr + at, inside, 0.0).to(tl.float32)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + c, c < channels, 0.0)
    if ADDS:
        y += tl.load(total_ptr + at, inside, 0.0).to(tl.float32)
    if total_ptr is not None:
        tl.store(total_ptr + at, y, inside)
    if gain_ptr is not None:
        if NORMALIZES:
            y *= inverse_norm(tl.sum(y * y, 1) + eps, least_squares)[:, None]
            y *= tl.load(gain_ptr + c, c < channels, 0.0)
        if shift_ptr is not None:
            y += tl.load(shift_ptr + c, c < channels, 0.0)
        tl.store(out_ptr + at, activated(y, FUNCTION), inside)


@triton.jit
def activated(y: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "silu":
        y = silu(y)
    elif FUNCTION == "relu":
        y = tl.maximum(y, 0.0, tl.PropagateNan.ALL)
    return y


@triton.jit
def inverse_norm(squares: tl.tensor, least_squares: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.maximum(squares, least_squares, tl.PropagateNan.ALL))
