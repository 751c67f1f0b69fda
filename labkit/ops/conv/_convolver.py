"""A model's convolutions: each goes to the solver chosen for it, with weights packed for that."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from labkit import _device
from labkit.ops._sum import Shortcut, Sum
from labkit.ops.conv._problem import Problem
from labkit.ops.conv._solver import Solver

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
    outputs, _, down, across = weight_shape
    fuses = _device.runs_triton(device)  # elsewhere an epilogue would make several problems of one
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
        epilogue=epilogue if fuses else "none",
        shortcut=shortcut if fuses else 0,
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
        solver = self._choose(problem)
        if (weight, solver) not in self._packed:
            self._packed[weight, solver] = solver.pack(problem, weight)
        with named(solver.name):
            return solver.run_and_add(problem, x, self._packed[weight, solver], bias, addend, out)


def named(name: str) -> contextlib.AbstractContextManager[Any]:
    """A frame in a profile. Only there: a name costs microseconds."""
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"labkit: {name}")
    return contextlib.nullcontext()
