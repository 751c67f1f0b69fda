"""Takes a program's steps: on whole frames, on a strip, or on a chunk of a tile."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from labkit.ops.conv.convolver import Convolver, named
from labkit.vae.graph.op import Call, Shape, Value
from labkit.vae.plan.program import Output, Program, Step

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
    carries: Mapping[Value, Tensor] | None = None,
    progress: Progress = unwatched,
) -> None:
    """`values` has the given tensors, channels-last, and gains the result.

    `buffers` are those of `memory.buffer_specs`, if the program is pooled. The frames in `pasts`
    and the rows in `carries` are brought up to date. `progress` gets the share that is done.
    """
    run = _Run(
        values, convolver, device, None if buffers is None else iter(buffers), pasts, carries
    )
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
        pasts: Mapping[Value, Tensor] | None,
        carries: Mapping[Value, Tensor] | None,
    ) -> None:
        self._values, self._convolver, self._buffers = values, convolver, buffers
        self._device, self._pasts, self._carries = device, pasts or {}, carries or {}

    def take(self, step: Step) -> None:
        values, site = self._values, step.site
        inputs = [_rows(values[value], rows) for value, rows in step.inputs]
        outs = [self._destination(step, output, inputs) for output in step.outputs]
        if site is not None:
            for value in step.frees if self._buffers is None else ():
                if all(value != output.value for output in step.outputs):
                    del values[value]  # so that the op may free it early
            running = values.get(step.summary) if step.summary else None
            workspace = step.workspace and self._new(step.workspace)
            past = self._pasts.get(step.outputs[0].value)
            results = step.op.run(
                Call(site, inputs, outs, workspace, past, running, self._convolver)
            )
            for output, result in zip(step.outputs, results, strict=False):
                if output.rows is None:
                    values[output.value] = result
            if step.summary and running is None:
                values[step.summary] = results[-1]
        for output in step.outputs if self._carries else ():
            if (carry := self._carries.get(output.value)) is not None:
                carry.copy_(values[output.value][:, -carry.shape[1] :])

    def _destination(self, step: Step, output: Output, inputs: list[Tensor]) -> Tensor | None:
        """Where the op is to write. None leaves that to it."""
        value, shape, rows, over = output
        if over == value:
            return _rows(self._values[value], rows)
        if over is not None:
            return inputs[step.op.overwrites or 0]
        if rows is None:
            is_planned = self._buffers is not None and not step.op.allocates
            return next(self._buffers) if is_planned else None  # type: ignore[arg-type]
        carry = self._carries.get(value)
        if carry is not None and shape.height == rows.start:
            self._values[value] = carry  # nothing is new
            return None
        self._values[value] = held = self._new(shape)
        if carry is not None:
            held[:, : rows.start] = carry
        if rows.stop < shape.height:
            held[:, rows.stop :].zero_()
        return _rows(held, rows)

    def _new(self, shape: Shape) -> Tensor:
        if self._buffers is not None:
            return next(self._buffers)
        return torch.empty(shape.size, dtype=shape.dtype, device=self._device)


def _rows(x: Tensor, rows: range | None) -> Tensor:
    """A view. Only circular padding reads rows past the ends, and they are gathered."""
    if rows is None:
        return x
    if rows.start >= 0 and rows.stop <= x.shape[1]:
        return x[:, rows.start : rows.stop]
    return x[:, torch.arange(rows.start, rows.stop, device=x.device) % x.shape[1]].contiguous()
