"""Takes one image through a schedule's sweeps, strip by strip."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from labkit.ops.conv.convolver import Convolver
from labkit.vae.graph.network import INPUT
from labkit.vae.graph.op import Mode, Shape, Value
from labkit.vae.plan.schedule import Leg, Schedule, in_arena
from labkit.vae.plan.strips import Strip, Sweep
from labkit.vae.run.interpreter import Progress, execute
from labkit.vae.run.spills import Reader, Writer


def run_sweeps(
    schedule: Schedule,
    mode: Mode,
    convolver: Convolver,
    x: Tensor,
    arena: Tensor,
    host: Tensor,
    result: Tensor,
    progress: Progress,
) -> None:
    """From `x`, on any device, into `result`. Both are [1, channels, height, width].

    `arena` and `host` are bytes. `progress` is called before every op, with the share of sweeps
    that is done.
    """
    values: dict[Value, Any] = {INPUT: x.movedim(1, -1)}
    at_top: dict[Value, bool] = {}  # of the arena. The other tensor there has its bottom
    host_offsets = iter(schedule.host_offsets)
    for index, (leg, sweep, rows) in enumerate(schedule.legs):
        target, shape, summary = sweep.last.outputs[0], sweep.shape, sweep.last.summary
        if leg.into == "result":
            values[target] = result.movedim(1, -1)
        elif leg.into == "host":
            values[target] = _at(host, next(host_offsets), shape)
        elif leg.into == "arena":
            at_top[target] = False in at_top.values()
            values[target] = _at(
                arena, len(arena) - in_arena(shape) if at_top[target] else 0, shape
            )
        elif leg.over is not None:
            values[target] = values[leg.over]
            at_top |= {target: at_top[leg.over]} if leg.over in at_top else {}
        if summary is not None:
            values[summary] = sweep.last.op.running_summary()
        done = index / len(schedule.legs)
        _run_sweep(
            leg, sweep, sweep.strips(rows, mode), dict(values), convolver, mode.device,
            lambda _, done=done: progress(done),  # type: ignore[misc]
        )  # fmt: skip
        if summary is not None:
            values[summary] = values[summary].result()
        for value, _ in leg.kept - leg.left:
            del values[value]
            at_top.pop(value, None)


def _run_sweep(
    leg: Leg,
    sweep: Sweep,
    strips: list[Strip],
    values: dict[Value, Any],
    convolver: Convolver,
    device: torch.device,
    progress: Progress,
) -> None:
    carries = {
        value: torch.empty(carry.size, dtype=carry.dtype, device=device)
        for value, carry in sweep.carries.items()
    }
    if carries:
        torch._foreach_zero_(list(carries.values()))
    with _finished_on_error(device), contextlib.ExitStack() as transfers:
        for value in sweep.spilled:
            kind = Writer if value == sweep.last.outputs[0] else Reader
            spans = (rows for strip in strips if (rows := strip.spills[value]))
            values[value] = transfer = kind(values[value], spans, device, is_staged=leg.is_staged)
            transfers.callback(transfer.close)
            if isinstance(transfer, Reader):
                transfer.prefetch()
        for steps, origins, _ in strips:
            execute(
                steps, values, convolver, device,
                carries=carries, origins=origins, progress=progress,
            )  # fmt: skip


@contextlib.contextmanager
def _finished_on_error(device: torch.device) -> Iterator[None]:
    """The call after a cancelled one may come on another stream, and use the same host memory."""
    try:
        yield
    except BaseException:
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(device).synchronize()
        raise


def _at(block: Tensor, start: int, shape: Shape) -> Tensor:
    return block[start : start + shape.size_bytes].view(shape.dtype).view(shape.size)
