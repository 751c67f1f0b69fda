"""The vendor's library, in the tensors' own layout: what `F.conv2d` does."""

import torch.nn.functional as F
from torch import Tensor

from labkit.ops.conv import library
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver

_CPU_SMALL_SIDES = 128  # up to this output height plus width, PyTorch upsamples channels-last
_CPU_TABLE_BYTES = 12  # its general kernel keeps an index and a weight for each row and column


class Vendor(Solver):
    name = "vendor"
    dynamic = library.DYNAMIC
    may_need_workspace = True

    def is_applicable(self, problem: Problem) -> bool:
        if problem.upsample:
            return problem.padding == (1, 1) and 4 * problem.in_elements <= library.MAX_ELEMENTS
        return problem.taps == 1

    def workspace_bytes(self, problem: Problem) -> int:
        upsampled = _upsampling_bytes(problem) if problem.upsample else 0
        return upsampled + (0 if library.fills(problem) else library.workspace_bytes(problem, 1))

    def cost(self, problem: Problem) -> float:
        return 1.0

    def pack(self, problem: Problem, weight: Tensor) -> Tensor:
        layout = library.memory_format(problem.channels_first)
        return weight.to(problem.dtype, memory_format=layout)

    def run(self, problem: Problem, x: Tensor, packed: Tensor, out: Tensor | None) -> Tensor:
        if problem.upsample:
            x = F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2).permute(0, 2, 3, 1)
        if out is not None and library.fills(problem):
            return library.conv_into(problem, x, packed, out)
        return library.run(
            problem,
            lambda part, has_halo: library.conv(problem, part, packed, has_halo),
            x,
            out,
            1,
        )


def _upsampling_bytes(problem: Problem) -> int:
    """The result, and at times copies of it and of the input in the other layout."""
    in_bytes = problem.in_elements * problem.dtype.itemsize
    sides, is_narrow = 2 * (problem.height + problem.width), problem.inputs < 4
    if problem.on_gpu:
        return (9 if is_narrow else 4) * in_bytes
    if sides <= _CPU_SMALL_SIDES:
        return (9 if problem.channels_first else 4) * in_bytes
    return 4 * in_bytes + _CPU_TABLE_BYTES * sides * (problem.channels_first or is_narrow)


SOLVERS = (Vendor(),)
