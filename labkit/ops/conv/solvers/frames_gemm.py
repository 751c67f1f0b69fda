"""The implicit GEMM on Hopper for networks with RMS norms. It fuses all that ends a convolution."""

import torch
from torch import Tensor

from labkit import devices
from labkit.ops.conv.fold import by_phase
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import CausalSolver
from labkit.ops.epilogue import Epilogue, Sum
from labkit.ops.kernels.frames_tile import tile_for

_MAX_SIDE = 2**17  # a grid's second and third dimensions stop at 65,535


class FramesGemm(CausalSolver):
    name = "triton, TMA, frames"
    dynamic = True
    may_need_workspace = False

    def is_applicable(self, problem: Problem) -> bool:
        return (
            problem.finishes
            and problem.dtype.itemsize == 2
            and devices.runs_tma(problem.device)
            and problem.is_plain
            # The copy engine takes rows of 16 bytes, and would run on into the next phase.
            and problem.inputs % 8 == problem.outputs % 8 == 0
            and not (problem.upsample and problem.outputs % sum(tile_for(problem, 0).parts))
            and max(problem.out_height, problem.out_width) <= _MAX_SIDE
        )

    def cost(self, problem: Problem) -> float:
        return 0.8 * (4 / 9 if problem.upsample else 1)

    def pack(self, problem: Problem, weight: Tensor) -> Tensor:
        if weight.ndim == 4:
            return by_phase(problem, weight)[:, :, None]
        return weight.permute(0, 2, 3, 4, 1).to(problem.dtype).contiguous()[None]

    def run_after(
        self, problem: Problem, past: Tensor | None, x: Tensor, packed: Tensor, out: Tensor
    ) -> None:
        zeros = x.new_zeros(problem.outputs, dtype=torch.float32)
        self.run_fused(problem, past, x, packed, Epilogue(zeros), out)

    def run_fused(
        self,
        problem: Problem,
        past: Tensor | None,
        x: Tensor,
        packed: Tensor,
        epilogue: Epilogue,
        out: Tensor | None,
    ) -> Sum:
        from labkit.ops.kernels.conv_frames import convolve

        convolve(problem, past, x, packed, epilogue, out := problem.output(out))
        return Sum(out)


SOLVERS = (FramesGemm(),)
