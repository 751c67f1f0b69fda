"""A model's convolutions: each goes to the solver chosen for it, with weights packed for that."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver
from labkit.ops.epilogue import Epilogue, Prologue, Sum

_MAX_PROBLEMS = 1024  # about 64 image sizes


class Convolver:
    """The weights that it is given must not change. It keeps them, and their packed forms."""

    def __init__(self, choose: Callable[[Problem], Solver]) -> None:
        self._choose = functools.lru_cache(_MAX_PROBLEMS)(choose)
        self._packed: dict[tuple[Tensor, Solver], Any] = {}  # a tensor hashes by its identity

    def choosing(self, choose: Callable[[Problem], Solver]) -> "Convolver":
        """Another way to choose, which shares this one's packed weights."""
        other = Convolver(choose)
        other._packed = self._packed
        return other

    def __call__(
        self,
        problem: Problem,
        past: Tensor | None,
        x: Tensor,
        weight: Tensor,
        prologue: Prologue | None,
        epilogue: Epilogue,
        out: Tensor | None,
    ) -> Sum:
        solver, packed = self.prepare(problem, weight)
        with named(solver.name):
            return solver.run_all(problem, past, x, packed, prologue, epilogue, out)

    def prepare(self, problem: Problem, weight: Tensor) -> tuple[Solver, Any]:
        """The problem's solver, and the weight as that wants it."""
        solver = self._choose(problem)
        if (packed := self._packed.get((weight, solver))) is None:
            packed = self._packed[weight, solver] = solver.pack(problem, weight)
        return solver, packed

    def drop_large_weights(self) -> bool:
        """Whether any solver had packed some."""
        large = [key for key in list(self._packed) if key[1].weight_growth]
        for key in large:
            self._packed.pop(key, None)
        return bool(large)


def named(name: str) -> contextlib.AbstractContextManager[Any]:
    """A frame in a profile. Only there: a name costs microseconds."""
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"labkit: {name}")
    return contextlib.nullcontext()
