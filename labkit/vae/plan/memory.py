"""The most memory that a program takes. Tests hold these bounds against real runs."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from labkit import devices
from labkit.memory.planner import Buffer, Layout, lay_out
from labkit.memory.pool import ALIGNMENT_BYTES, Spec
from labkit.ops import strips
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver
from labkit.ops.conv.solvers.stacked import largest_piece
from labkit.vae.graph.op import Op, Shape, Site, Value, elementwise_bytes
from labkit.vae.plan.program import Program, Step

# An allocator holds more than is live, since a freed block serves only requests that fit it.
_CPU_SLACK, _GPU_SLACK = 1.25, 1.5
# cuBLAS's workspace is 32 MiB, and PyTorch reserves in steps of up to 20 MiB.
GPU_FIXED_BYTES = 64 * 2**20
# PyTorch unfolds an input this small itself, nine times over, and does not call oneDNN.
_UNFOLDED_ELEMENTS = 20480
_THREAD_BYTES = 2**15  # oneDNN's scratch memory for each thread
_TRANSPOSED_COPIES = 3  # of its input, in the buffers of oneDNN's transposed convolution
_MAX_SITES = 2**14


class Buffers(NamedTuple):
    """The tensors that the interpreter asks for, in its order, and where in one block each goes."""

    specs: list[Spec]
    layout: Layout


def plan_buffers(steps: Program) -> Buffers:
    lifetimes = _lifetimes(steps)
    buffers = [Buffer(first, last + 1, shape.size_bytes) for shape, first, last in lifetimes]
    return Buffers(buffer_specs(steps), lay_out(buffers, ALIGNMENT_BYTES))


def buffer_specs(steps: Program) -> list[Spec]:
    return [(shape.size, shape.dtype) for step in steps for _, shape in _new_tensors(step)]


def spec_bytes(spec: Spec) -> int:
    return math.prod(spec[0]) * spec[1].itemsize


def convolutions(steps: Program) -> Iterator[tuple[Problem, Tensor]]:
    """What the steps hand to solvers, with the weights."""
    for step in steps:
        if step.site is not None and (convolution := step.op.convolution(step.site)):
            yield convolution


def reserved_bytes(live_bytes: float, device: torch.device) -> int:
    """What an allocator takes to serve temporaries of this peak."""
    if device.type == "cpu":
        return math.ceil(live_bytes * _CPU_SLACK)
    return math.ceil(live_bytes * _GPU_SLACK) + GPU_FIXED_BYTES


class Footprint:
    """The memory of programs whose convolutions go to these solvers."""

    def __init__(self, choose: Callable[[Problem], Solver]) -> None:
        self.choose = functools.lru_cache(_MAX_SITES)(choose)
        self._scratch_bytes = functools.lru_cache(_MAX_SITES)(
            functools.partial(_scratch_bytes, self.choose)
        )

    def scratch_bytes(self, steps: Program) -> float:
        """The peak of the ops' own temporaries, which is all that a pooled program allocates."""
        return max(self._scratch_bytes(step.op, step.site) for step in steps) + _summary_bytes(
            steps
        )

    def live_bytes(self, steps: Program) -> float:
        """The peak of those and of the activations, for a program that is not pooled."""
        changes = [0] * (len(steps) + 1)
        for shape, first, last in _lifetimes(steps):
            changes[first] += shape.size_bytes
            changes[last + 1] -= shape.size_bytes
        peak_bytes, held_bytes = 0.0, 0
        for step, change in zip(steps, changes, strict=False):
            held_bytes += change
            peak_bytes = max(peak_bytes, held_bytes + self._scratch_bytes(step.op, step.site))
        return peak_bytes + _summary_bytes(steps)

    def weight_bytes(self, steps: Program) -> int:
        """What packing adds beyond the one copy of the weights that a budget leaves out."""
        return sum(
            self.choose(problem).added_weight_bytes(problem) for problem, _ in convolutions(steps)
        )


def _new_tensors(step: Step) -> list[tuple[Value | None, Shape]]:
    new: list[tuple[Value | None, Shape]] = [
        (output.value, output.shape) for output in step.outputs if output.over is None
    ]
    return new if step.workspace is None else [*new, (None, step.workspace)]


def _lifetimes(steps: Program) -> list[tuple[Shape, int, int]]:
    """Each new tensor, with the first and the last step that needs it."""
    found: list[tuple[Shape, int, int]] = []
    owners: dict[Value | None, int] = {}
    for index, step in enumerate(steps):
        for value, shape in _new_tensors(step):
            owners[value] = len(found)
            found.append((shape, index, len(steps) - 1))
        if (first := step.outputs[0]).over is not None and first.over in owners:
            owners[first.value] = owners.pop(first.over)
        for value in (*step.frees, None):
            if (place := owners.pop(value, None)) is not None:
                found[place] = *found[place][:2], index
    return found


def _summary_bytes(steps: Program) -> int:
    return sum(
        step.op.summary(step.outputs[0].shape).size_bytes
        for step in steps
        if step.summary is not None
    )


def _scratch_bytes(choose: Callable[[Problem], Solver], op: Op, site: Site | None) -> float:
    if site is None:
        return 0
    if (convolution := op.convolution(site)) is None:
        return op.scratch_bytes(site)
    problem, _ = convolution
    if (solver := choose(problem)).fuses_prologue:  # its workspace is the op's
        return op.scratch_bytes(site)
    solving_bytes = solver.workspace_bytes(problem.padded) + _vendor_bytes(problem.padded)
    solving_bytes += problem.padded_bytes
    if problem.prologue == "norm":
        x = site.inputs[0]
        solving_bytes += x.size_bytes + elementwise_bytes(x, problem.device)
    return max(op.scratch_bytes(site), solving_bytes)


def _vendor_bytes(problem: Problem) -> float:
    """Scratch memory inside the CPU's library. On a GPU, the slack has to cover it."""
    if problem.on_gpu:
        return 0
    if problem.taps > 1:
        problem = largest_piece(problem)
    elements = problem.in_elements
    if problem.into:  # then it is called in pieces
        elements = min(elements, strips.CPU_ELEMENTS + 3 * problem.width * problem.inputs)
    copies: float = _TRANSPOSED_COPIES if problem.upsample else 0
    if not devices.cpu_has_arithmetic(problem.dtype):  # PyTorch always unfolds these
        copies = max(9, 16 * problem.outputs / problem.inputs if problem.upsample else 0)
    # oneDNN lays the weight out anew in every call, with its channels in blocks of 16.
    taps = 16 if problem.upsample else math.prod(problem.filter)
    weight_bytes = 4 * taps * math.prod(n + -n % 16 for n in (problem.inputs, problem.outputs))
    fixed_bytes = 9 * 4 * _UNFOLDED_ELEMENTS + _THREAD_BYTES * torch.get_num_threads()
    return weight_bytes + fixed_bytes + copies * elements * problem.dtype.itemsize
