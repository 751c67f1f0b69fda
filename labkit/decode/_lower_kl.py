"""Lower diffusers' AutoencoderKL family to steps."""

from collections.abc import Iterator
from typing import Any

from labkit.decode._steps import Attention, Conv, Linear, Norm, Residual, Step, ToImage, Upsample
from labkit.decode._stock import Unsupported, is_stock, no_dropout, parameters, plain, require, silu

CLASSES = ("AutoencoderKL", "AutoencoderKLFlux2")
# Fusing copies to_q, to_k and to_v into a layer of its own, so that processor is not listed.
_PLAIN_ATTENTION = ("AttnProcessor", "AttnProcessor2_0")


def steps(vae: Any) -> Iterator[Step]:
    decoder = plain(vae.decoder, "Decoder")
    wraps = plain(decoder.conv_out, "Conv2d").padding_mode == "circular"
    if vae.post_quant_conv is not None:
        yield conv2d(vae.post_quant_conv, wraps, size=1)
    yield conv2d(decoder.conv_in, wraps)

    middle = plain(decoder.mid_block, "UNetMidBlock2D")
    first, *others = middle.resnets
    yield _residual(first, wraps)
    for attention, resnet in zip(middle.attentions, others, strict=False):
        if attention is not None:
            yield _attention(attention)
        yield _residual(resnet, wraps)

    for block in decoder.up_blocks:
        for resnet in plain(block, "UpDecoderBlock2D").resnets:
            yield _residual(resnet, wraps)
        for upsampler in block.upsamplers or ():
            yield _upsample(upsampler, wraps)

    silu(decoder.conv_act)
    yield ToImage(group_norm(decoder.conv_norm_out), conv2d(decoder.conv_out, wraps), wraps)


def _residual(block: Any, wraps: bool) -> Residual:
    plain(block, "ResnetBlock2D")
    silu(block.nonlinearity)
    no_dropout(block.dropout)
    require(
        block.output_scale_factor == 1
        and block.time_embedding_norm != "scale_shift"
        and block.upsample is block.downsample is block.time_emb_proj is None,
        "a residual block scales, resamples or takes a time embedding",
    )
    shortcut = None if block.conv_shortcut is None else conv2d(block.conv_shortcut, wraps, size=1)
    conv1, conv2 = conv2d(block.conv1, wraps), conv2d(block.conv2, wraps)
    return Residual(group_norm(block.norm1), conv1, group_norm(block.norm2), conv2, shortcut)


def _attention(block: Any) -> Attention:
    plain(block, "Attention")
    processor = block.processor
    require(is_stock(processor, *_PLAIN_ATTENTION), f"attention runs {type(processor).__name__}")
    no_dropout(block.to_out[1])
    layers = [_linear(layer) for layer in (block.to_q, block.to_k, block.to_v, block.to_out[0])]
    require(
        block.heads == 1
        and block.scale == layers[0].weight.shape[0] ** -0.5
        and block.residual_connection
        and block.rescale_output_factor == 1
        and block.spatial_norm is block.norm_q is block.norm_k is None,
        "attention is not a single plain head with a residual",
    )
    return Attention(group_norm(block.group_norm), *layers)


def _upsample(block: Any, wraps: bool) -> Upsample:
    plain(block, "Upsample2D")
    require(
        block.interpolate
        and block.use_conv
        and block.name == "conv"
        and not block.use_conv_transpose
        and block.norm is None,
        "an upsampler is not nearest 2× and a convolution",
    )
    return Upsample(conv2d(block.conv, wraps))


def conv2d(layer: Any, wraps: bool, size: int = 3) -> Conv:
    weight, bias = parameters(plain(layer, "Conv2d"))
    if size > 1 and layer.padding_mode != ("circular" if wraps else "zeros"):
        raise Unsupported(
            f"a convolution has {layer.padding_mode} padding, and labkit needs all zeros or all "
            "circular"
        )
    require(
        weight.shape[2:] == (size, size)
        and layer.padding == (size // 2, size // 2)
        # Circular padding goes by this, and some tools change it to wrap one axis only.
        and (not wraps or set(layer._reversed_padding_repeated_twice) == {size // 2})
        and layer.stride == layer.dilation == (1, 1)
        and layer.groups == 1,
        "a convolution's size, stride, padding or groups have been changed",
    )
    return Conv(weight, bias)


def pointwise(layer: Any, wraps: bool = False) -> Linear:
    weight, bias = conv2d(layer, wraps, size=1)
    return Linear(weight.flatten(1), bias)


def _linear(layer: Any) -> Linear:
    return Linear(*parameters(plain(layer, "Linear")))


def group_norm(layer: Any) -> Norm:
    return Norm(*parameters(plain(layer, "GroupNorm")), layer.num_groups, layer.eps)
