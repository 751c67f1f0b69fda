"""Takes one image through a schedule's sweeps, strip by strip."""

from typing import Any

import torch
from torch import Tensor

from labkit.ops.conv.convolver import Convolver
from labkit.vae.graph.network import INPUT
from labkit.vae.graph.op import Mode, Shape, Value
from labkit.vae.plan.schedule import Schedule, in_arena
from labkit.vae.run.interpreter import Progress, execute


def run_sweeps(
    schedule: Schedule,
    mode: Mode,
    convolver: Convolver,
    x: Tensor,
    arena: Tensor,
    result: Tensor,
    progress: Progress,
) -> None:
    """From `x`, on any device, into `result`. Both are [1, channels, height, width].

    `arena` is bytes. `progress` is called before every op, with the share of sweeps that is done.
    """
    values: dict[Value, Any] = {INPUT: x.movedim(1, -1)}
    at_top: dict[Value, bool] = {}  # of the arena. The other tensor there has its bottom
    for index, (leg, sweep, rows) in enumerate(schedule.legs):
        target, shape, summary = sweep.last.outputs[0], sweep.shape, sweep.last.summary
        if leg.into == "result":
            values[target] = result.movedim(1, -1)
        elif leg.into == "host":
            values[target] = torch.empty(shape.size, dtype=shape.dtype, device="cpu")
        elif leg.into == "arena":
            at_top[target] = False in at_top.values()
            values[target] = _in(arena, shape, at_top[target])
        elif leg.over is not None:
            values[target] = values[leg.over]
            at_top |= {target: at_top[leg.over]} if leg.over in at_top else {}
        if summary is not None:
            values[summary] = sweep.last.op.running_summary()
        carries = {
            value: torch.zeros(carry.size, dtype=carry.dtype, device=mode.device)
            for value, carry in sweep.carries.items()
        }
        for steps in sweep.programs(rows, mode):
            done = index / len(schedule.legs)
            execute(
                steps, values, convolver, mode.device,
                carries=carries, progress=lambda _, done=done: progress(done),  # type: ignore[misc]
            )  # fmt: skip
        del carries
        if summary is not None:
            values[summary] = values[summary].result()
        for value, _ in leg.kept - leg.left:
            del values[value]
            at_top.pop(value, None)


def _in(arena: Tensor, shape: Shape, at_top: bool) -> Tensor:
    start = len(arena) - in_arena(shape) if at_top else 0
    return arena[start : start + shape.size_bytes].view(shape.dtype).view(shape.size)
