"""A 1×1 convolution is a matmul of the tensors as they lie."""

import torch
from torch import Tensor

from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver
from labkit.ops.pointwise import linear


class Pointwise(Solver):
    name = "matmul"
    dynamic = True
    may_need_workspace = False

    def is_applicable(self, problem: Problem) -> bool:
        return (
            problem.filter == problem.stride == (1, 1)
            and problem.padding == (0, 0)
            and problem.groups == problem.taps == 1
            and problem.may_use_matmul
        )

    def cost(self, problem: Problem) -> float:
        return 1.05 if problem.on_gpu else 0.95  # a tie, but oneDNN must copy into an output

    def pack(self, problem: Problem, weight: Tensor) -> Tensor:
        return weight.flatten(1).to(problem.dtype).contiguous()

    def run(self, problem: Problem, x: Tensor, packed: Tensor, out: Tensor | None) -> Tensor:
        out = problem.output(out)
        if problem.channels_first:
            each = packed.expand(problem.batch, -1, -1)
            torch.bmm(each, x.flatten(1, 2).mT, out=out.flatten(1, 2).mT)
        else:
            linear(x, packed, None, out)
        return out


SOLVERS = (Pointwise(),)
