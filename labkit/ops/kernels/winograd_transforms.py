"""The three transforms of Winograd F(4×4, 3×3). They compute in fp32, and store fp16.

The points are 0, ±2/3, ±3/2 and infinity, which magnify rounding half as much as the usual 0, ±1
and ±2. A thread holds a whole patch for a few channels, so nothing passes between threads.

Transformed activations are [36, tiles, frames, channels], for one run of a frame's tiles.
"""

import triton
import triton.language as tl
from torch import Tensor

from labkit import devices
from labkit.ops.conv.problem import Problem
from labkit.ops.epilogue import LEAST_SQUARES, Epilogue, Moments, Prologue
from labkit.ops.kernels import compiling
from labkit.ops.kernels.group_norm_passes import silu
from labkit.ops.kernels.rms_finish import activated, inverse_norm

_A, _B = tl.constexpr(2 / 3), tl.constexpr(3 / 2)
# The input transform multiplies a patch's length by at most 9.3, and a filter has length 1. So
# nothing overflows fp16 if a whole frame is scaled to this length.
_FRAME_LENGTH = 6000.0
# Four channels for each thread. With eight, a patch would not fit its registers.
_WARP_CHANNELS = 128
_BLOCK = 4 * _WARP_CHANNELS
WHOLE_PIXEL_CHANNELS = 2048  # the most that one program holds, as it must to apply an RMS norm


def filters(weight: Tensor, lengths: Tensor, out: Tensor) -> Tensor:
    """From [outputs, taps, 3, 3, inputs] to [36, outputs, taps × inputs], over their lengths."""
    outputs, taps, _, _, inputs = weight.shape
    grid = (-(-outputs * taps * inputs // _BLOCK),)
    _filter_kernel[grid](weight, lengths, out, outputs, taps, inputs, BLOCK=_BLOCK)
    return out


def inputs(
    problem: Problem,
    past: Tensor | None,
    x: Tensor,
    prologue: Prologue,
    first: int,
    out: Tensor,
    *,
    by_frame: bool,
) -> None:
    """Of the tiles from `first` on. Any past comes before the frames of `x`.

    `out` is [36, tiles, frames, channels]. With `by_frame`, a frame's tiles lie together in memory.
    """
    _, tiles, frames, channels = out.shape
    _input_kernel[(-(-tiles * frames * channels // _BLOCK),)](
        x, x if past is None else past, prologue.affine, prologue.most_rms, out, _gain(problem),
        channels, first, tiles, -(-problem.out_width // 4), frames, frames - problem.batch,
        problem.height, problem.width, *problem.padding,
        BY_FRAME=by_frame, PADDING=problem.padding_mode,
        BLOCK=_BLOCK, PTX=devices.runs_ptx(x.device),
        **({} if prologue.affine is None else _registers(168)),
    )  # fmt: skip


def runs(problem: Problem, tiles: int) -> int:
    """Those that `outputs` adds to the moments, for so many tiles."""
    return -(-tiles // _output_block(problem)[0])


def outputs(
    problem: Problem,
    products: Tensor,
    lengths: Tensor,
    prologue: Prologue,
    epilogue: Epilogue,
    first: int,
    out: Tensor,
    moments: Moments | None,
    first_run: int,
    *,
    by_frame: bool,
) -> None:
    """Of the tiles from `first` on. It finishes an RMS norm, or else fills runs of `moments`."""
    (block_t, block_c), tiles = _output_block(problem), products.shape[1]
    bias, addend, gain, total, (function, normalizes, eps, shift) = epilogue
    warps = block_t * block_c // _WARP_CHANNELS
    # What is absent has a stand-in that is never used, since None would compile another kernel.
    _output_kernel[(problem.batch * -(-problem.outputs // block_c) * runs(problem, tiles),)](
        products, lengths, prologue.most_rms, lengths if bias is None else bias,
        out if addend is None else addend, out if total is None else total,
        lengths if gain is None else gain, shift, out, *(moments or (None, None)),
        _gain(problem), eps, LEAST_SQUARES, problem.outputs, problem.batch, first, tiles,
        -(-problem.out_width // 4), problem.out_height, problem.out_width,
        first_run, len(moments.counts) if moments else 0,
        int(bias is not None), int(addend is not None), int(total is not None or gain is None),
        int(gain is not None), BY_FRAME=by_frame, FUNCTION=function,
        NORMALIZES=normalizes,
        BLOCK_T=block_t, BLOCK_C=block_c, PTX=devices.runs_ptx(out.device), num_warps=warps,
        **_registers(168 if warps < 8 else 128),
    )  # fmt: skip


def _output_block(problem: Problem) -> tuple[int, int]:
    """Tiles and channels. An RMS norm needs whole pixels, and moments gain by longer runs."""
    if not problem.finishes:
        return 8, 64
    if problem.outputs > WHOLE_PIXEL_CHANNELS:
        return 1, 4 * _WARP_CHANNELS
    channels = 1 << (problem.outputs - 1).bit_length()
    return max(1, 2 * _WARP_CHANNELS // channels), channels


def _registers(count: int) -> dict[str, int]:
    """Left alone, ptxas takes so many that too few programs run at once to hide their loads."""
    return {} if devices.is_rocm() else {"maxnreg": count}


def _gain(problem: Problem) -> float:
    """The input is multiplied by this, over the bound on its root mean square."""
    pixels = problem.height * problem.width
    if problem.padding_mode != "zeros":  # a patch then has 36 pixels, however few the frame has
        pixels = max(pixels, 36)
    return _FRAME_LENGTH * (problem.taps * pixels * problem.inputs) ** -0.5


@triton.jit
def _silu_of_twice(half: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """NVIDIA's tanh is one instruction, and closer than fp16's rounding."""
    if PTX:
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, is_pure=True, pack=1
        )
        y = half + half * tanh
    else:
        y = silu(2 * half)
    return y


@triton.jit
def _of_filter(g: tl.tuple) -> tl.tuple:
    """The filter as a polynomial at each point, over that point's distances from the others."""
    NEAR: tl.constexpr = 1 / (2 * _A * _A * (_A * _A - _B * _B))
    FAR: tl.constexpr = 1 / (2 * _B * _B * (_B * _B - _A * _A))
    near, far = (g[0] + g[2] * (_A * _A)) * NEAR, (g[0] + g[2] * (_B * _B)) * FAR
    odd_near, odd_far = g[1] * (_A * NEAR), g[1] * (_B * FAR)
    return g[0], near + odd_near, near - odd_near, far + odd_far, far - odd_far, g[2]


@triton.jit
def _of_input(d: tl.tuple) -> tl.tuple:
    """Each point's coefficients are those of the polynomial that is zero at the others."""
    near, odd_near = d[4] - d[2] * (_B * _B), d[3] - d[1] * (_B * _B)
    far, odd_far = d[4] - d[2] * (_A * _A), d[3] - d[1] * (_A * _A)
    return (
        d[0] - d[2] * (_A * _A) + near,
        near + odd_near * _A,
        near - odd_near * _A,
        far + odd_far * _B,
        far - odd_far * _B,
        d[5] - d[3] * (_A * _A) - d[3] * (_B * _B) + d[1],
    )


@triton.jit
def _of_products(m: tl.tuple) -> tl.tuple:
    """Output `i` weighs each point's product by the point to the power of `i`."""
    near, odd_near, far, odd_far = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + near + far,
        odd_near * _A + odd_far * _B,
        near * (_A * _A) + far * (_B * _B),
        m[5] + odd_near * (_A * _A * _A) + odd_far * (_B * _B * _B),
    )


@triton.jit
def _within(index: tl.tensor, size: tl.tensor, PADDING: tl.constexpr) -> tl.tensor:
    """The pixel that one of padding repeats. A last tile reaches further, for no output."""
    if PADDING == "reflect":
        index = size - 1 - tl.abs(size - 1 - tl.abs(index))
    return tl.minimum(tl.maximum(index, 0), size - 1)


@triton.jit
def _column(rows: tl.tuple, j: tl.constexpr) -> tl.tuple:
    column: tl.tuple = ()
    for i in tl.static_range(len(rows)):
        column += (rows[i][j],)
    return column


@compiling.kernel
@triton.jit(do_not_specialize=["outputs", "taps"])
def _filter_kernel(
    weight_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    out_ptr: tl.tensor,
    outputs: tl.int32,
    taps: tl.int32,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at, count = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), outputs * taps * channels
    row, inside = at // channels, at < count
    scale = 1 / tl.load(lengths_ptr + row // taps, inside, 1.0)
    weight_ptr += row * 9 * channels + at % channels
    rows: tl.tuple = ()
    for i in tl.static_range(3):
        g: tl.tuple = ()
        for j in tl.static_range(3):
            g += (tl.load(weight_ptr + (3 * i + j) * channels, inside).to(tl.float32) * scale,)
        rows += (_of_filter(g),)
    for j in tl.static_range(6):
        column = _of_filter(_column(rows, j))
        for i in tl.static_range(6):
            tl.store(out_ptr + at + (6 * i + j) * count, column[i].to(tl.float16), inside)


_INPUT_NUMBERS = "first tiles across frames past_frames height width pad_y pad_x"


@compiling.kernel
@triton.jit(do_not_specialize=_INPUT_NUMBERS.split())
def _input_kernel(
    x_ptr: tl.tensor,
    past_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    most_rms_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gain: tl.float32,
    channels: tl.tensor,
    first: tl.int32,
    tiles: tl.int32,
    across: tl.int32,
    frames: tl.int32,
    past_frames: tl.int32,
    height: tl.int32,
    width: tl.int32,
    pad_y: tl.int32,
    pad_x: tl.int32,
    BY_FRAME: tl.constexpr,
    PADDING: tl.constexpr,
    BLOCK: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    at, count = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tiles * frames * channels
    c, pixel = at % channels, at // channels
    if BY_FRAME:
        frame, tile = pixel // tiles, first + pixel % tiles
    else:
        frame, tile = pixel % frames, first + pixel // frames
    top, left = tile // across * 4 - pad_y, tile % across * 4 - pad_x
    is_past, wanted = frame < past_frames, at < count
    item = tl.where(is_past, frame, frame - past_frames).to(tl.int64)
    corner = ((item * height + top) * width + left) * channels + c
    # The choice hides from Triton that a pixel's channels are aligned, and can be loaded together.
    x_ptr = tl.max_contiguous(tl.multiple_of(tl.where(is_past, past_ptr, x_ptr) + corner, 16), 16)
    gain /= tl.load(most_rms_ptr)
    if affine_ptr is not None:
        affine_ptr += item * 2 * channels + c
        half_scale = tl.load(affine_ptr, wanted) * 0.5
        half_shift = tl.load(affine_ptr + channels, wanted) * 0.5

    # All loads come first, or the compiler waits for each before it starts the next.
    pixels: tl.tuple = ()
    gains: tl.tuple = ()
    for k in tl.static_range(36):
        row, column = top + k // 6, left + k % 6
        if PADDING == "zeros":
            inside = (wanted & (row >= 0) & (row < height)) & ((column >= 0) & (column < width))
            step = k // 6 * width + k % 6
        else:
            inside = wanted
            step = (_within(row, height, PADDING) - top) * width
            step += _within(column, width, PADDING) - left
        pixels += (tl.load(x_ptr + step * channels, inside, 0.0),)
        gains += (gain if affine_ptr is None else tl.where(inside, gain, 0.0),)
    rows: tl.tuple = ()
    for i in tl.static_range(6):
        d: tl.tuple = ()
        for k in tl.static_range(6 * i, 6 * i + 6):
            x = pixels[k].to(tl.float32)
            if affine_ptr is not None:
                x = _silu_of_twice(x * half_scale + half_shift, PTX)
            d += (x * gains[k],)
        rows += (_of_input(d),)
    for j in tl.static_range(6):
        column = _of_input(_column(rows, j))
        for i in tl.static_range(6):
            tl.store(out_ptr + at + (6 * i + j) * count, column[i].to(tl.float16), wanted)


_OUTPUT_NUMBERS = "items first tiles across height width first_run all_runs biases adds keeps norms"


@compiling.kernel
@triton.jit(do_not_specialize=_OUTPUT_NUMBERS.split())
def _output_kernel(
    products_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    most_rms_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    total_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    out_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    gain: tl.float32,
    eps: tl.float32,
    least_squares: tl.float32,
    channels: tl.tensor,
    items: tl.int32,
    first: tl.int32,
    tiles: tl.int32,
    across: tl.int32,
    height: tl.int32,
    width: tl.int32,
    first_run: tl.int32,
    all_runs: tl.int32,
    biases: tl.int32,
    adds: tl.int32,
    keeps: tl.int32,
    norms: tl.int32,
    BY_FRAME: tl.constexpr,
    FUNCTION: tl.constexpr,
    NORMALIZES: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    blocks = tl.cdiv(channels, BLOCK_C)
    # Programs follow one another as their products lie in memory.
    place, runs = tl.program_id(0) // blocks, tl.cdiv(tiles, BLOCK_T)
    if BY_FRAME:
        item, run = place // runs, place % runs
    else:
        item, run = place % items, place // items
    c = tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    t = run * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    in_c, count = c < channels, tiles * items * channels
    top, left, wanted = (first + t) // across * 4, (first + t) % across * 4, (t < tiles) & in_c
    rows_left, columns_left = tl.where(t < tiles, height - top, 0), width - left
    corner = ((item.to(tl.int64) * height + top) * width + left) * channels + c
    products_ptr += (item * tiles + t if BY_FRAME else t * items + item) * channels + c
    rows: tl.tuple = ()
    for i in tl.static_range(6):
        m: tl.tuple = ()
        for j in tl.static_range(6):
            m += (tl.load(products_ptr + (6 * i + j) * count, wanted, 0.0).to(tl.float32),)
        rows += (_of_products(m),)

    scale = tl.load(lengths_ptr + c, in_c, 0.0) * (tl.load(most_rms_ptr) / gain)
    bias = tl.load(bias_ptr + c, c < channels * biases, 0.0)
    sums: tl.tuple = ()
    insides: tl.tuple = ()
    steps: tl.tuple = ()
    for j in tl.static_range(4):
        column = _of_products(_column(rows, j))
        for i in tl.static_range(4):
            sums += (column[i] * scale + bias,)
            insides += ((i < rows_left) & (j < columns_left),)
            steps += ((i * width + j) * channels,)
    if adds:
        addends: tl.tuple = ()
        for k in tl.static_range(16):
            addends += (tl.load(addend_ptr + corner + steps[k], insides[k] & in_c, 0.0),)
        more: tl.tuple = ()
        for k in tl.static_range(16):
            more += (sums[k] + addends[k].to(tl.float32),)
        sums = more
    if keeps:
        for k in tl.static_range(16):
            tl.store(total_ptr + corner + steps[k], sums[k], insides[k] & in_c)

    if moments_ptr is None:
        half_norm, is_normed = tl.load(norm_ptr + c, in_c, 0.0) * 0.5, c < channels * norms
        if shift_ptr is not None:
            half_shift = tl.load(shift_ptr + c, in_c, 0.0) * 0.5
        for j in tl.static_range(0, 16, 4):
            if NORMALIZES:
                four = sums[j], sums[j + 1], sums[j + 2], sums[j + 3]
                inverses = _inverse_norms(four, eps, least_squares)
            for k in tl.static_range(j, j + 4):
                y = sums[k] * half_norm
                if NORMALIZES:
                    y *= inverses[k - j]
                if shift_ptr is not None:
                    y += half_shift
                y = _silu_of_twice(y, PTX) if FUNCTION == "silu" else activated(2 * y, FUNCTION)
                tl.store(out_ptr + corner + steps[k], y, insides[k] & is_normed)
    else:
        # The tiles are in registers, so a second pass about their own mean reads nothing.
        pixels = tl.sum(tl.minimum(rows_left, 4) * tl.minimum(columns_left, 4)).to(tl.float32)
        mean = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        squares = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        for k in tl.static_range(16):
            mean += tl.where(insides[k], sums[k], 0.0)
        mean = tl.sum(mean, 0, keep_dims=True) / pixels
        for k in tl.static_range(16):
            deviation = tl.where(insides[k], sums[k] - mean, 0.0)
            squares += deviation * deviation
        moments_ptr += (item.to(tl.int64) * 2 * channels + c) * all_runs + first_run + run
        tl.store(moments_ptr, mean, in_c)
        tl.store(moments_ptr + channels * all_runs, tl.sum(squares, 0, keep_dims=True), in_c)
        tl.store(counts_ptr + first_run + run, pixels)


@triton.jit
def _inverse_norms(y: tl.tuple, eps: tl.tensor, least_squares: tl.tensor) -> tl.tuple:
    """Of four pixels in one reduction, since each makes all warps wait for one another."""
    squares = tl.join(tl.join(y[0] * y[0], y[1] * y[1]), tl.join(y[2] * y[2], y[3] * y[3]))
    upper, lower = tl.split(inverse_norm(tl.sum(squares, 1, keep_dims=True) + eps, least_squares))
    return tl.split(upper) + tl.split(lower)
