"""A causal convolution as a 2-D one, on pieces whose channels are those of three frames."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from labkit.ops import causal, strips
from labkit.ops.conv import pieces
from labkit.ops.conv.problem import Pair, Problem
from labkit.ops.conv.solver import CausalSolver, Solver
from labkit.ops.conv.solvers import implicit_gemm, vendor, winograd


class Stacked(CausalSolver):
    may_need_workspace = True

    def __init__(self, inner: Solver) -> None:
        self.name, self.dynamic = f"{inner.name}, stacked", inner.dynamic
        self.weight_growth, self._inner = inner.weight_growth, inner

    def is_applicable(self, problem: Problem) -> bool:
        return problem.taps > 1 and self._inner.is_applicable(largest_piece(problem))

    def workspace_bytes(self, problem: Problem) -> int:
        piece = largest_piece(problem)
        return piece.in_elements * problem.dtype.itemsize + self._inner.workspace_bytes(piece)

    def cost(self, problem: Problem) -> float:
        # A GPU is bound by its memory, and notices that each frame is copied three times.
        return self._inner.cost(largest_piece(problem)) * (1.3 if problem.on_gpu else 1.05)

    def pack(self, problem: Problem, weight: Tensor) -> Any:
        stacked = weight.permute(0, 3, 4, 2, 1).flatten(3).permute(0, 3, 1, 2)
        return self._inner.pack(largest_piece(problem), stacked)

    def run_after(
        self, problem: Problem, past: Tensor | None, x: Tensor, packed: Any, out: Tensor
    ) -> None:
        spare = x.new_empty(largest_piece(problem).in_elements)
        for items, top, end in pieces.pieces(problem.batch, problem.out_height, *_split(problem)):
            frames = range(problem.batch)[items]
            piece = _piece(problem, len(frames), end - top)
            window = spare[: piece.in_elements].view(piece.batch, piece.height, piece.width, -1)
            for frame, stack in zip(frames, window, strict=True):
                taps = [causal.frame(past, x, frame - back)[0] for back in range(problem.taps)]
                _fill(stack, taps[::-1], top - problem.padding[0])
            self._inner.run(piece, window, packed, out[items, top:end])


def _fill(stack: Tensor, frames: list[Tensor], top: int) -> None:
    """With the frames' rows from `top` on, side by side in each pixel, and zeros outside them."""
    rows = [frame[max(top, 0) : max(top + len(stack), 0)] for frame in frames]
    above = max(-top, 0)
    below = above + len(rows[0])
    torch.cat(rows, 2, out=stack[above:below])  # on a GPU, twice as fast as a copy of each
    stack[:above].zero_()
    stack[below:].zero_()


def largest_piece(problem: Problem) -> Problem:
    return _piece(problem, *_split(problem))


def _piece(problem: Problem, frames: int, rows: int) -> Problem:
    return dataclasses.replace(
        problem, batch=frames, height=pieces.window_rows(problem, rows), taps=1, epilogue="none",
        inputs=problem.taps * problem.inputs, padding=(0, problem.padding[1]), into=True,
    )  # fmt: skip


def _split(problem: Problem) -> Pair:
    most_rows = strips.elements(problem.device) // (problem.width * problem.taps * problem.inputs)
    frames, rows = pieces.split(problem.batch, problem.out_height, most_rows)
    return frames, min(problem.out_height, rows + -rows % winograd.SIDE)


SOLVERS = tuple(Stacked(module.SOLVERS[0]) for module in (vendor, winograd, implicit_gemm))
