"""The Triton kernels of linear attention. A program takes one head and a run of pixels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit.ops.kernels import compiling

_BLOCK_P = 128


def sums(x: Tensor, width: int, most_runs: int) -> Tensor:
    batch, heads, pixels = len(x), x.shape[3] // (3 * width), x.shape[1] * x.shape[2]
    run_pixels = -(-pixels // (most_runs * _BLOCK_P)) * _BLOCK_P
    runs = -(-pixels // run_pixels)
    parts = x.new_empty((batch, runs, heads, width, width + 1), dtype=torch.float32)
    _sums_kernel[(heads, runs, batch)](x, parts, pixels, run_pixels, WIDTH=width, BLOCK_P=_BLOCK_P)
    return parts.sum(1)


def attend(x: Tensor, sums: Tensor, eps: float, out: Tensor) -> None:
    (batch, heads, width, _), pixels = sums.shape, x.shape[1] * x.shape[2]
    _attend_kernel[(heads * -(-pixels // _BLOCK_P), batch)](
        x, sums, out, eps, pixels, heads, WIDTH=width, BLOCK_P=_BLOCK_P
    )


@compiling.kernel
@triton.jit(do_not_specialize=["pixels", "run_pixels"])
def _sums_kernel(
    x_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    pixels: tl.int32,
    run_pixels: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    head, heads, run = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    item, c = tl.program_id(2).to(tl.int64), tl.arange(0, WIDTH)
    products, keys = tl.zeros((WIDTH, WIDTH), tl.float32), tl.zeros((BLOCK_P, WIDTH), tl.float32)
    for start in range(run * run_pixels, tl.minimum((run + 1) * run_pixels, pixels), BLOCK_P):
        p = start + tl.arange(0, BLOCK_P)[:, None]
        key_ptr = x_ptr + (((item * pixels + p) * heads + head) * 3 + 1) * WIDTH + c[None, :]
        key, value = tl.load(key_ptr, p < pixels, 0.0), tl.load(key_ptr + WIDTH, p < pixels, 0.0)
        key = tl.where(key < 0, tl.zeros_like(key), key)
        products = tl.dot(key.T, value, products, input_precision="ieee")
        keys += key.to(tl.float32)
    parts_ptr += (((item * tl.num_programs(1) + run) * heads + head) * WIDTH + c) * (WIDTH + 1)
    tl.store(parts_ptr[:, None] + c[None, :], products)
    tl.store(parts_ptr + WIDTH, tl.sum(keys, 0))


@compiling.kernel
@triton.jit(do_not_specialize=["pixels", "heads"])
def _attend_kernel(
    x_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.float32,
    pixels: tl.int32,
    heads: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    head, item, c = tl.program_id(0) % heads, tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    p = tl.program_id(0) // heads * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    at = ((item * pixels + p) * heads + head) * WIDTH
    query = tl.load(x_ptr + 3 * at + c[None, :], p < pixels, 0.0).to(tl.float32)
    query = tl.where(query < 0, 0.0, query)
    sums_ptr += ((item * heads + head) * WIDTH + c) * (WIDTH + 1)
    mixed = tl.dot(query, tl.load(sums_ptr[:, None] + c[None, :]), input_precision="ieee")
    total = tl.sum(query * tl.load(sums_ptr + WIDTH)[None, :], 1, keep_dims=True)
    tl.store(out_ptr + at + c[None, :], mixed / (total + eps), p < pixels)
