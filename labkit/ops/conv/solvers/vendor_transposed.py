"""The vendor's library in the other layout, which pays if its kernels there are much better."""

from torch import Tensor

from labkit.ops.conv import library
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver


class VendorTransposed(Solver):
    name = "vendor, other layout"
    dynamic = library.DYNAMIC
    may_need_workspace = True

    def is_applicable(self, problem: Problem) -> bool:
        return (
            not problem.upsample
            and problem.taps == 1
            and max(problem.in_elements, problem.out_elements) <= library.MAX_ELEMENTS
        )

    def workspace_bytes(self, problem: Problem) -> int:
        return (problem.in_elements + problem.out_elements) * problem.dtype.itemsize

    def cost(self, problem: Problem) -> float:
        return 1.5

    def pack(self, problem: Problem, weight: Tensor) -> Tensor:
        layout = library.memory_format(not problem.channels_first)
        return weight.to(problem.dtype, memory_format=layout)

    def run(self, problem: Problem, x: Tensor, packed: Tensor, out: Tensor | None) -> Tensor:
        out = problem.output(out)
        x = x.permute(0, 3, 1, 2).clone(
            memory_format=library.memory_format(not problem.channels_first)
        )
        return out.copy_(library.conv(problem, x, packed).permute(0, 2, 3, 1))


SOLVERS = (VendorTransposed(),)
