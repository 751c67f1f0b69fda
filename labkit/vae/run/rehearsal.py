"""Find a network's kernels by taking a tiny input through it, so that they compile together."""

import contextlib
import math
from collections.abc import Callable

import torch

from labkit.ops import carry
from labkit.ops.conv.convolver import Convolver
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver
from labkit.vae.graph.network import INPUT
from labkit.vae.graph.op import Shape
from labkit.vae.plan import memory, program
from labkit.vae.plan.clips import ClipPlanner
from labkit.vae.plan.planner import Planner
from labkit.vae.run.interpreter import execute

_LATENT_SIDE = 8  # no kernel depends on the size


def rehearse(planner: Planner, choose: Callable[[Problem], Solver]) -> None:
    """It only saves time, so an error is left for the real run to raise."""
    from labkit.ops.kernels import compiling

    graph, device = planner.graph, planner.device
    time = [graph.frames(INPUT, 2)] if isinstance(planner, ClipPlanner) else []
    size = torch.Size((1, graph.channels, *time, *[_LATENT_SIDE * graph.scales[INPUT]] * 2))
    convolver = Convolver(choose)  # not the engine's, since no kernel will have packed its weights

    def blank(shape: Shape) -> torch.Tensor:
        return torch.empty(shape.size, dtype=shape.dtype, device=device)

    with contextlib.suppress(Exception), compiling.instead_of_launching(device):
        plan = planner.by_rule(size, math.inf)
        assert plan is not None
        for steps, _ in planner.programs(size, plan):
            pasts = {value: blank(past) for value, past in program.pasts(steps).items()}
            x, buffers = blank(steps[0].outputs[0].shape), memory.buffer_specs(steps)
            # Each is made when its step asks. All at once, the workspaces would take gigabytes.
            planned = (x.new_empty(size, dtype=dtype) for size, dtype in buffers) if time else None
            execute(steps, {INPUT: x}, convolver, device, buffers=planned, pasts=pasts)
        if not time:
            carry.prepare(device)
