"""The executor's way for whole frames: runs packed steps on a batch of latents."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from labkit.decode._steps import (
    Cast,
    Conv,
    FoldedAttention,
    Residual,
    Steps,
    ToImage,
    Upsample,
    is_normed,
)
from labkit.ops import _attention, _norm, _pointwise, _to_image
from labkit.ops._sum import Shortcut, Sum, joined, shortcut_bias
from labkit.ops.conv._convolver import Convolver, named

Outs = Iterator[Tensor | None]


def execute(
    steps: Steps, conv: Convolver, latent: Tensor, buffers: Iterable[Tensor] | None = None
) -> Tensor:
    """[batch, channels, height, width] in and out. The latent is only read.

    `buffers` are those of `plan_buffers`. Without them, each op allocates its own result.
    """
    outs: Outs = itertools.repeat(None) if buffers is None else iter(buffers)
    value = Sum(latent.permute(0, 2, 3, 1).contiguous())
    for index, step in enumerate(steps):
        normed = is_normed(steps, index)
        with named(type(step).__name__):  # steps take the place of modules in a profile
            match step:
                case Conv():
                    value = conv(_norm.settle(value), *step, normed=normed, out=next(outs))
                case Upsample(layer):
                    value = Sum(_norm.settle(value))  # frees the addend before the larger comes
                    value = conv(value.x, *layer, upsample=True, normed=normed, out=next(outs))
                case Cast(dtype):
                    value = Sum(_cast(_norm.settle(value), dtype, next(outs)))
                case Residual():
                    value, affine = _norm.gather(value, *step.norm1)
                    value = _residual(step, conv, value, affine, outs)
                case FoldedAttention():
                    value, affine = _norm.gather(value, *step.norm)
                    value = _attend(step, value, affine, outs)
                case ToImage(norm, layer):
                    value, affine = _norm.gather(value, *norm)
                    return _to_image.to_image(value.x, affine, *layer, conv)
    raise AssertionError("steps end with ToImage")


def _residual(step: Residual, conv: Convolver, skip: Sum, affine: Tensor, outs: Outs) -> Sum:
    value = Sum(_norm.apply(skip.x, affine, silu=True, out=next(outs)))
    value = conv(value.x, *step.conv1, normed=True, out=next(outs))
    value, affine = _norm.gather(value, *step.norm2)
    _norm.apply(value.x, affine, silu=True, out=value.x)
    weight, bias = step.conv2
    if step.shortcut is None:
        return conv(value.x, weight, joined(bias, skip.bias), addend=skip.x, out=next(outs))
    bias = bias + shortcut_bias(*step.shortcut, skip.bias)
    addend = Shortcut(skip.x, step.shortcut.weight)
    return conv(value.x, weight, bias, addend=addend, out=next(outs))


def _attend(step: FoldedAttention, skip: Sum, affine: Tensor, outs: Outs) -> Sum:
    tokens = _norm.apply(skip.x, affine, silu=False, out=next(outs))
    x = _pointwise.linear(tokens, *step.query, out=next(outs))
    has_scratch = _attention.scratch_shape(tokens.flatten(1, 2).shape, x.device, x.dtype)
    x = _attention.attend(x, tokens, next(outs), next(outs) if has_scratch else None)
    del tokens
    x = _pointwise.linear(x, step.out.weight, None, out=next(outs))
    return Sum(x, joined(step.out.bias, skip.bias), skip.x)


def _cast(x: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    return x.to(dtype) if out is None else out.copy_(x)
