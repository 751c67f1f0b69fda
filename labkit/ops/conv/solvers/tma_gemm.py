"""The implicit GEMM for half precision on Hopper. It fuses a block's 1×1 shortcut too."""

from torch import Tensor

from labkit import devices
from labkit.ops.conv.fold import by_phase
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver
from labkit.ops.epilogue import Epilogue, Sum

_MAX_BATCH = 65_535  # a grid's second dimension
_MAX_PIXELS, _MAX_SIDE = 2**30, 2**19  # up to which the kernel finds a tile's place exactly


class TmaGemm(Solver):
    name = "triton, TMA"
    dynamic = True
    may_need_workspace = False

    def is_applicable(self, problem: Problem) -> bool:
        return (
            problem.dtype.itemsize == 2
            and devices.runs_tma(problem.device)
            and problem.is_plain
            and not problem.finishes
            # The copy engine takes rows of 16 bytes, and would run on into the next phase.
            and problem.inputs % 8 == problem.shortcut % 8 == 0
            and problem.outputs % (128 if problem.upsample else 8) == 0
            and problem.batch <= _MAX_BATCH
            and problem.out_elements // problem.outputs <= _MAX_PIXELS
            and max(problem.out_height, problem.out_width) <= _MAX_SIDE
        )

    def cost(self, problem: Problem) -> float:
        # cuDNN's bare convolution is a little faster, but an epilogue takes it another pass. Its
        # transposed one only ties, and needs other weights. Half-empty tiles are wasted.
        gains = problem.epilogue != "none" or problem.upsample
        fills = problem.outputs % 128 == problem.inputs % 64 == 0
        return (4 / 9 if problem.upsample else 1) * (0.9 if gains and fills else 1.5)

    def pack(self, problem: Problem, weight: Tensor) -> Tensor:
        return by_phase(problem, weight)

    def run(self, problem: Problem, x: Tensor, packed: Tensor, out: Tensor | None) -> Tensor:
        from labkit.ops.kernels.conv_tma import convolve

        convolve(problem, x, packed, out := problem.output(out))
        return out

    def run_fused(
        self,
        problem: Problem,
        past: Tensor | None,
        x: Tensor,
        packed: Tensor,
        epilogue: Epilogue,
        out: Tensor | None,
    ) -> Sum:
        from labkit.ops.kernels.conv_tma import convolve

        out, (bias, addend, *_) = problem.output(out), epilogue
        moments = convolve(problem, x, packed, out, bias, addend)
        return Sum(out, None if isinstance(addend, Tensor) else bias, moments=moments)


SOLVERS = (TmaGemm(),)
