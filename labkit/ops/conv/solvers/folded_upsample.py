"""Nearest 2× and a 3×3 convolution as one transposed convolution, by the vendor's library."""

import torch.nn.functional as F
from torch import Tensor

from labkit.ops.conv import library
from labkit.ops.conv.fold import fold_upsample
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver


class FoldedUpsample(Solver):
    name = "folded upsample"
    dynamic = library.DYNAMIC
    may_need_workspace = True

    def is_applicable(self, problem: Problem) -> bool:
        return problem.upsample

    def workspace_bytes(self, problem: Problem) -> int:
        return library.workspace_bytes(problem, 2)

    def cost(self, problem: Problem) -> float:
        return 4 / 9

    def pack(self, problem: Problem, weight: Tensor) -> Tensor:
        layout = library.memory_format(problem.channels_first)
        return fold_upsample(problem, weight).clone(memory_format=layout)

    def run(self, problem: Problem, x: Tensor, packed: Tensor, out: Tensor | None) -> Tensor:
        def fn(part: Tensor, has_halo: bool) -> Tensor:
            # Its padding crops the result: by two more pixels for each input pixel of a halo.
            down, across = 0 if has_halo else problem.padding[0], problem.padding[1]
            crop = 3 - 2 * down, 3 - 2 * across
            return F.conv_transpose2d(part, packed, stride=2, padding=crop)

        return library.run(problem, fn, x, out, 2)


SOLVERS = (FoldedUpsample(),)
