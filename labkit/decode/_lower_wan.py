"""Lower diffusers' causal family to steps: Wan 2.1, Wan 2.2 and Qwen-Image."""

from collections.abc import Callable, Iterator
from typing import Any

from labkit.decode._lower_kl import conv2d, pointwise
from labkit.decode._steps import (
    Attention,
    Conv,
    Fork,
    Linear,
    Residual,
    RmsNorm,
    Step,
    Stretch,
    ToFrames,
    Upsample,
)
from labkit.decode._stock import is_stock, no_dropout, parameter, parameters, plain, require, silu

CLASSES = ("AutoencoderKLWan", "AutoencoderKLQwenImage")


def steps(vae: Any) -> Iterator[Step]:
    prefix = type(vae).__name__.removeprefix("AutoencoderKL")  # all that the two classes differ in
    blocks = Blocks(lambda module, name: plain(module, prefix + name))
    own = blocks.own

    def residual(block: Any) -> Residual:
        silu(own(block, "ResidualBlock").nonlinearity)
        no_dropout(block.dropout)
        return blocks.residual(
            block.norm1, block.conv1, block.norm2, block.conv2, block.conv_shortcut
        )

    decoder = own(vae.decoder, "Decoder3d")
    yield blocks.conv(vae.post_quant_conv, taps=1, size=1)
    yield blocks.conv(decoder.conv_in)

    middle = own(decoder.mid_block, "MidBlock")
    require(
        len(middle.resnets) == 2 and [each is None for each in middle.attentions] == [False],
        "the middle block's layers have been changed",
    )
    yield residual(middle.resnets[0])
    yield blocks.attention(middle.attentions[0])
    yield residual(middle.resnets[1])

    for block in decoder.up_blocks:
        is_forked = is_stock(block, "WanResidualUpBlock")
        own(block, "ResidualUpBlock" if is_forked else "UpBlock")
        require(block.resnets, "a level has no residual block")
        residuals = [residual(resnet) for resnet in block.resnets]
        if is_forked:
            shortcut = block.avg_shortcut and plain(block.avg_shortcut, "DupUp3D")
            yield from blocks.forked_level(residuals, block.upsampler, shortcut)
            continue
        yield from residuals
        if block.upsamplers is not None:
            yield from blocks.upsample(block.upsamplers[0])

    silu(decoder.nonlinearity)
    patch = vae.config.get("patch_size") or 1
    yield ToFrames(blocks.norm(decoder.norm_out), blocks.conv(decoder.conv_out), patch)


class Blocks:
    """What every host has kept of the original code. `own` is `plain`, by a class's name there."""

    def __init__(self, own: Callable[[Any, str], Any]) -> None:
        self.own = own

    def forked_level(
        self, residuals: list[Residual], upsampler: Any, shortcut: Any
    ) -> Iterator[Step]:
        if upsampler is shortcut is None:
            yield from residuals
            return
        *stretches, upsample = self.upsample(upsampler)
        assert isinstance(upsample, Upsample)
        require(
            shortcut is not None
            and (shortcut.factor_t, shortcut.factor_s) == (1 + len(stretches), 2)
            and shortcut.in_channels % shortcut.out_channels == 0,
            "a level's shortcut widens it, or does not upsample as the level does",
        )
        yield from (Fork(), *residuals, *stretches, upsample._replace(joins=shortcut.factor_t))

    def residual(self, norm1: Any, conv1: Any, norm2: Any, conv2: Any, shortcut: Any) -> Residual:
        if is_stock(shortcut, "Identity"):
            plain(shortcut, "Identity")
            shortcut = None
        else:
            shortcut = self.conv(shortcut, taps=1, size=1)
        return Residual(
            self.norm(norm1), self.conv(conv1), self.norm(norm2), self.conv(conv2), shortcut
        )

    def attention(self, block: Any) -> Attention:
        weight, bias = pointwise(self.own(block, "AttentionBlock").to_qkv)
        query, key, value = map(Linear, weight.chunk(3), bias.chunk(3))
        return Attention(self.norm(block.norm), query, key, value, pointwise(block.proj))

    def upsample(self, block: Any) -> Iterator[Step]:
        layers = plain(self.own(block, "Resample").resample, "Sequential")
        require(
            block.mode in ("upsample2d", "upsample3d")
            and len(layers) == 2
            and self.own(layers[0], "Upsample").mode in ("nearest", "nearest-exact")
            and layers[0].scale_factor in (2, (2, 2)),
            "an upsampler is not nearest 2× and a convolution",
        )
        if block.mode == "upsample3d":
            yield Stretch(self.conv(block.time_conv, size=1))
        padding = plain(layers[1], "Conv2d").padding_mode
        require(padding == "zeros", _not_zeros(padding))
        yield Upsample(conv2d(layers[1], False))

    def conv(self, layer: Any, taps: int = 3, size: int = 3) -> Conv:
        weight, bias = parameters(self.own(layer, "CausalConv3d"))
        require(layer.padding_mode == "zeros", _not_zeros(layer.padding_mode))
        halo, past = size // 2, taps - 1
        own_padding = layer._padding if isinstance(layer._padding, int) else tuple(layer._padding)
        require(
            weight.shape[2:] == (taps, size, size)
            # The layer pads all sides itself, or in newer ComfyUI only the past.
            and (own_padding, layer.padding)
            in (((*[halo] * 4, past, 0), (0, 0, 0)), (past, (0, halo, halo)))
            and layer.stride == layer.dilation == (1, 1, 1)
            and layer.groups == 1,
            "a convolution's size, stride, padding or groups have been changed",
        )
        return Conv(weight if taps > 1 else weight[:, :, 0], bias)

    def norm(self, layer: Any) -> RmsNorm:
        bias = self.own(layer, "RMS_norm").bias
        require(
            layer.channel_first and isinstance(bias, float | None) and not bias,
            "an RMS norm has a bias, or is not over the channels",
        )
        return RmsNorm(parameter(layer, "gamma"), layer.scale)


def _not_zeros(padding: str) -> str:
    return f"a convolution has {padding} padding, and labkit needs zeros in this family"
