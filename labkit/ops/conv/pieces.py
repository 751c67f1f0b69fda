"""Take a convolution a piece at a time: whole items if they are small, else strips of rows."""

from collections.abc import Iterator

from torch import Tensor

from labkit.ops import strips
from labkit.ops.conv.problem import Pair, Problem

_GPU_ELEMENTS = 2**28


def most_elements(problem: Problem) -> int:
    return _GPU_ELEMENTS if problem.on_gpu else strips.CPU_ELEMENTS


def split(batch: int, height: int, most_rows: int) -> Pair:
    """The items and rows of a piece. Strips are of about one height, so that none is a sliver."""
    if most_rows >= height:
        return batch if batch * height <= most_rows else most_rows // height, height
    count = -(-height // (most_rows or 1))
    return 1, -(-height // count)


def pieces(batch: int, height: int, items: int, rows: int) -> Iterator[tuple[slice, int, int]]:
    """Each piece's items, first row and end row."""
    for first in range(0, batch, items):
        for top in range(0, height, rows):
            yield slice(first, first + items), top, min(top + rows, height)


def window_rows(problem: Problem, rows: int) -> int:
    """The input rows that so many output rows read."""
    return (rows - 1) * problem.stride[0] + problem.reach[0]


def fill_window(window: Tensor, x: Tensor, top: int, left: int) -> Tensor:
    """Fill `window` with `x` from (`top`, `left`) on, and with zeros where that is outside `x`."""
    _, rows, columns, _ = window.shape
    x = x[:, max(top, 0) : max(top + rows, 0), max(left, 0) : max(left + columns, 0)]
    above, before = max(-top, 0), max(-left, 0)
    below, after = above + x.shape[1], before + x.shape[2]
    margins = window[:, :above], window[:, below:], window[:, :, :before], window[:, :, after:]
    for margin in margins:
        margin.zero_()
    window[:, above:below, before:after] = x
    return window
