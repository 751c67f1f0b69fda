"""Takes a program's steps: on whole frames, on a strip, or on a chunk of a tile."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from labkit.ops import causal
from labkit.ops.carry import exchange_rows
from labkit.ops.conv.convolver import Convolver, named
from labkit.vae.graph.op import Call, Shape, Value
from labkit.vae.plan.program import Frames, Output, Program, Step

Progress = Callable[[float], None]


def unwatched(done: float) -> None:
    pass


def within(progress: Progress, before: float, scale: float = 1) -> Progress:
    """For a part of the work, which counts from 0 and in its own unit."""
    return lambda done: progress(before + scale * done)


def execute(
    steps: Program,
    values: dict[Value, Any],
    convolver: Convolver,
    device: torch.device,
    *,
    buffers: Iterable[Tensor] | None = None,
    pasts: Mapping[Value, Tensor] | None = None,
    histories: Mapping[Value, causal.History] | None = None,
    carries: Mapping[Value, Tensor] | None = None,
    origins: Mapping[Value, int] | None = None,
    progress: Progress = unwatched,
) -> None:
    """`values` has the given tensors, channels-last, and gains the result.

    `buffers` are those of `memory.buffer_specs`, if the program is pooled. The frames in `pasts`
    and `histories`, and the rows in `carries`, are brought up to date. A strip counts the rows of a
    given tensor from its `origins`. `progress` gets the share that is done.
    """
    planned = None if buffers is None else iter(buffers)
    states = pasts or {}, histories or {}, carries or {}, origins or {}
    run = _Run(values, convolver, device, planned, *states)
    for index, step in enumerate(steps):
        progress(index / len(steps))
        with named(type(step.op).__name__):  # ops take the place of modules in a profile
            run.take(step)
        for value in step.frees:
            values.pop(value, None)


class _Run:
    def __init__(
        self,
        values: dict[Value, Any],
        convolver: Convolver,
        device: torch.device,
        buffers: Iterator[Tensor] | None,
        pasts: Mapping[Value, Tensor],
        histories: Mapping[Value, causal.History],
        carries: Mapping[Value, Tensor],
        origins: Mapping[Value, int],
    ) -> None:
        self._values, self._convolver, self._buffers = values, convolver, buffers
        self._device, self._pasts, self._carries = device, pasts, carries
        self._origins, self._histories = origins, histories

    def take(self, step: Step) -> None:
        values, site = self._values, step.site
        inputs = [self._rows(value, rows) for value, rows in step.inputs]
        outs = [self._destination(step, output, inputs) for output in step.outputs]
        if step.frames is not None:
            self._take_frames(step, step.frames, inputs, outs)
        elif site is not None:
            for value in step.frees if self._buffers is None else ():
                if all(value != output.value for output in step.outputs):
                    del values[value]  # so that the op may free it early
            first = step.outputs[0].value
            running = values.get(step.summary) if step.summary else self._histories.get(first)
            workspace = step.workspace and self._new(step.workspace)
            past = self._pasts.get(first)
            results = step.op.run(
                Call(site, inputs, outs, workspace, past, running, self._convolver)
            )
            for output, result in zip(step.outputs, results, strict=False):
                if output.rows is None:
                    values[output.value] = result
            if step.summary and running is None:
                values[step.summary] = results[-1]
        for value, shape, rows, over in step.outputs:
            if rows is None or over is not None:
                continue
            if (carry := self._carries.get(value)) is None:
                values[value][:, rows.stop :].zero_()
            elif shape.height > rows.start:
                exchange_rows(values[value], carry, rows.stop)

    def _take_frames(
        self, step: Step, frames: Frames, inputs: list[Tensor], outs: list[Any]
    ) -> None:
        """On the part of a chunk that lies within its clip."""
        x, first = inputs[0], step.outputs[0].value
        workspace, past = step.workspace and self._new(step.workspace), self._pasts.get(first)
        self._values.update(zip((output.value for output in step.outputs), outs, strict=True))
        if past is not None:
            if frames.first is not None:
                past[:] = x[frames.first]
            if frames.kept:
                causal.carry(past, x[frames.kept.start : frames.kept.stop])
            for index in frames.beyond:
                x[index] = x[index - 1] if index else past[-1]
        if step.site is None:
            return
        # An op tells by identity that it is to work in place.
        parts = {id(y): y[frames.written.start : frames.written.stop] for y in (*inputs, *outs)}
        parts[id(x)] = x[frames.read.start : frames.read.stop]
        inputs, outs = ([parts[id(y)] for y in each] for each in (inputs, outs))
        history = self._histories.get(first)
        step.op.run(Call(step.site, inputs, outs, workspace, past, history, self._convolver))

    def _destination(self, step: Step, output: Output, inputs: list[Tensor]) -> Tensor | None:
        """Where the op is to write. None leaves that to it."""
        value, shape, rows, over = output
        if over == value:
            return self._rows(value, rows)
        if over is not None:
            return inputs[step.op.overwrites or 0]
        if rows is None:
            return None if self._buffers is None else next(self._buffers)
        carry = self._carries.get(value)
        if carry is not None and shape.height == rows.start:
            self._values[value] = carry  # nothing is new
            return None
        self._values[value] = held = self._new(shape)
        return held[:, rows.start : rows.stop]

    def _new(self, shape: Shape) -> Tensor:
        if self._buffers is not None:
            return next(self._buffers)
        return torch.empty(shape.size, dtype=shape.dtype, device=self._device)

    def _rows(self, value: Value, rows: range | None) -> Any:
        """A view. Only circular padding reads rows past the ends, and they are gathered."""
        x = self._values[value]
        if rows is None or not isinstance(x, Tensor):  # a spill knows which rows come next
            return x
        origin = self._origins.get(value, 0)
        start, stop = origin + rows.start, origin + rows.stop
        if start >= 0 and stop <= x.shape[1]:
            return x[:, start:stop]
        return x[:, torch.arange(start, stop, device=x.device) % x.shape[1]].contiguous()
