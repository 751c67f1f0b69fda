"""Check a solver against float64, for a small part of what a float64 convolution would cost.

The output's channels are summed with random signs. So are the filters, which leaves a convolution
with a single output. Every element of the result still enters the check.
"""

import functools
import itertools

import torch
from torch import Tensor

from labkit.ops.conv.operands import Operands, Result
from labkit.ops.epilogue import Shortcut

# Of the worst pixel, where outputs are near 1. About four times what rounding gives.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_ROUNDED_FP32_TOLERANCE = 2e-2
_CHUNK_ELEMENTS = 2**22  # bounds the float64 copies


class Verifier:
    def __init__(self, operands: Operands) -> None:
        self._operands, problem = operands, operands.problem
        generator = torch.Generator(problem.device).manual_seed(1)
        coins = operands.bias.double().bernoulli_(0.5, generator=generator)
        self._signs = (2 * coins - 1)[:, None] * problem.outputs**-0.5
        self._expected = self._projected_convolution()
        if isinstance(operands.addend, Shortcut):
            skip, weight = operands.addend
            self._expected += _times(skip, weight.flatten(1).double().T @ self._signs)
        elif operands.addend is not None:
            self._expected += _times(operands.addend, self._signs)
        if operands.adds_bias:
            self._expected += operands.bias.double() @ self._signs
        dtype = torch.bfloat16 if problem.half_sums else problem.dtype  # they are about as coarse
        self._tolerance = _ROUNDED_FP32_TOLERANCE if problem.conv_rounds else _TOLERANCES[dtype]

    def why_wrong(self, result: Result) -> str:
        """Empty if it is right."""
        y, normed = result
        if y.shape != (*self._expected.shape[:3], len(self._signs)):
            return f"its output has the shape {list(y.shape)}"
        error = (_times(y, self._signs) - self._expected).abs().max().item()
        if not error <= self._tolerance:
            return f"its error reaches {error:.2g}, and {self._tolerance:.2g} is allowed"
        if normed is None:
            return ""
        if not self._operands.problem.finishes:
            is_right = self._is_close(normed, self._operands.exact_affine(y))
            return "" if is_right else "its statistics for the norm are wrong"
        strips = zip(_strips(normed), map(self._operands.exact_activation, _strips(y)), strict=True)
        return "" if all(itertools.starmap(self._is_close, strips)) else "its norm is wrong"

    def _is_close(self, actual: Tensor, exact: Tensor) -> bool:
        return bool((actual - exact).norm() <= self._tolerance * exact.norm())

    def _projected_convolution(self) -> Tensor:
        problem = self._operands.problem
        signed = self._operands.stacked_weight.double().flatten(2) * self._signs[:, None]
        filters = signed.unflatten(0, (problem.groups, -1)).sum(1).flatten(0, 1)  # [in, taps]
        frames = zip(self._operands.taps_of_x(), filters.chunk(problem.taps), strict=True)
        taps = functools.reduce(torch.add, itertools.starmap(_times, frames))
        taps = problem.passed_over(taps.movedim(3, 1)).movedim(1, 3)
        stride_y, stride_x = problem.stride
        total = taps.new_zeros(problem.batch, problem.out_height, problem.out_width)
        for tap, (y, x) in enumerate(itertools.product(*map(range, problem.filter))):
            shifted = taps[
                :, y * problem.dilation[0] :: stride_y, x * problem.dilation[1] :: stride_x
            ]
            total += shifted[:, : problem.out_height, : problem.out_width, tap]
        return total[..., None]


def _times(x: Tensor, matrix: Tensor) -> Tensor:
    return torch.cat([strip.double() @ matrix for strip in _strips(x)], 1)


def _strips(x: Tensor) -> tuple[Tensor, ...]:
    return x.split(max(1, _CHUNK_ELEMENTS // x[:, 0].numel()), 1)
