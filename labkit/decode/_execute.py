"""The one executor: runs packed steps on a batch of latents."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from labkit.decode._steps import Conv, FoldedAttention, Residual, Step, Steps, ToImage, Upsample
from labkit.ops import _attention, _conv, _norm
from labkit.ops._norm import Sum

Outs = Iterator[Tensor | None]


def execute(steps: Steps, latent: Tensor, buffers: Iterable[Tensor] | None = None) -> Tensor:
    """[batch, channels, height, width] in and out. The latent is only read.

    `buffers` are those of `plan_buffers`. Without them, each op allocates its own result.
    """
    outs: Outs = itertools.repeat(None) if buffers is None else iter(buffers)
    value = Sum(latent.permute(0, 2, 3, 1).contiguous())
    for step in steps:
        with _named(step):
            match step:
                case Conv(weight, bias):
                    value = Sum(_conv.conv(_norm.settle(value), weight, next(outs)), bias)
                case Upsample(Conv(weight, bias)):
                    value = Sum(_norm.settle(value))  # frees the addend before the larger comes
                    value = Sum(_conv.upsample_conv(value.x, weight, next(outs)), bias)
                case Residual():
                    value, affine = _norm.gather(value, *step.norm1)
                    value = _residual(step, value, affine, outs)
                case FoldedAttention():
                    value, affine = _norm.gather(value, *step.norm)
                    value = _attend(step, value, affine, outs)
                case ToImage(norm, conv):
                    value, affine = _norm.gather(value, *norm)
                    return _conv.norm_silu_conv_to_image(value.x, affine, *conv)
    raise AssertionError("steps end with ToImage")


def _named(step: Step) -> contextlib.AbstractContextManager[Any]:
    """Steps take the place of modules in a profile. Only there: a name costs microseconds."""
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"labkit: {type(step).__name__}")
    return contextlib.nullcontext()


def _residual(step: Residual, skip: Sum, affine: Tensor, outs: Outs) -> Sum:
    x = _norm.apply(skip.x, affine, silu=True, out=next(outs))
    x = _conv.conv(x, step.conv1.weight, next(outs))
    affine = _norm.gather(Sum(x, step.conv1.bias), *step.norm2)[1]
    x = _conv.conv(_norm.apply(x, affine, silu=True, out=x), step.conv2.weight, next(outs))
    if step.shortcut is None:
        return _join(x, step.conv2.bias, skip)
    weight, bias = step.shortcut
    if skip.bias is not None:  # a 1×1 convolution has no padding, so it maps a bias to a bias
        bias = bias.addmv(weight.flatten(1).float(), skip.bias)
    return Sum(_conv.add_pointwise_conv(x, skip.x, weight), bias + step.conv2.bias)


def _attend(step: FoldedAttention, skip: Sum, affine: Tensor, outs: Outs) -> Sum:
    tokens = _norm.apply(skip.x, affine, silu=False, out=next(outs))
    x = _conv.linear(tokens, *step.query, out=next(outs))
    x = _attention.attend(x, tokens, next(outs))
    del tokens
    return _join(_conv.linear(x, step.out.weight, None, out=next(outs)), step.out.bias, skip)


def _join(x: Tensor, bias: Tensor, skip: Sum) -> Sum:
    return Sum(x, bias if skip.bias is None else bias + skip.bias, skip.x)
