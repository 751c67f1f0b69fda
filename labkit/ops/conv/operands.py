"""Random data for a problem, and the whole job that a solver is timed on."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit.ops import group_norm
from labkit.ops.causal import PAST_FRAMES
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver
from labkit.ops.epilogue import Epilogue, Prologue, Shortcut

Result = tuple[Tensor, Tensor | None]  # the output, and the next norm's affine or RMS result

EPS = 1e-6
_MOST_RMS = 16.0  # about as far above the input's own as a trained norm's bound is


class Operands:
    """Scaled so that the output's variance is near 1."""

    def __init__(self, problem: Problem, seed: int = 0) -> None:
        self.problem = problem
        self._generator = generator = torch.Generator(problem.device).manual_seed(seed)

        def random(tensor: Tensor, std: float = 1.0) -> Tensor:
            return tensor.normal_(0, std, generator=generator)

        self.x = random(problem.empty(problem.batch, problem.height, problem.width, problem.inputs))
        inputs = problem.taps * problem.inputs // problem.groups
        filters = problem.empty(problem.outputs, *problem.filter, inputs)
        self.stacked_weight = random(filters, problem.depth**-0.5).permute(0, 3, 1, 2)
        self.weight, self.past = self.stacked_weight, None
        if problem.taps > 1:
            self.weight = self.weight.unflatten(1, (problem.taps, -1)).transpose(1, 2)
            self.past = random(problem.empty(PAST_FRAMES, *self.x.shape[1:]))
        self.bias = random(self.x.new_empty(problem.outputs, dtype=torch.float32))
        self.addend: Tensor | Shortcut | None = None
        if problem.shortcut:
            sides = problem.batch, problem.out_height, problem.out_width
            weight = self.x.new_empty((problem.outputs, problem.shortcut, 1, 1))
            skip = random(problem.empty(*sides, problem.shortcut))
            self.addend = Shortcut(skip, random(weight, problem.shortcut**-0.5))
        elif problem.epilogue.startswith("residual"):
            self.addend = random(problem.output())
        self.prologue = None
        if problem.prologue != "none":
            affine = None
            if problem.prologue == "norm":
                affine = random(self.bias.new_empty((problem.batch, 2, problem.inputs)))
            self.prologue = Prologue(self.bias.new_full((), _MOST_RMS), affine)
        self.groups = math.gcd(32, problem.outputs)
        self.out = problem.output() if problem.into else None

    def redraw(self) -> None:
        self.x.normal_(generator=self._generator)

    def bind(self, solver: Solver) -> Callable[[], Result]:
        """With the epilogue, fused or not, so that all solvers are timed to the same point."""
        problem, packed = self.problem, solver.pack(self.problem, self.weight)
        if problem.epilogue == problem.prologue == "none" and problem.padded is problem:
            return lambda: (self.run_bare(solver, packed), None)
        run = functools.partial(solver.run_all, problem, self.past, self.x, packed, self.prologue)
        if problem.finishes:
            return self._finishing(run)
        if problem.epilogue == "none":
            return lambda: (run(Epilogue(), self.out).x, None)
        ones, zeros = torch.ones_like(self.bias), torch.zeros_like(self.bias)

        def call() -> Result:
            value = run(Epilogue(self.bias, self.addend), self.out)
            value, affine = group_norm.gather(value, ones, zeros, self.groups, EPS)
            return value.x, affine

        return call

    def run_bare(self, solver: Solver, packed: object) -> Tensor:
        if self.past is None:
            return solver.run(self.problem, self.x, packed, self.out)
        out = self.problem.output(self.out)
        solver.run_after(self.problem, self.past, self.x, packed, out)
        return out

    def _finishing(self, run: Callable[[Epilogue, Tensor], object]) -> Callable[[], Result]:
        """The sum is made in place, so only the first call's is the one to check."""
        problem, out = self.problem, self.problem.output(self.out)
        total = self.addend.clone() if isinstance(self.addend, Tensor) else problem.output()
        gain = torch.full_like(self.bias, problem.outputs**0.5)
        epilogue = Epilogue(self.bias, None if self.addend is None else total, gain, total)

        def call() -> Result:
            run(epilogue, out)
            return total, out

        return call

    def taps_of_x(self) -> list[Tensor]:
        """What each of the filter's frames reads."""
        if self.prologue is not None and self.prologue.affine is not None:
            scale, shift = self.prologue.affine[:, :, None, None].unbind(1)
            return [F.silu(torch.addcmul(shift, self.x, scale), inplace=True)]
        if self.past is None:
            return [self.x]
        frames = torch.cat([self.past, self.x])
        return [frames[tap : tap + len(self.x)] for tap in range(self.problem.taps)]

    def exact_convolution(self) -> Tensor:
        """In float64. An item at a time, since PyTorch unfolds all that it is given at once."""
        problem, weight = self.problem, self.stacked_weight.double()
        geometry = problem.stride, 0, problem.dilation, problem.groups
        outputs = [
            F.conv2d(problem.passed_over(x.double()), weight, None, *geometry)
            for x in torch.cat(self.taps_of_x(), 3).permute(0, 3, 1, 2).split(1)
        ]
        return torch.cat(outputs).permute(0, 2, 3, 1)

    def exact_output(self) -> Tensor:
        """With what the epilogue adds."""
        y = self.exact_convolution()
        if isinstance(self.addend, Shortcut):
            y += self.addend.x.double() @ self.addend.weight.flatten(1).double().T
        elif self.addend is not None:
            y += self.addend
        return y + self.bias if self.adds_bias else y

    @property
    def adds_bias(self) -> bool:
        return self.problem.finishes or isinstance(self.addend, Tensor)

    def exact_activation(self, y: Tensor) -> Tensor:
        """The RMS norm and SiLU of the output `y`, in float64."""
        return F.silu(F.rms_norm(y.double(), y.shape[-1:], eps=0))

    def exact_affine(self, y: Tensor) -> Tensor:
        """The norm of the output `y`, in float64. Without a plain addend, the bias is pending."""
        pixels = y.flatten(1, 2)
        strips = pixels.split(max(1, 2**22 // (len(y) * y.shape[-1])), 1)
        pending_bias = self.bias.double() * (not self.adds_bias)
        sums = [
            sum((strip.double() + pending_bias).pow(power).sum(1) for strip in strips)
            for power in (1, 2)
        ]
        mean, square = (
            torch.as_tensor(total).unflatten(1, (self.groups, -1)).mean(2, keepdim=True)
            / pixels.shape[1]
            for total in sums
        )
        scale = (square - mean.square() + EPS).rsqrt()
        shift = (pending_bias.view(self.groups, -1) - mean) * scale
        return torch.stack([scale.expand_as(shift).flatten(1), shift.flatten(1)], dim=1)
