"""Winograd's matmuls for a filter over three frames, in one launch on Hopper.

The rows for one output frame are three frames of the patches, which overlap the next one's. cuBLAS
cannot read overlapping rows, so it needs a launch for each frame, and small frames do not fill it.
"""

import triton
import triton.language as tl
from torch import Tensor

from labkit import devices
from labkit.ops.kernels import compiling
from labkit.ops.kernels.descriptor import described

_BLOCK_ROWS, _BLOCK_INPUTS = 128, 64
_DEEP_INPUTS = 1024  # from here on, a wider block gains more by its reads than its stores cost


def multiply(patches: Tensor, weights: Tensor, products: Tensor) -> None:
    """From [points, frames, tiles, inputs] by [points, outputs, taps × inputs]. All are dense."""
    (points, frames, tiles, outputs), inputs = products.shape, patches.shape[3]
    is_wide = inputs >= _DEEP_INPUTS and outputs % 256 == 0
    block, warps, stages = (256, 8, 3) if is_wide else (64 if outputs <= 64 else 128, 4, 4)
    _products_kernel[(devices.multiprocessors(patches.device),)](
        described(patches, patches.flatten(1, 2).shape, [1, _BLOCK_ROWS, _BLOCK_INPUTS]),
        described(weights, weights.shape, [1, block, _BLOCK_INPUTS]),
        described(products, products.flatten(1, 2).shape, [1, _BLOCK_ROWS, block]),
        points, frames * tiles, tiles, inputs, outputs, weights.shape[2] // inputs,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip


@compiling.kernel
@triton.jit(do_not_specialize=["points", "rows", "tiles", "inputs", "outputs", "taps"])
def _products_kernel(
    patches_desc: tl.tensor_descriptor,
    weights_desc: tl.tensor_descriptor,
    products_desc: tl.tensor_descriptor,
    points: tl.int32,
    rows: tl.int32,
    tiles: tl.int32,
    inputs: tl.int32,
    outputs: tl.int32,
    taps: tl.int32,
) -> None:
    BLOCK_R: tl.constexpr = patches_desc.block_shape[1]
    BLOCK_I: tl.constexpr = patches_desc.block_shape[2]
    BLOCK_O: tl.constexpr = weights_desc.block_shape[1]
    down, across = tl.cdiv(rows, BLOCK_R), tl.cdiv(outputs, BLOCK_O)
    steps = taps * tl.cdiv(inputs, BLOCK_I)
    # Each program takes many blocks, so that one's store overlaps the next one's loads.
    for block in tl.range(
        tl.program_id(0), points * down * across, tl.num_programs(0), flatten=True
    ):
        point, row = block // (down * across), block // across % down * BLOCK_R
        first_o = block % across * BLOCK_O
        total, tap, start = tl.zeros((BLOCK_R, BLOCK_O), tl.float32), 0, 0
        for _ in range(steps):
            x = patches_desc.load([point, row + tap * tiles, start]).reshape(BLOCK_R, BLOCK_I)
            w = weights_desc.load([point, first_o, tap * inputs + start]).reshape(BLOCK_O, BLOCK_I)
            total = tl.dot(x, w.T, total)
            start += BLOCK_I
            tap, start = tl.where(start < inputs, tap, tap + 1), tl.where(start < inputs, start, 0)
        y = total.to(tl.float16).reshape(1, BLOCK_R, BLOCK_O)
        products_desc.store([point, row, first_o], y)
