"""The executor: runs packed steps on a batch of images, or on a chunk of a clip's frames."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from labkit.decode._steps import (
    Cast,
    Conv,
    Crop,
    FoldedAttention,
    Fork,
    Norm,
    Residual,
    RmsNorm,
    Steps,
    Stretch,
    ToFrames,
    ToImage,
    Upsample,
    next_norm,
)
from labkit.ops import attention, causal, group_norm, pointwise, rms_norm, to_image
from labkit.ops.conv.convolver import Convolver, named
from labkit.ops.epilogue import Finish, Shortcut, Sum, joined, shortcut_bias

Pasts = Mapping[Tensor, Tensor]  # by the weight that reads each
Progress = Callable[[float], None]


def unwatched(done: float) -> None:
    pass


def within(progress: Progress, before: float, scale: float = 1) -> Progress:
    """For a part of the work, which counts from 0 and in its own unit."""
    return lambda done: progress(before + scale * done)


def execute(
    steps: Steps,
    conv: Convolver,
    latent: Tensor,
    buffers: Iterable[Tensor] | None = None,
    pasts: Pasts | None = None,
    depth: int | None = None,
    progress: Progress = unwatched,
) -> Tensor:
    """[batch, channels, height, width] in and out. The latent is only read.

    `buffers` are those of `plan_buffers`. Only steps with GroupNorm can do without, and then each
    op allocates its own result. `pasts` are brought up to date. With a `depth`, only so many steps
    run, for the sake of their pasts. `progress` gets the share of the steps that is done.
    """
    run = _Run(conv, itertools.repeat(None) if buffers is None else iter(buffers), pasts or {})
    new, fork = run.new, None
    value = Sum(latent.permute(0, 2, 3, 1).contiguous())
    for index, step in enumerate(steps[:depth]):
        progress(index / len(steps))
        norm = next_norm(steps, index)
        gain = norm.weight if isinstance(norm, RmsNorm) else None
        with named(type(step).__name__):  # steps take the place of modules in a profile
            match step:
                # An RMS norm is applied by the step before it. GroupNorm needs the whole image, so
                # that step leaves its additions owed, for the pass that gathers the statistics.
                case Conv(_, bias) if gain is not None:
                    value = run.onto(group_norm.settle(value), step, Finish(bias, gain, new()))
                case Conv():
                    value = conv(
                        group_norm.settle(value), *step, normed=norm is not None, out=new()
                    )
                case Upsample(layer, joins) if gain is not None:
                    how = Finish(layer.bias, gain, new(), adds=bool(joins))
                    if fork is not None and how.total is not None:
                        causal.spread(fork, joins, how.total)
                    fork = None
                    value = run.onto(value.x, layer, how, upsample=True)
                    del how
                case Upsample(layer):
                    value = Sum(
                        group_norm.settle(value)
                    )  # frees the addend before the larger comes
                    value = conv(value.x, *layer, upsample=True, normed=norm is not None, out=new())
                case Residual(RmsNorm()):  # a line each, which frees what it replaces
                    value = run.shortcut(step, value)
                    value = run.first_half(step, value)
                    value = run.second_half(step, value, gain)
                case Residual(Norm() as first):
                    value, affine = group_norm.gather(value, *first)
                    value = run.residual(step, value, affine)
                case FoldedAttention(RmsNorm()):
                    value = run.attend_onto(step, value.x, gain)
                case FoldedAttention(Norm() as first):
                    value, affine = group_norm.gather(value, *first)
                    y = run.attend(step, group_norm.apply(value.x, affine, silu=False, out=new()))
                    value = Sum(y, joined(step.out.bias, value.bias), value.x)
                    del y
                case Stretch(layer):
                    value = Sum(run.stretch(layer, value.x))
                case Fork():
                    fork = new().copy_(value.x)
                case Crop():
                    value = Sum(run.cropped(value.x, step))
                    fork = None if fork is None else run.cropped(fork, step)
                case Cast(dtype):
                    value = Sum(_cast(group_norm.settle(value), dtype, new()))
                case ToImage(last, layer):
                    value, affine = group_norm.gather(value, *last)
                    return to_image.to_image(value.x, affine, *layer, conv)
                case ToFrames():
                    return run.to_frames(step, value)
    return value.x


class _Run:
    """The steps that take more than a line."""

    def __init__(self, conv: Convolver, outs: Iterator[Tensor | None], pasts: Pasts) -> None:
        self._conv, self._outs, self._pasts = conv, outs, pasts

    def new(self) -> Any:
        return next(self._outs)

    def residual(self, step: Residual, skip: Sum, affine: Tensor) -> Sum:
        assert isinstance(step.norm2, Norm)
        value = Sum(group_norm.apply(skip.x, affine, silu=True, out=self.new()))
        value = self._conv(value.x, *step.conv1, normed=True, out=self.new())
        value, affine = group_norm.gather(value, *step.norm2)
        group_norm.apply(value.x, affine, silu=True, out=value.x)
        weight, bias = step.conv2
        addend: Tensor | Shortcut = skip.x
        if step.shortcut is None:
            bias = joined(bias, skip.bias)
        else:
            bias = bias + shortcut_bias(*step.shortcut, skip.bias)
            addend = Shortcut(skip.x, step.shortcut.weight)
        return self._conv(value.x, weight, bias, addend=addend, out=self.new())

    def shortcut(self, step: Residual, value: Sum) -> Sum:
        if step.shortcut is None:
            return value
        weight = step.shortcut.weight.flatten(1)
        return value._replace(x=pointwise.linear(value.x, weight, None, self.new()))

    def first_half(self, step: Residual, value: Sum) -> Sum:
        how = Finish(step.conv1.bias, step.norm2.weight)
        return value._replace(activated=self._finished(_activated(value), step.conv1, how))

    def second_half(self, step: Residual, value: Sum, gain: Tensor | None) -> Sum:
        bias = joined(step.conv2.bias, None if step.shortcut is None else step.shortcut.bias)
        return self.onto(_activated(value), step.conv2, Finish(bias, gain, value.x, adds=True))

    def onto(self, x: Tensor, layer: Conv, how: Finish, *, upsample: bool = False) -> Sum:
        return _total(how, self._finished(x, layer, how, upsample))

    def attend(self, step: FoldedAttention, tokens: Tensor) -> Tensor:
        x = pointwise.linear(self.cropped(tokens, step.crop), *step.query, out=self.new())
        has_scratch = attention.scratch_shape(tokens.flatten(1, 2).shape, x.device, x.dtype)
        x = attention.attend(
            x, tokens, self.new(), self.new() if has_scratch else None, step.queries
        )
        del tokens
        return pointwise.linear(x, step.out.weight, None, out=self.new())

    def attend_onto(self, step: FoldedAttention, x: Tensor, gain: Tensor | None) -> Sum:
        y = self.attend(
            step, rms_norm.finish(x, Finish(gain=step.norm.weight), self.new(), silu=False)
        )
        how = Finish(step.out.bias, gain, self.cropped(x, step.crop), adds=True)
        return _total(how, rms_norm.finish(y, how, y))

    def stretch(self, layer: Conv | None, x: Tensor) -> Tensor:
        # Without a convolution it takes two buffers all the same, so that one layout serves both.
        y = self.new().copy_(x) if layer is None else self._finished(x, layer, Finish(layer.bias))
        return causal.interleave(y, self.new())

    def cropped(self, x: Tensor, crop: Crop | None) -> Tensor:
        return x if crop is None else self.new().copy_(x[:, *crop.slices])

    def to_frames(self, step: ToFrames, value: Sum) -> Tensor:
        weight, bias = step.conv
        taps = self._conv(_activated(value), weight, bias, out=self.new()).x  # the bias is owed
        return causal.to_frames(taps, self._pasts.get(weight), bias, step.patch)

    def _finished(self, x: Tensor, layer: Conv, how: Finish, upsample: bool = False) -> Tensor:
        out, past = self.new(), self._pasts.get(layer.weight)
        self._conv.finished(past, x, layer.weight, how, out, upsample=upsample)
        if past is not None:
            causal.carry(past, x)
        return out


def _total(how: Finish, out: Tensor) -> Sum:
    assert how.total is not None
    return Sum(how.total, activated=None if how.gain is None else out)


def _activated(value: Sum) -> Tensor:
    assert value.activated is not None
    return value.activated


def _cast(x: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    return x.to(dtype) if out is None else out.copy_(x)
