"""What a solver is."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from labkit.ops import group_norm, moves, rms_norm
from labkit.ops.conv.problem import Problem
from labkit.ops.epilogue import Epilogue, Prologue, Shortcut, Sum
from labkit.ops.pointwise import add_conv


class Solver(ABC):
    name: str  # stored in databases and results, so it never changes
    dynamic: bool  # whether it needs no compilation for a new size
    may_need_workspace: bool  # False promises that no problem needs any; a test holds it to that
    weight_growth = 0.0  # what packing adds, in fp32 copies of the weight, where that is several
    fuses_prologue = False  # whether `run_all` makes no normalized or padded copy of the input

    @abstractmethod
    def is_applicable(self, problem: Problem) -> bool: ...

    def workspace_bytes(self, problem: Problem) -> int:
        """The most that `run` holds in temporary tensors.

        Scratch memory inside a vendor's library is not known ahead. Find measures that.
        """
        return 0

    def added_weight_bytes(self, problem: Problem) -> int:
        return int(4 * problem.depth * problem.outputs * self.weight_growth)

    @abstractmethod
    def cost(self, problem: Problem) -> float:
        """A guess at its time, where the vendor's direct convolution takes 1."""

    @abstractmethod
    def pack(self, problem: Problem, weight: Tensor) -> Any:
        """The weight as `run` wants it, for any batch and image size. It may share its memory."""

    @abstractmethod
    def run(self, problem: Problem, x: Tensor, packed: Any, out: Tensor | None) -> Tensor:
        """The bare convolution. `out` is given if and only if `problem.into`."""

    def run_after(
        self, problem: Problem, past: Tensor | None, x: Tensor, packed: Any, out: Tensor
    ) -> None:
        """The bare convolution. `past` is given if and only if the problem is causal."""
        self.run(problem, x, packed, out)

    def run_fused(
        self,
        problem: Problem,
        past: Tensor | None,
        x: Tensor,
        packed: Any,
        epilogue: Epilogue,
        out: Tensor | None,
    ) -> Sum:
        """The convolution and its epilogue. With a total and no gain, `out` is scratch."""
        if problem.finishes:
            self.run_after(problem, past, x, packed, out := problem.output(out))
            return Sum(rms_norm.finish(out, epilogue, out))
        y = self.run(problem, x, packed, out)
        if isinstance(epilogue.addend, Shortcut):
            return Sum(add_conv(y, *epilogue.addend), epilogue.bias)
        return Sum(y, epilogue.bias, epilogue.addend)

    def run_all(
        self,
        problem: Problem,
        past: Tensor | None,
        x: Tensor,
        packed: Any,
        prologue: Prologue | None,
        epilogue: Epilogue,
        out: Tensor | None,
    ) -> Sum:
        """`run_fused`, after the prologue, which is given if and only if the problem has one."""
        if prologue is not None and prologue.affine is not None:
            x = group_norm.apply(x, prologue.affine, silu=True)
        if problem.padded is not problem:
            past, x = None if past is None else _padded(problem, past), _padded(problem, x)
        return self.run_fused(problem.padded, past, x, packed, epilogue, out)

    def __repr__(self) -> str:
        return f"<solver {self.name!r}>"


def _padded(problem: Problem, x: Tensor) -> Tensor:
    out = x.new_empty(len(x), problem.padded.height, problem.padded.width, problem.inputs)
    return moves.pad(out, x, *problem.padding, problem.padding_mode)


class CausalSolver(Solver):
    """One that takes problems with a past. No other may."""

    @abstractmethod
    def run_after(
        self, problem: Problem, past: Tensor | None, x: Tensor, packed: Any, out: Tensor
    ) -> None: ...

    def run(self, problem: Problem, x: Tensor, packed: Any, out: Tensor | None) -> Tensor:
        """Only for a problem without a past."""
        assert problem.taps == 1
        self.run_after(problem, None, x, packed, out := problem.output(out))
        return out
