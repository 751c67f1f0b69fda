"""Triton kernels for GroupNorm on [batch, height, width, channels].

A program takes a run of consecutive pixels and a block of channels. No size that follows from the
image is a compile-time constant or is specialized on, so a new size compiles nothing.
"""

import triton
import triton.language as tl
from torch import Tensor

from labkit.ops.epilogue import Moments
from labkit.ops.kernels import compiling

# 128 half-precision channels are two whole cache lines, and the narrowest SD layer.
_BLOCK_C = 128
# Four programs for each of an H100's multiprocessors, so all run in one wave. Every further program
# pays for another reduction, which is most of the time on small tensors.
_MEASURE_PROGRAMS = 528
# Small tiles keep the sums in few registers, and prefetching keeps enough bytes in flight anyway.
_MEASURE_BLOCK_P = 16
_MEASURE_STAGES = 4
_APPLY_BLOCK_P = 32


def add_and_measure(x: Tensor, bias: Tensor | None, addend: Tensor | None) -> Moments:
    """The moments of `x`. Given an addend, first `x += bias + addend`."""
    batch, height, width, channels = x.shape
    pixels, blocks = height * width, _cdiv(channels, _BLOCK_C)
    most_runs = max(1, _MEASURE_PROGRAMS // (batch * blocks))
    run_pixels = _cdiv(pixels, most_runs * _MEASURE_BLOCK_P) * _MEASURE_BLOCK_P
    runs = _cdiv(pixels, run_pixels)
    moments = Moments.empty(batch, channels, runs, x.device)
    _measure_kernel[(blocks, runs, batch)](
        x, None if addend is None else bias, addend, *moments, pixels, run_pixels, channels,
        BLOCK_P=_MEASURE_BLOCK_P, BLOCK_C=_BLOCK_C, STAGES=_MEASURE_STAGES,
    )  # fmt: skip
    return moments


def affine(
    moments: Moments,
    pending_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    eps: float,
    totals: Tensor | None = None,
    is_first: bool = True,
) -> Tensor:
    """Scale and shift, [batch, 2, channels], that normalize `x + pending_bias`.

    If `x` is one part of an image, they are those of all the parts so far. `totals` sums these up:
    a count, a mean and a sum of squared deviations, [batch, groups, 3] in fp32.
    """
    batch, _, channels, runs = moments.values.shape
    out = moments.values.new_empty((batch, 2, channels))
    # Absent totals have a stand-in that is never used, since None would compile another kernel.
    _affine_kernel[(groups, batch)](
        *moments, pending_bias, weight, bias, out, out if totals is None else totals,
        runs, channels // groups, eps, int(not is_first), int(totals is not None),
        BLOCK=2048, num_warps=8,
    )  # fmt: skip
    return out


def apply(x: Tensor, affine: Tensor, out: Tensor, activates: bool) -> Tensor:
    batch, height, width, channels = x.shape
    tiles = _cdiv(height * width, _APPLY_BLOCK_P) * _cdiv(channels, _BLOCK_C)
    _apply_kernel[(tiles, batch)](
        x, affine, out, height * width, channels,
        SILU=activates, BLOCK_P=_APPLY_BLOCK_P, BLOCK_C=_BLOCK_C,
    )  # fmt: skip
    return out


def _cdiv(count: int, size: int) -> int:
    """Triton's own takes microseconds, which a small image notices."""
    return -(-count // size)


@compiling.kernel
@triton.jit(do_not_specialize=["pixels", "run_pixels"])
def _measure_kernel(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    pixels: tl.int32,
    run_pixels: tl.int32,
    channels: tl.tensor,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    run, runs, item = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    count = tl.minimum(run_pixels, pixels - run * run_pixels)
    c = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    in_c = c < channels
    first = (item * pixels + run * run_pixels) * channels + c

    # Sums are taken about the run's first pixel, so a large mean cannot cancel the variance away.
    pivot = tl.load(x_ptr + first, in_c, 0.0).to(tl.float32)
    if addend_ptr is not None:
        bias = tl.load(bias_ptr + c, in_c, 0.0)
        pivot += bias + tl.load(addend_ptr + first, in_c, 0.0).to(tl.float32)
        tl.debug_barrier()  # every warp reads the pivot before any overwrites it

    # Each lane keeps its own sums: a reduction inside the loop would stall the loads.
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    squares = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for start in tl.range(0, count, BLOCK_P, num_stages=STAGES):
        p = start + tl.arange(0, BLOCK_P)
        at = first[None, :] + p[:, None] * channels
        inside = (p < count)[:, None] & in_c[None, :]
        x = tl.load(x_ptr + at, inside, 0.0)
        if addend_ptr is not None:
            addend = tl.load(addend_ptr + at, inside, 0.0).to(tl.float32)
            x = (x.to(tl.float32) + bias[None, :] + addend).to(x.dtype)
            tl.store(x_ptr + at, x, inside)
        deviation = tl.where(inside, x.to(tl.float32) - pivot[None, :], 0.0)
        total += deviation
        squares += deviation * deviation

    summed = tl.sum(total, 0)
    out = moments_ptr + (item * 2 * channels + c) * runs + run
    tl.store(out, pivot + summed / count, in_c)
    tl.store(out + channels * runs, tl.sum(squares, 0) - summed * (summed / count), in_c)
    tl.store(counts_ptr + run, count)


@compiling.kernel
@triton.jit(do_not_specialize=["runs", "group_channels", "reads_totals", "writes_totals"])
def _affine_kernel(
    moments_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    runs: tl.int32,
    group_channels: tl.int32,
    eps: tl.float32,
    reads_totals: tl.int32,
    writes_totals: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    channels = tl.num_programs(0) * group_channels
    first_c, item = tl.program_id(0) * group_channels, tl.program_id(1).to(tl.int64)
    means_ptr = moments_ptr + (item * 2 * channels + first_c) * runs

    # Each lane merges the runs that it loads by Chan's update, and then the lanes are merged.
    # The first lane starts from the earlier parts.
    totals_ptr += 3 * (item * tl.num_programs(0) + tl.program_id(0)) + tl.zeros((BLOCK,), tl.int32)
    lane = tl.arange(0, BLOCK)
    count = tl.load(totals_ptr, lane < reads_totals, 0.0)
    mean = tl.load(totals_ptr + 1, lane < reads_totals, 0.0)
    squares = tl.load(totals_ptr + 2, lane < reads_totals, 0.0)
    for start in range(0, group_channels * runs, BLOCK):
        i = start + tl.arange(0, BLOCK)
        inside = i < group_channels * runs
        n = tl.load(counts_ptr + i % runs, inside, 0.0)
        step = tl.load(means_ptr + i, inside, 0.0) - mean
        if pending_ptr is not None:
            step += tl.load(pending_ptr + first_c + i // runs, inside, 0.0)
        share = n / tl.maximum(count + n, 1.0)
        squares += tl.load(means_ptr + channels * runs + i, inside, 0.0)
        squares += step * step * (count * share)
        mean += step * share
        count += n
    total = tl.sum(count, 0)
    group_mean = tl.sum(mean * count, 0) / total
    variance = tl.sum(squares + count * (mean - group_mean) * (mean - group_mean), 0) / total
    tl.store(totals_ptr, total, lane < writes_totals)
    tl.store(totals_ptr + 1, group_mean, lane < writes_totals)
    tl.store(totals_ptr + 2, variance * total, lane < writes_totals)
    inverse_std = 1.0 / tl.sqrt(tl.maximum(variance, 0.0, tl.PropagateNan.ALL) + eps)

    for start in range(0, group_channels, BLOCK):
        c = first_c + start + tl.arange(0, BLOCK)
        in_c = c < first_c + group_channels
        scale = tl.load(weight_ptr + c, in_c) * inverse_std
        if pending_ptr is not None:
            shift = (tl.load(pending_ptr + c, in_c) - group_mean) * scale
        else:
            shift = -group_mean * scale
        out = affine_ptr + item * 2 * channels + c
        tl.store(out, scale, in_c)
        tl.store(out + channels, shift + tl.load(bias_ptr + c, in_c), in_c)


@compiling.kernel
@triton.jit(do_not_specialize=["pixels"])
def _apply_kernel(
    x_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pixels: tl.int32,
    channels: tl.tensor,
    SILU: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    blocks, item = tl.cdiv(channels, BLOCK_C), tl.program_id(1).to(tl.int64)
    # From the bottom up: the pass before left the last rows in L2, and the next wants the first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    p = tile // blocks * BLOCK_P + tl.arange(0, BLOCK_P)
    c = tile % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    y = load_normalized(x_ptr, affine_ptr, item, p, c, pixels, channels, SILU)
    at = (item * pixels + p)[:, None] * channels + c[None, :]
    tl.store(out_ptr + at, y, (p < pixels)[:, None] & (c < channels)[None, :])


@triton.jit
def load_normalized(
    x_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    item: tl.tensor,
    p: tl.tensor,
    c: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    SILU: tl.constexpr,
) -> tl.tensor:
    """Pixels `p` × channels `c` of one item, normalized; channels past the last are zero."""
    in_c = c < channels
    at = (item * pixels + p)[:, None] * channels + c[None, :]
    x = tl.load(x_ptr + at, (p < pixels)[:, None] & in_c[None, :], 0.0)
    scale_ptr = affine_ptr + item * 2 * channels + c
    scale, shift = tl.load(scale_ptr, in_c, 0.0), tl.load(scale_ptr + channels, in_c, 0.0)
    y = x.to(tl.float32) * scale[None, :] + shift[None, :]
    return (silu(y) if SILU else y).to(x.dtype)


@triton.jit
def silu(y: tl.tensor) -> tl.tensor:
    """Not by sigmoid, whose division checks its range, which doubles the instructions."""
    root = tl.rsqrt(1 + tl.exp2(y * -1.4426950408889634))
    return y * (root * root)
