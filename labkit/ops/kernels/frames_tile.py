"""The tiles of Hopper's kernel for frames. All are bound by reads from L2, so larger is faster."""

from typing import NamedTuple

from labkit.ops.conv.problem import Problem


class Tile(NamedTuple):
    parts: tuple[int, ...]  # of the outputs: powers of two, all alike but for the last
    rows: int
    columns: int
    inputs: int
    warps: int
    stages: int
    lines: int = 1  # such boxes of pixels, one below another
    slowness: float = 1.0  # its time for a product, over the usual


_FEW_INPUTS = 16  # the depth of one matrix instruction, which a picture's colours do not fill
SPLIT = Tile((128,), 16, 16, inputs=64, warps=8, stages=4)
WHOLE_PIXELS = (
    Tile((64,), 8, 16, inputs=64, warps=4, stages=3, slowness=2.0),
    # With outputs on the left, 96 would be padded to 128. Two of these share a multiprocessor.
    Tile((64, 32), 1, 64, inputs=32, warps=4, stages=5, lines=4, slowness=1.45),
    SPLIT,
    Tile((128, 16), 1, 64, inputs=32, warps=4, stages=5, lines=2, slowness=1.4),
    # Twice the pixels would not fit the registers. Two of these share a multiprocessor instead.
    Tile((64, 64, 64), 8, 16, inputs=64, warps=4, stages=2),
    Tile((256,), 8, 16, inputs=64, warps=8, stages=4),
    Tile((256, 32), 1, 128, inputs=32, warps=8, stages=6, slowness=1.35),
    Tile((256, 128), 8, 16, inputs=64, warps=8, stages=3),
)


def tile_for(problem: Problem, multiprocessors: int) -> Tile:
    """Whole pixels, unless they are too wide, or their tiles would leave half of the card idle."""
    outputs = problem.outputs
    tile = next((tile for tile in WHOLE_PIXELS if outputs <= sum(tile.parts)), None)
    tile = tile or min((SPLIT, *WHOLE_PIXELS), key=lambda tile: _cost(tile, outputs))
    pixels = problem.out_elements // outputs
    is_idle = 2 * pixels < multiprocessors * tile.rows * tile.columns * tile.lines
    tile = SPLIT if is_idle and outputs % sum(SPLIT.parts) == 0 else tile
    return tile._replace(inputs=_FEW_INPUTS) if problem.inputs <= _FEW_INPUTS else tile


def _cost(tile: Tile, outputs: int) -> float:
    return (outputs + -outputs % sum(tile.parts)) * tile.slowness
