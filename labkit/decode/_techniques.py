"""What makes a decode fast, each with a switch, so that a scorecard can measure it alone."""

from typing import Any, NamedTuple

from labkit.ops import group_norm
from labkit.ops.conv.convolver import Convolver
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.registry import SOLVERS
from labkit.ops.conv.solver import Solver
from labkit.ops.epilogue import Sum


class Techniques(NamedTuple):
    pooling: bool = True  # else each op allocates its own result
    tiles: bool = True  # else a frame that fits is decoded whole, whatever tuning found
    caches: bool = True  # else every call packs the weights and plans anew, and replays no graph
    batching: bool = True  # else all items go at once, as in diffusers
    fusion: bool = True  # else plain PyTorch ops, with every addition a pass of its own
    solvers: bool = True  # else the vendor's convolution


def vendors(problem: Problem, *, folds: bool) -> Solver:
    if problem.taps > 1:
        return SOLVERS["vendor, 3-D" if problem.on_gpu else "vendor, stacked"]
    return SOLVERS["folded upsample" if folds and problem.upsample else "vendor"]


class Unfused(Convolver):
    def __init__(self, fused: Convolver) -> None:
        self._fused = fused

    def __call__(self, *arguments: Any, **options: Any) -> Sum:
        return Sum(group_norm.settle(self._fused(*arguments, **options)))
