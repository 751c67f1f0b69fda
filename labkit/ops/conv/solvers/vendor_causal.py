"""A causal convolution by the GPU vendor's 3-D one. Only its first two outputs read the past."""

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit import devices
from labkit.ops.causal import PAST_FRAMES
from labkit.ops.conv import library
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import CausalSolver
from labkit.ops.conv.solvers import stacked

# On Hopper, cuDNN gives these inputs one of Ampere's 3-D kernels, which runs at 300 TFLOP/s. Its
# 2-D kernel for three times as many runs at 520.
_SLOW_INPUTS, _SLOW_KERNEL_COST = 96, 1.7


class VendorCausal(CausalSolver):
    name = "vendor, 3-D"
    dynamic = library.DYNAMIC
    may_need_workspace = True

    def is_applicable(self, problem: Problem) -> bool:
        # On a CPU, PyTorch unfolds many a 3-D input itself, 27 times over.
        return (
            problem.taps > 1
            and problem.on_gpu
            and max(problem.in_elements, problem.out_elements, _window_elements(problem))
            <= library.MAX_ELEMENTS
        )

    def workspace_bytes(self, problem: Problem) -> int:
        copied = 0 if library.fills(problem) else problem.out_elements
        return (_window_elements(problem) + copied) * problem.dtype.itemsize

    def cost(self, problem: Problem) -> float:
        return _SLOW_KERNEL_COST if _gains_by_stacking(problem) else 1.0

    def pack(self, problem: Problem, weight: Tensor) -> Tensor:
        return weight.to(problem.dtype, memory_format=torch.channels_last_3d)

    def run_after(
        self, problem: Problem, past: Tensor | None, x: Tensor, packed: Tensor, out: Tensor
    ) -> None:
        assert past is not None
        _convolve(problem, torch.cat([past, x[:PAST_FRAMES]]), packed, out[:PAST_FRAMES])
        if len(x) > PAST_FRAMES:
            _convolve(problem, x, packed, out[PAST_FRAMES:])


def _gains_by_stacking(problem: Problem) -> bool:
    """Not on small frames, which are bound by launches, and take more memory when stacked."""
    return (
        problem.inputs == _SLOW_INPUTS
        and problem.dtype.itemsize == 2
        and stacked.largest_piece(problem).in_elements <= _window_elements(problem)
        and devices.runs_ptx(problem.device)
        and devices.is_hopper(problem.device)
    )


def _convolve(problem: Problem, window: Tensor, weight: Tensor, out: Tensor) -> None:
    if library.fills(problem):
        library.conv_into(problem, window[None], weight, out[None])
    else:
        y = F.conv3d(window[None].movedim(-1, 1), weight, padding=(0, *problem.padding))
        out.copy_(y.movedim(1, -1)[0])


def _window_elements(problem: Problem) -> int:
    return problem.in_elements // problem.batch * (PAST_FRAMES + min(PAST_FRAMES, problem.batch))


SOLVERS = (VendorCausal(),)
