"""Winograd F(4×4, 3×3): 36 products for 16 outputs, not 144, as matmuls over strips of tiles.

After nearest upsampling, a row of a patch reads a, b, b, c, c, d. Its transform at the point −1 is
then zero, so upsampling needs only 25 products, from a 4×4 patch of the small input.

It always computes in fp32: the transforms magnify rounding tenfold.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from labkit import devices
from labkit.ops.conv import pieces
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver

# And infinity. The upsampling's zero needs −1, 0, 1 and a pair of opposite sign.
_POINTS = (-1, 0, 1, 0.5, -0.5)
SIDE = 4
# On a CPU, enough rows to pay for reading the weights, while both buffers stay in the last cache.
_CPU_TILES, _GPU_TILES = 192, 2**13
# With fewer channels the transforms take longer than the products save. With fewer tiles, reading
# weights that are four times as large does.
_LEAST_CHANNELS, _LEAST_TILES = 96, 9


class _Packed(NamedTuple):
    weights: Tensor  # [points², in, out]
    forward: Tensor  # [points, a patch's side]
    back: Tensor  # [4, points]


class Winograd(Solver):
    name = "winograd"
    dynamic = True
    may_need_workspace = True
    weight_growth = 4.0

    def is_applicable(self, problem: Problem) -> bool:
        return (
            problem.filter == (3, 3)
            and problem.stride == problem.dilation == (1, 1)
            and problem.groups == problem.taps == 1
            and not problem.matmul_rounds
        )

    def workspace_bytes(self, problem: Problem) -> int:
        return 2 * 4 * _split(problem)[2]

    def cost(self, problem: Problem) -> float:
        if problem.on_gpu:  # fp32 leaves the matrix units idle
            return 8.0
        if not devices.cpu_has_arithmetic(problem.dtype):
            return 0.1
        tiles = problem.batch * _tiles(problem.out_height) * _tiles(problem.out_width)
        wide = min(problem.inputs, problem.outputs) >= _LEAST_CHANNELS
        if problem.dtype == torch.float32 and wide and tiles >= _LEAST_TILES:
            return 0.3 if problem.upsample else 0.4
        return 2.0

    def pack(self, problem: Problem, weight: Tensor) -> _Packed:
        forward, taps, back = _vandermonde(6).inverse().T, _vandermonde(3), _vandermonde(SIDE).T
        if problem.upsample:  # a patch's six pixels are these four, and the first point drops out
            spread = torch.eye(4, dtype=torch.float64, device="cpu")[[0, 1, 1, 2, 2, 3]]
            forward, taps, back = (forward @ spread)[1:], taps[1:], back[:, 1:]
        forward, taps, back = (
            matrix.float().contiguous().to(problem.device)
            for matrix in (forward, torch.kron(taps, taps), back)
        )
        weights = taps @ weight.float().permute(2, 3, 1, 0).reshape(9, -1)
        return _Packed(weights.view(-1, problem.inputs, problem.outputs), forward, back)

    def run(self, problem: Problem, x: Tensor, packed: _Packed, out: Tensor | None) -> Tensor:
        out, (*split, elements) = problem.output(out), _split(problem)
        buffers = [packed.weights.new_empty(elements) for _ in range(2)]
        for items, top, end in pieces.pieces(problem.batch, _tiles(problem.out_height), *split):
            _strip(
                problem, x[items], top, end, packed, out[items, top * SIDE : end * SIDE], *buffers
            )
        return out


def _strip(
    problem: Problem,
    x: Tensor,
    top: int,
    end: int,
    packed: _Packed,
    out: Tensor,
    a: Tensor,
    b: Tensor,
) -> None:
    """The tile rows from `top` to `end`. Each stage reads one buffer, and writes the other."""
    (points, patch), step = packed.forward.shape, SIDE // problem.scale
    grid = len(x), end - top, _tiles(problem.out_width)
    window = _view(b, len(x), *((count - 1) * step + patch for count in grid[1:]), problem.inputs)
    pieces.fill_window(window, x, top * step - problem.padding[0], -problem.padding[1])
    patches = window.unfold(1, patch, step).unfold(2, patch, step).permute(4, 5, 0, 1, 2, 3)
    spectra = _transform(packed.forward, _view(a, *patches.shape).copy_(patches), b, a)

    products = _view(b, points**2, math.prod(grid), problem.outputs)
    torch.bmm(spectra.view(points**2, -1, problem.inputs), packed.weights, out=products)

    tiles = _transform(packed.back, products, a, b).view(SIDE, SIDE, *grid, problem.outputs)
    tiles = tiles.permute(2, 3, 0, 4, 1, 5)
    _, height, width, _ = out.shape
    if height % SIDE or width % SIDE:
        out.copy_(
            _view(a, *tiles.shape).copy_(tiles).flatten(3, 4).flatten(1, 2)[:, :height, :width]
        )
    else:
        out.unflatten(2, (-1, SIDE)).unflatten(1, (-1, SIDE)).copy_(tiles)


def _transform(matrix: Tensor, squares: Tensor, spare: Tensor, result: Tensor) -> Tensor:
    """`matrix @ square @ matrix.T`, where the squares' two indices come first.

    With all tiles and channels as one long row, these are two large matmuls and not many tiny ones.
    """
    new, old = matrix.shape
    count = squares.numel() // old**2
    half = torch.mm(matrix, squares.view(old, -1), out=_view(spare, new, old * count))
    each = matrix.expand(new, -1, -1)
    return torch.bmm(each, half.view(new, old, count), out=_view(result, new, new, count))


def _vandermonde(terms: int) -> Tensor:
    """Evaluates a polynomial at the points. At infinity, that leaves the leading coefficient."""
    rows = [[point**power for power in range(terms)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64, device="cpu")


def _tiles(size: int) -> int:
    return -(-size // SIDE)


def _split(problem: Problem) -> tuple[int, int, int]:
    """The items and tile rows of a strip, and the elements of each of its two buffers."""
    across, most_tiles = _tiles(problem.out_width), _GPU_TILES if problem.on_gpu else _CPU_TILES
    items, rows = pieces.split(problem.batch, _tiles(problem.out_height), most_tiles // across)
    tile_elements = (25 if problem.upsample else 36) * max(problem.inputs, problem.outputs)
    return items, rows, items * rows * across * tile_elements


def _view(buffer: Tensor, *shape: int) -> Tensor:
    return buffer[: math.prod(shape)].view(shape)


SOLVERS = (Winograd(),)
