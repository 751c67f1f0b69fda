"""A model's convolutions: each goes to the solver chosen for it, with weights packed for that."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from labkit import devices
from labkit.ops.conv.problem import FINISHES, Problem
from labkit.ops.conv.solver import Solver
from labkit.ops.epilogue import Finish, Shortcut, Sum

_MAX_PROBLEMS = 1024  # about 64 image sizes


def same_size(
    x_shape: Sequence[int],
    weight_shape: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
    *,
    upsample: bool = False,
    into: bool = False,
    epilogue: str = "none",
    shortcut: int = 0,
    has_halo: bool = False,
    half_sums: bool = False,
) -> Problem:
    """Stride 1, and zero padding that keeps the size. A halo is the padding above and below."""
    batch, height, width, inputs = x_shape
    outputs, _, *taps, down, across = weight_shape
    fuses = devices.runs_triton(device)  # elsewhere an epilogue would make several problems of one
    if not fuses:
        epilogue = "rms" if epilogue in FINISHES else "none"
    return Problem(
        device=device,
        dtype=dtype,
        batch=batch,
        height=height,
        width=width,
        inputs=inputs,
        outputs=outputs,
        filter=(down, across),
        padding=(0 if has_halo else down // 2, across // 2),
        upsample=upsample,
        into=into,
        epilogue=epilogue,
        shortcut=shortcut if fuses else 0,
        taps=math.prod(taps),
        half_sums=half_sums and dtype == torch.float16,
    )


class Convolver:
    """The weights that it is given must not change. It keeps them, and their packed forms."""

    def __init__(self, choose: Callable[[Problem], Solver], *, half_sums: bool = False) -> None:
        self._half_sums = half_sums
        self._choose = functools.lru_cache(_MAX_PROBLEMS)(choose)
        self._packed: dict[tuple[Tensor, Solver], Any] = {}  # a tensor hashes by its identity

    def choosing(self, choose: Callable[[Problem], Solver]) -> "Convolver":
        """Another way to choose, which shares this one's packed weights."""
        other = copy.copy(self)
        other._choose = functools.lru_cache(_MAX_PROBLEMS)(choose)
        return other

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        *,
        upsample: bool = False,
        addend: Tensor | Shortcut | None = None,
        normed: bool = False,
        has_halo: bool = False,
        out: Tensor | None = None,
    ) -> Sum:
        """`normed` says that a norm comes next."""
        epilogue = "residual" if addend is not None else "norm" if normed else "none"
        problem = same_size(
            x.shape, weight.shape, x.device, x.dtype,
            upsample=upsample, into=out is not None, epilogue=epilogue,
            shortcut=addend.x.shape[3] if isinstance(addend, Shortcut) else 0,
            has_halo=has_halo, half_sums=self._half_sums,
        )  # fmt: skip
        solver, packed = self._solved(problem, weight)
        with named(solver.name):
            return solver.run_and_add(problem, x, packed, bias, addend, out)

    def finished(
        self,
        past: Tensor | None,
        x: Tensor,
        weight: Tensor,
        how: Finish,
        out: Tensor,
        *,
        upsample: bool = False,
    ) -> None:
        """For a network with RMS norms, where nothing stays owed."""
        problem = same_size(
            x.shape, weight.shape, x.device, x.dtype,
            upsample=upsample, into=True, epilogue=FINISHES[how.adds], half_sums=self._half_sums,
        )  # fmt: skip
        solver, packed = self._solved(problem, weight)
        with named(solver.name):
            solver.run_and_finish(problem, past, x, packed, how, out)

    def _solved(self, problem: Problem, weight: Tensor) -> tuple[Solver, Any]:
        solver = self._choose(problem)
        if (weight, solver) not in self._packed:
            self._packed[weight, solver] = solver.pack(problem, weight)
        return solver, self._packed[weight, solver]


def named(name: str) -> contextlib.AbstractContextManager[Any]:
    """A frame in a profile. Only there: a name costs microseconds."""
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"labkit: {name}")
    return contextlib.nullcontext()
