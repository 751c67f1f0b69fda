"""The implicit GEMM's kernel. A program makes a run of consecutive pixels × a block of outputs."""

import triton
import triton.language as tl
from torch import Tensor

from labkit import devices
from labkit.ops.conv.problem import Problem
from labkit.ops.epilogue import Moments
from labkit.ops.kernels import compiling
from labkit.ops.kernels.gemm_tile import Tile


def convolve(
    problem: Problem,
    tile: Tile,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    measure: bool = False,
    fixed: bool,
) -> Moments | None:
    """Fill `out`. With `fixed`, the image's size is compiled in."""
    phases, outputs, down, across, inputs = weight.shape
    rows, columns = problem.out_height // problem.scale, problem.out_width // problem.scale
    # Statistics are by item. Without them a run may span items, and small images fill their tiles.
    series = problem.batch if measure else 1
    pixels = problem.batch // series * rows * columns
    runs = phases * triton.cdiv(pixels, tile.pixels)
    moments = Moments.empty(series, outputs, runs, x.device) if measure else None
    sizes = problem.height, problem.width, rows, columns, pixels
    # The epilogue would take 150 registers. At 128, two programs share a multiprocessor, and one's
    # epilogue hides behind the other's loop.
    shares = tile.warps == 8 and tile.pixels * tile.outputs <= 128 * 128 and x.itemsize == 2
    capped = {"maxnreg": 128} if shares and not devices.is_rocm() else {}
    _gemm_kernel[(runs * triton.cdiv(outputs, tile.outputs), series)](
        x, weight, out, bias, addend, *(moments or (None, None)), inputs, outputs, *sizes,
        *(sizes if fixed else [0] * len(sizes)),
        down, across, *problem.stride, *problem.padding, *problem.dilation, problem.scale,
        BLOCK_P=tile.pixels, BLOCK_O=tile.outputs, BLOCK_I=tile.inputs,
        PRECISION="tf32" if tile.tf32 else "ieee",
        SUMS=tl.float16 if problem.half_sums else tl.float32,
        num_warps=tile.warps, num_stages=tile.stages, **capped,
    )  # fmt: skip
    return moments


@compiling.kernel
@triton.jit(do_not_specialize=["height", "width", "rows", "columns", "pixels"])
def _gemm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    pixels: tl.int32,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIXELS: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    STRIDE_X: tl.constexpr,
    PAD_Y: tl.constexpr,
    PAD_X: tl.constexpr,
    DILATION_Y: tl.constexpr,
    DILATION_X: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_O: tl.constexpr,
    BLOCK_I: tl.constexpr,
    PRECISION: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    if PIXELS:
        height, width, rows, columns, pixels = HEIGHT, WIDTH, ROWS, COLUMNS, PIXELS
    # Programs that read the same pixels are neighbours, so all but one find them in the cache.
    blocks = tl.cdiv(outputs, BLOCK_O)
    o = tl.program_id(0) % blocks * BLOCK_O + tl.arange(0, BLOCK_O)
    phase = tl.program_id(0) // blocks % (SCALE * SCALE)
    run = tl.program_id(0) // blocks // (SCALE * SCALE)
    p = run * BLOCK_P + tl.arange(0, BLOCK_P)
    in_p, in_o = p < pixels, o < outputs
    item, row, column = tl.program_id(1) + p // (rows * columns), p // columns % rows, p % columns

    top = row * STRIDE_Y - PAD_Y + phase // SCALE
    left = column * STRIDE_X - PAD_X + phase % SCALE
    top = tl.where(in_p, top, height)  # below the image, so that the loop has one mask less
    i = tl.arange(0, BLOCK_I)
    corner = ((item.to(tl.int64) * height + top) * width + left) * inputs
    x_ptr += corner[:, None] + i[None, :]
    first_tap = (phase * outputs + o).to(tl.int64) * (DOWN * ACROSS) * inputs
    weight_ptr += first_tap[None, :] + i[:, None]

    # One loop, so that prefetching runs across taps. Taps go fastest: their count is a constant,
    # so the loop divides by no variable.
    y = tl.zeros((BLOCK_P, BLOCK_O), SUMS)
    for step in range(tl.cdiv(inputs, BLOCK_I) * (DOWN * ACROSS)):
        tap, start = step % (DOWN * ACROSS), step // (DOWN * ACROSS) * BLOCK_I
        dy, dx = tap // ACROSS * DILATION_Y, tap % ACROSS * DILATION_X
        inside = (top + dy >= 0) & (top + dy < height) & (left + dx >= 0) & (left + dx < width)
        in_i = start + i < inputs
        shift = (dy * width + dx) * inputs + start
        x = tl.load(x_ptr + shift, inside[:, None] & in_i[None, :], 0.0)
        weight = tl.load(weight_ptr + (tap * inputs + start), in_i[:, None] & in_o[None, :], 0.0)
        y = tl.dot(x, weight, y, input_precision=PRECISION, out_dtype=SUMS)
    y = y.to(tl.float32)

    out_row = (item.to(tl.int64) * rows + row) * SCALE + phase // SCALE
    at = ((out_row * columns + column) * SCALE + phase % SCALE)[:, None] * outputs + o[None, :]
    wanted = in_p[:, None] & in_o[None, :]
    if addend_ptr is not None:
        y += tl.load(bias_ptr + o, in_o, 0.0)[None, :]
        y += tl.load(addend_ptr + at, wanted, 0.0).to(tl.float32)
    tl.store(out_ptr + at, y.to(out_ptr.dtype.element_ty), wanted)

    if moments_ptr is not None:
        # The tile is in registers, so a second pass about its own mean reads nothing.
        count = tl.minimum(BLOCK_P, pixels - run * BLOCK_P)
        mean = tl.sum(tl.where(in_p[:, None], y, 0.0), 0) / count
        deviation = tl.where(in_p[:, None], y - mean[None, :], 0.0)
        series_runs = tl.cdiv(pixels, BLOCK_P)
        runs = series_runs * (SCALE * SCALE)
        moments_ptr += (tl.program_id(1).to(tl.int64) * 2 * outputs + o) * runs
        moments_ptr += phase * series_runs + run
        tl.store(moments_ptr, mean, in_o)
        tl.store(moments_ptr + outputs * runs, tl.sum(deviation * deviation, 0), in_o)
        tl.store(counts_ptr + phase * series_runs + run, count)
