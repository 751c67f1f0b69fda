"""The implicit GEMM for Hopper, whose copy engine (TMA) fetches patches of the image.

The engine fills what lies outside with zeros, so the loop has no addresses and no masks. The
product is made transposed, outputs × pixels: the matrix instruction is then 256 wide even for 128
outputs, and a channel's statistics lie in four threads, not in all warps.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit import devices
from labkit.ops.conv.problem import Problem
from labkit.ops.epilogue import Moments, Shortcut
from labkit.ops.kernels import compiling
from labkit.ops.kernels.descriptor import described

_COLUMNS, _OUTPUTS, _INPUTS = 16, 128, 64
_MAX_SIZES = 1024


class _Tile(NamedTuple):
    rows: int
    sharing: int  # programs on a multiprocessor
    wave_time: float


# The large tile reads a quarter less from L2. But nothing hides its epilogue, as one small tile's
# loop hides another's, so it takes no addend. And small ones fill the card more evenly.
_LARGE, _SMALL = _Tile(16, 1, 1.0), _Tile(8, 2, 1.1)
_compiled: set[tuple[torch.device, torch.dtype]] = set()


def convolve(
    problem: Problem,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | Shortcut | None = None,
) -> Moments:
    """Fill `out`. The bias is added only with a plain addend."""
    if x.data_ptr() % 16:  # a caller's latent may start anywhere, and the copy engine cannot
        x = x.clone()
    if (x.device, x.dtype) not in _compiled:  # both now, so that no later size waits for one
        with compiling.instead_of_launching(x.device):
            for tile in (_LARGE, _SMALL):
                _launch(problem, tile, x, weight, out, None, None)
        _compiled.add((x.device, x.dtype))
    tiles = (_LARGE, _SMALL) if addend is None else (_SMALL,)
    tile = min(tiles, key=lambda tile: _runs(problem, tile)[0] * tile.wave_time)
    return _launch(problem, tile, x, weight, out, bias, addend)


def _runs(problem: Problem, tile: _Tile) -> tuple[int, int]:
    """The waves of tiles, and how many programs share one item, phase and block of outputs."""
    rows, columns = problem.out_height // problem.scale, problem.out_width // problem.scale
    tiles = -(-rows // tile.rows) * -(-columns // _COLUMNS)
    series = problem.batch * problem.scale**2 * -(-problem.outputs // _OUTPUTS)
    return _fewest_waves(tiles, series, tile.sharing * devices.multiprocessors(problem.device))


@functools.lru_cache(_MAX_SIZES)
def _fewest_waves(tiles: int, series: int, slots: int) -> tuple[int, int]:
    choices = (min(tiles, max(1, turns * slots // series)) for turns in (1, 2, 4))
    return min((-(-series * runs // slots) * -(-tiles // runs), runs) for runs in choices)


def _launch(
    problem: Problem,
    tile: _Tile,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None,
    addend: Tensor | Shortcut | None,
) -> Moments:
    _, outputs, down, across, inputs = weight.shape
    batch, scale = problem.batch, problem.scale
    runs = _runs(problem, tile)[1] * scale**2
    rows, columns = problem.out_height // scale, problem.out_width // scale
    moments = Moments.empty(batch, outputs, runs, x.device)

    def read(x: Tensor, weight: Tensor, depth: int) -> tuple[object, ...]:
        return (
            described(x, x.shape, [1, tile.rows, _COLUMNS, _INPUTS]),
            described(weight, [weight.numel() // depth, depth], [_OUTPUTS, _INPUTS]),
        )

    def like_out(y: Tensor) -> object:
        shape = [batch, rows, scale, columns, scale * outputs]
        return described(y, shape, [1, tile.rows, 1, _COLUMNS, _OUTPUTS])

    # What is absent has a stand-in that is never read, since None would compile another kernel.
    main, written = read(x, weight, down * across * inputs), like_out(out)
    skip_inputs = addend.x.shape[3] if isinstance(addend, Shortcut) else 0
    _tma_kernel[(runs * -(-outputs // _OUTPUTS), batch)](
        *main, *(read(*addend, skip_inputs) if isinstance(addend, Shortcut) else main),
        like_out(addend) if isinstance(addend, Tensor) else written, written,
        moments.values if bias is None else bias, *moments,
        inputs, skip_inputs, outputs, rows, columns, down, across, *problem.padding, scale,
        int(isinstance(addend, Tensor)),
        IS_LARGE=tile.sharing == 1, num_warps=8 // tile.sharing, num_stages=3,
    )  # fmt: skip
    return moments


_NUMBERS = "inputs skip_inputs outputs rows columns down across pad_y pad_x scale adds"


@compiling.kernel
@triton.jit(do_not_specialize=_NUMBERS.split())
def _tma_kernel(
    x_desc: tl.tensor_descriptor,
    weight_desc: tl.tensor_descriptor,
    skip_desc: tl.tensor_descriptor,
    shortcut_desc: tl.tensor_descriptor,
    addend_desc: tl.tensor_descriptor,
    out_desc: tl.tensor_descriptor,
    bias_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    inputs: tl.int32,
    skip_inputs: tl.int32,
    outputs: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    down: tl.int32,
    across: tl.int32,
    pad_y: tl.int32,
    pad_x: tl.int32,
    scale: tl.int32,
    adds: tl.int32,
    IS_LARGE: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = x_desc.block_shape[1]
    COLUMNS: tl.constexpr = x_desc.block_shape[2]
    BLOCK_O: tl.constexpr = weight_desc.block_shape[0]
    BLOCK_I: tl.constexpr = weight_desc.block_shape[1]
    BLOCK_P: tl.constexpr = ROWS * COLUMNS
    # Programs that read the same pixels are neighbours, so all but one find them in the cache.
    blocks, phases, item = tl.cdiv(outputs, BLOCK_O), scale * scale, tl.program_id(1)
    run, runs = tl.program_id(0) // blocks, tl.num_programs(0) // blocks
    first_o, phase = tl.program_id(0) % blocks * BLOCK_O, run % phases
    phase_y, phase_x = phase // scale, phase % scale
    first_filter, channel = phase * outputs + first_o, phase_x * outputs + first_o
    o, p = first_o + tl.arange(0, BLOCK_O), tl.arange(0, BLOCK_P)
    steps = tl.cdiv(inputs, BLOCK_I) * down * across
    tl.assume(steps > 0)  # or flattening adds a second epilogue, for a loop that never runs
    # The loops divide by no variable: that would hold up each step's loads.
    tiles_across = tl.cdiv(columns, COLUMNS)
    tiles, inverse = tl.cdiv(rows, ROWS) * tiles_across, 2**40 // tiles_across.to(tl.int64) + 1

    count, mean, squares = 0.0, tl.zeros((BLOCK_O,), tl.float32), tl.zeros((BLOCK_O,), tl.float32)
    # A pipelined store keeps a buffer of its own, which leaves no room for a second program.
    for tile in tl.range(
        run // phases, tiles, runs // phases, flatten=IS_LARGE, num_stages=None if IS_LARGE else 1
    ):
        tiles_above = (tile * inverse >> 40).to(tl.int32)
        top, left = tiles_above * ROWS, (tile - tiles_above * tiles_across) * COLUMNS
        y = tl.zeros((BLOCK_O, BLOCK_P), tl.float32)
        dy, dx, start = 0, 0, 0
        for _ in range(steps):
            x = x_desc.load([item, top + phase_y - pad_y + dy, left + phase_x - pad_x + dx, start])
            weight = weight_desc.load([first_filter, (dy * across + dx) * inputs + start])
            y = tl.dot(weight, x.reshape(BLOCK_P, BLOCK_I).T, y)
            dy, dx = tl.where(dx + 1 < across, dy, dy + 1), tl.where(dx + 1 < across, dx + 1, 0)
            dy, start = tl.where(dy < down, dy, 0), tl.where(dy < down, start, start + BLOCK_I)
        if not IS_LARGE:
            for i in range(0, skip_inputs, BLOCK_I):
                skip = skip_desc.load([item, top, left, i]).reshape(BLOCK_P, BLOCK_I)
                y = tl.dot(shortcut_desc.load([first_o, i]), skip.T, y)
            if adds:
                y += tl.load(bias_ptr + o, o < outputs, 0.0)[:, None]
                addend = addend_desc.load([item, top, phase_y, left, channel])
                y += addend.reshape(BLOCK_P, BLOCK_O).T.to(tl.float32)
        patch = y.to(out_desc.dtype).T.reshape(1, ROWS, 1, COLUMNS, BLOCK_O)
        out_desc.store([item, top, phase_y, left, channel], patch)

        # The tile's moments, about its own mean, join the program's by Chan's update.
        more = tl.minimum(ROWS, rows - top) * tl.minimum(COLUMNS, columns - left)
        inside = ((p // COLUMNS < rows - top) & (p % COLUMNS < columns - left))[None, :]
        own_mean = tl.sum(tl.where(inside, y, 0.0), 1) / more
        deviation = tl.where(inside, y - own_mean[:, None], 0.0)
        step, share = own_mean - mean, more / (count + more)
        squares += tl.sum(deviation * deviation, 1) + step * step * (count * share)
        count, mean = count + more, mean + step * share

    moments_ptr += (item.to(tl.int64) * 2 * outputs + o) * runs + run
    tl.store(moments_ptr, mean, o < outputs)
    tl.store(moments_ptr + outputs * runs, squares, o < outputs)
    tl.store(counts_ptr + run, count)
