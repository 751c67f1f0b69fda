"""Triton's implicit GEMM: a matmul that gathers its rows from the image as it goes.

Its tiles narrow to the channels that there are, and it fuses bias, residual and statistics.
"""

from torch import Tensor

from labkit import devices
from labkit.ops.conv.fold import by_phase
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver
from labkit.ops.epilogue import Epilogue, Shortcut, Sum
from labkit.ops.kernels.gemm_tile import Tile, fitted

_MAX_PIXELS = 2**30  # they are counted in 32 bits, though addresses have 64
_MAX_BATCH = 65_535  # a grid's second dimension


class ImplicitGemm(Solver):
    may_need_workspace = False

    def __init__(self, name: str, pixels: int, outputs: int, *, dynamic: bool = True) -> None:
        self.name, self.dynamic = name, dynamic
        self._pixels, self._outputs = pixels, outputs

    def is_applicable(self, problem: Problem) -> bool:
        return (
            devices.runs_triton(problem.device)
            and problem.groups == problem.taps == 1
            and not problem.channels_first
            and problem.batch <= _MAX_BATCH
            and problem.in_elements // problem.inputs <= _MAX_PIXELS
            and problem.out_elements // problem.outputs <= _MAX_PIXELS
            and (self._outputs == 128 or problem.outputs > 128)  # else it is the plain one again
            and self._tile(problem).shared_bytes <= devices.shared_bytes(problem.device)
        )

    def cost(self, problem: Problem) -> float:
        # Behind the vendor until Find shows otherwise, and the plain tile first.
        larger = self._pixels * self._outputs > 128 * 128
        work = (4 / 9 if problem.upsample else 1) * (0.5 if problem.half_sums else 1)
        return (1.3 + 0.1 * larger) * work

    def pack(self, problem: Problem, weight: Tensor) -> Tensor:
        return by_phase(problem, weight)

    def run(self, problem: Problem, x: Tensor, packed: Tensor, out: Tensor | None) -> Tensor:
        from labkit.ops.kernels.conv_gemm import convolve

        out = problem.output(out)
        convolve(problem, self._tile(problem), x, packed, out, fixed=not self.dynamic)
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
        from labkit.ops.kernels.conv_gemm import convolve

        bias, addend, *_ = epilogue
        if problem.finishes or problem.epilogue == "none" or isinstance(addend, Shortcut):
            return super().run_fused(problem, past, x, packed, epilogue, out)
        out, tile = problem.output(out), self._tile(problem)
        # A bias alone stays pending: the norm takes it for nothing, and rounds once less.
        added, pending_bias = (None, bias) if addend is None else (bias, None)
        moments = convolve(
            problem, tile, x, packed, out, added, addend, measure=True, fixed=not self.dynamic
        )
        return Sum(out, pending_bias, moments=moments)

    def _tile(self, problem: Problem) -> Tile:
        return fitted(problem, self._pixels, self._outputs)


# Which tile is best depends on the card's registers and shared memory, so Find tries each.
SOLVERS = (
    ImplicitGemm("triton", 128, 128),
    ImplicitGemm("triton, tall", 256, 128),
    ImplicitGemm("triton, wide", 128, 256),
    ImplicitGemm("triton, one size", 128, 128, dynamic=False),
)
