"""The implicit GEMM for Hopper in networks with RMS norms: causal in time, or on single frames.

The past is read where it lies, so nothing is joined or padded. A tile takes all the channels of its
pixels if it can, as a sum of powers of two, and then applies the next norm and activation itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from labkit import devices
from labkit.ops import rms_norm
from labkit.ops.conv.problem import Problem
from labkit.ops.epilogue import LEAST_SQUARES, Epilogue
from labkit.ops.kernels import compiling
from labkit.ops.kernels.descriptor import described
from labkit.ops.kernels.frames_tile import Tile, tile_for
from labkit.ops.kernels.rms_finish import activated, inverse_norm

_compiled: set[object] = set()


class _Pair(NamedTuple):
    """A descriptor for a tile's first part of the channels, and one for its last."""

    wide: object
    narrow: object


def convolve(
    problem: Problem,
    past: Tensor | None,
    x: Tensor,
    weight: Tensor,
    epilogue: Epilogue,
    out: Tensor,
) -> None:
    function, normalizes, _, shift = epilogue.activation

    def run(multiprocessors: int) -> None:
        tile = tile_for(problem, multiprocessors)
        if epilogue.gain is None or not normalizes or problem.outputs <= sum(tile.parts):
            _launch(problem, tile, past, x, weight, epilogue, out)
            return
        _launch(problem, tile, past, x, weight, epilogue._replace(gain=None), out)
        rest = Epilogue(gain=epilogue.gain, activation=epilogue.activation)
        rms_norm.finish(out if epilogue.total is None else epilogue.total, rest, out)

    # A small frame may take another tile. Both compile now, so that no later size waits for one.
    activation = epilogue.gain is None, function, normalizes, shift is None
    if (kind := (x.device, x.dtype, problem.inputs, problem.outputs, activation)) not in _compiled:
        with compiling.instead_of_launching(x.device):
            for multiprocessors in (0, 2**31):
                run(multiprocessors)
        _compiled.add(kind)
    run(devices.multiprocessors(problem.device))


def _launch(
    problem: Problem,
    tile: Tile,
    past: Tensor | None,
    x: Tensor,
    weight: Tensor,
    epilogue: Epilogue,
    out: Tensor,
) -> None:
    _, outputs, taps, down, across, inputs = weight.shape
    frames, scale, depth = problem.batch, problem.scale, taps * down * across * inputs
    rows, columns = problem.out_height // scale, problem.out_width // scale

    def pair(y: Tensor, shape: list[int], before: list[int], after: list[int]) -> _Pair:
        widths = {tile.parts[0], tile.parts[-1]}
        made = {width: described(y, shape, [*before, width, *after]) for width in widths}
        return _Pair(made[tile.parts[0]], made[tile.parts[-1]])

    def like_x(y: Tensor) -> object:
        return described(y, y.shape, [1, tile.rows, tile.columns, tile.inputs])

    def like_out(y: Tensor) -> _Pair:
        shape = [frames, rows, scale, columns, scale * outputs]
        return pair(y, shape, [1, tile.rows, 1, tile.columns], [])

    # What is absent has a stand-in that is never used, since None would compile another kernel.
    present, written = like_x(x), like_out(out)
    bias, _, gain, total, (function, normalizes, eps, shift) = epilogue
    assert bias is not None
    series = frames * scale**2 * -(-outputs // sum(tile.parts))
    _frames_kernel[(series, -(-columns // tile.columns), -(-rows // (tile.rows * tile.lines)))](
        present, present if past is None else like_x(past),
        *pair(weight, [weight.numel() // depth, depth], [], [tile.inputs]),
        *(written if total is None else like_out(total)), *written,
        bias, bias if gain is None else gain, shift, eps, LEAST_SQUARES,
        inputs, outputs, taps, down, across, *problem.padding, scale,
        int(epilogue.adds), int(total is not None or gain is None), int(gain is not None),
        FUNCTION=function, NORMALIZES=normalizes, PARTS=len(tile.parts), LINES=tile.lines,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


_NUMBERS = "inputs outputs taps down across pad_y pad_x scale adds keeps norms"


@compiling.kernel
@triton.jit(do_not_specialize=_NUMBERS.split())
def _frames_kernel(
    x_desc: tl.tensor_descriptor,
    past_desc: tl.tensor_descriptor,
    weight_desc: tl.tensor_descriptor,
    last_weight_desc: tl.tensor_descriptor,
    total_desc: tl.tensor_descriptor,
    last_total_desc: tl.tensor_descriptor,
    out_desc: tl.tensor_descriptor,
    last_out_desc: tl.tensor_descriptor,
    bias_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    eps: tl.float32,
    least_squares: tl.float32,
    inputs: tl.int32,
    outputs: tl.int32,
    taps: tl.int32,
    down: tl.int32,
    across: tl.int32,
    pad_y: tl.int32,
    pad_x: tl.int32,
    scale: tl.int32,
    adds: tl.int32,
    keeps: tl.int32,
    norms: tl.int32,
    FUNCTION: tl.constexpr,
    NORMALIZES: tl.constexpr,
    PARTS: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = x_desc.block_shape[1]
    BLOCK_P: tl.constexpr = ROWS * x_desc.block_shape[2]
    BLOCK_I: tl.constexpr = x_desc.block_shape[3]
    WIDE: tl.constexpr = weight_desc.block_shape[0]
    BLOCK_O: tl.constexpr = (PARTS - 1) * WIDE + last_weight_desc.block_shape[0]
    # Triton passes a patch of several rows through registers if it is the left operand, which is
    # slow, and in 3.6 also wrong now and then. So patches go on the right, and single rows left.
    TRANSPOSED: tl.constexpr = ROWS > 1
    weight_descs = (weight_desc,) * (PARTS - 1) + (last_weight_desc,)
    total_descs = (total_desc,) * (PARTS - 1) + (last_total_desc,)
    out_descs = (out_desc,) * (PARTS - 1) + (last_out_desc,)
    # Programs that read the same pixels are neighbours, so all but one find them in the cache.
    blocks, phases = tl.cdiv(outputs, BLOCK_O), scale * scale
    first_o, series = tl.program_id(0) % blocks * BLOCK_O, tl.program_id(0) // blocks
    frame, phase_y, phase_x = series // phases, series % phases // scale, series % scale
    left, top = tl.program_id(1) * x_desc.block_shape[2], tl.program_id(2) * ROWS * LINES
    first_filter = series % phases * outputs + first_o

    sums: tl.tuple = ()
    for j in tl.static_range(LINES * PARTS):
        sums += (_zeros(BLOCK_P, weight_descs[j % PARTS].block_shape[0], TRANSPOSED),)
    dt, dy, dx, start = 0, 0, 0, 0
    for _ in range(taps * down * across * tl.cdiv(inputs, BLOCK_I)):
        t, source = frame + dt + 1 - taps, x_desc
        if t < 0:
            t, source = t + 2, past_desc
        depth = ((dt * down + dy) * across + dx) * inputs + start
        weights: tl.tuple = ()
        for j in tl.static_range(PARTS):
            weights += (weight_descs[j].load([first_filter + j * WIDE, depth]),)
        row, column = top + phase_y - pad_y + dy, left + phase_x - pad_x + dx
        more: tl.tuple = ()
        for i in tl.static_range(LINES):
            x = source.load([t, row + i * ROWS, column, start]).reshape(BLOCK_P, BLOCK_I)
            for j in tl.static_range(PARTS):
                if TRANSPOSED:
                    more += (tl.dot(weights[j], x.T, sums[i * PARTS + j]),)
                else:
                    more += (tl.dot(x, weights[j].T, sums[i * PARTS + j]),)
        sums = more
        # Counted by hand, since a division would hold up each step's loads.
        start += BLOCK_I
        dx, start = tl.where(start < inputs, dx, dx + 1), tl.where(start < inputs, start, 0)
        dy, dx = tl.where(dx < across, dy, dy + 1), tl.where(dx < across, dx, 0)
        dt, dy = tl.where(dy < down, dt, dt + 1), tl.where(dy < down, dy, 0)

    channel = phase_x * outputs + first_o
    for i in tl.static_range(LINES):
        parts: tl.tuple = ()
        for j in tl.static_range(PARTS):
            y = sums[i * PARTS + j].T if TRANSPOSED else sums[i * PARTS + j]
            y += _by_channel(bias_ptr, first_o + j * WIDE, y.shape[1], outputs)
            at = [frame, top + i * ROWS, phase_y, left, channel + j * WIDE]
            if adds:
                y += total_descs[j].load(at).reshape(y.shape).to(tl.float32)
            if keeps:
                _store(total_descs[j], at, y)
            parts += (y,)
        if norms:
            if NORMALIZES:
                squares = tl.sum(parts[0] * parts[0], 1)
                for j in tl.static_range(1, PARTS):
                    squares += tl.sum(parts[j] * parts[j], 1)
                inverse = inverse_norm(squares + eps, least_squares)[:, None]
            for j in tl.static_range(PARTS):
                z = parts[j]
                if NORMALIZES:
                    z = z * inverse * _by_channel(gain_ptr, j * WIDE, z.shape[1], outputs)
                if shift_ptr is not None:
                    z += _by_channel(shift_ptr, first_o + j * WIDE, z.shape[1], outputs)
                place = [frame, top + i * ROWS, phase_y, left, channel + j * WIDE]
                _store(out_descs[j], place, activated(z, FUNCTION))


@triton.jit
def _zeros(PIXELS: tl.constexpr, OUTPUTS: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tensor:
    zeros = tl.zeros((PIXELS, OUTPUTS), tl.float32)
    return zeros.T if TRANSPOSED else zeros


@triton.jit
def _by_channel(ptr: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, end: tl.tensor) -> tl.tensor:
    c = first + tl.arange(0, COUNT)
    return tl.load(ptr + c, c < end, 0.0)[None, :]


@triton.jit
def _store(desc: tl.tensor_descriptor, at: tl.tuple, y: tl.tensor) -> None:
    desc.store(at, y.to(desc.dtype).reshape(desc.block_shape))
