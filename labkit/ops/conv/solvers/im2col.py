"""Copy each output's inputs into a row, and multiply. It asks only for a good matmul."""

import torch
from torch import Tensor

from labkit.ops.conv import pieces
from labkit.ops.conv.problem import Pair, Problem
from labkit.ops.conv.solver import Solver


class Im2col(Solver):
    name = "im2col"
    dynamic = True
    may_need_workspace = True

    def is_applicable(self, problem: Problem) -> bool:
        return (
            problem.groups == problem.taps == 1 and not problem.upsample and problem.may_use_matmul
        )

    def workspace_bytes(self, problem: Problem) -> int:
        items, rows = _split(problem)
        window = pieces.window_rows(problem, rows) * _window_width(problem) * problem.inputs
        return items * (window + rows * problem.out_width * problem.depth) * problem.dtype.itemsize

    def cost(self, problem: Problem) -> float:
        return 2.0

    def pack(self, problem: Problem, weight: Tensor) -> Tensor:
        taps = weight if problem.channels_first else weight.permute(0, 2, 3, 1)
        return taps.flatten(1).to(problem.dtype).contiguous()

    def run(self, problem: Problem, x: Tensor, packed: Tensor, out: Tensor | None) -> Tensor:
        out = problem.output(out)
        for items, top, end in pieces.pieces(problem.batch, problem.out_height, *_split(problem)):
            _multiply(problem, _patches(problem, x[items], top, end), packed, out[items, top:end])
        return out


def _split(problem: Problem) -> Pair:
    most_rows = pieces.most_elements(problem) // (problem.out_width * problem.depth)
    return pieces.split(problem.batch, problem.out_height, most_rows)


def _window_width(problem: Problem) -> int:
    return problem.width + 2 * problem.padding[1]


def _patches(problem: Problem, x: Tensor, top: int, end: int) -> Tensor:
    """A view of [items, rows, columns, channels, down, across]."""
    rows = pieces.window_rows(problem, end - top)
    window = problem.empty(len(x), rows, _window_width(problem), problem.inputs)
    pieces.fill_window(window, x, top * problem.stride[0] - problem.padding[0], -problem.padding[1])
    for axis in (0, 1):
        window = window.unfold(1 + axis, problem.reach[axis], problem.stride[axis])
    return window[..., :: problem.dilation[0], :: problem.dilation[1]]


def _multiply(problem: Problem, patches: Tensor, packed: Tensor, out: Tensor) -> None:
    # Whichever index is contiguous in the input stays so, and the copy moves whole runs.
    if problem.channels_first:
        columns = patches.permute(0, 3, 4, 5, 1, 2).contiguous().view(len(out), problem.depth, -1)
        torch.bmm(packed.expand(len(out), -1, -1), columns, out=out.flatten(1, 2).mT)
    else:
        rows = patches.permute(0, 1, 2, 4, 5, 3).contiguous().view(-1, problem.depth)
        torch.mm(rows, packed.T, out=out.view(-1, problem.outputs))


SOLVERS = (Im2col(),)
