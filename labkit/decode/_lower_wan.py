"""Lower diffusers' causal family to steps: Wan 2.1, Wan 2.2 and Qwen-Image."""

from collections.abc import Iterator
from typing import Any

from labkit.decode._lower_kl import conv2d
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
from labkit.decode._stock import is_stock, no_dropout, parameters, plain, require, silu, unwrapped

CLASSES = ("AutoencoderKLWan", "AutoencoderKLQwenImage")


def steps(vae: Any) -> Iterator[Step]:
    return _Lowering(type(vae).__name__.removeprefix("AutoencoderKL")).steps(vae)


class _Lowering:
    """The two hosts' classes differ only in how their names begin."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def steps(self, vae: Any) -> Iterator[Step]:
        decoder = self._own(vae.decoder, "Decoder3d")
        yield self._conv(vae.post_quant_conv, taps=1, size=1)
        yield self._conv(decoder.conv_in)

        middle = self._own(decoder.mid_block, "MidBlock")
        require(
            len(middle.resnets) == 2 and [each is None for each in middle.attentions] == [False],
            "the middle block's layers have been changed",
        )
        yield self._residual(middle.resnets[0])
        yield self._attention(middle.attentions[0])
        yield self._residual(middle.resnets[1])

        for block in decoder.up_blocks:
            require(block.resnets, "a level has no residual block")
            if is_stock(block, "WanResidualUpBlock"):
                yield from self._forked_level(self._own(block, "ResidualUpBlock"))
                continue
            yield from map(self._residual, self._own(block, "UpBlock").resnets)
            if block.upsamplers is not None:
                yield from self._upsample(block.upsamplers[0])

        silu(decoder.nonlinearity)
        patch = vae.config.get("patch_size") or 1
        yield ToFrames(self._norm(decoder.norm_out), self._conv(decoder.conv_out), patch)

    def _forked_level(self, block: Any) -> Iterator[Step]:
        residuals = [self._residual(resnet) for resnet in block.resnets]
        if block.upsampler is block.avg_shortcut is None:
            yield from residuals
            return
        shortcut = plain(block.avg_shortcut, "DupUp3D")
        *stretches, upsample = self._upsample(block.upsampler)
        assert isinstance(upsample, Upsample)
        require(
            (shortcut.factor_t, shortcut.factor_s) == (1 + len(stretches), 2)
            and shortcut.in_channels % shortcut.out_channels == 0,
            "a level's shortcut widens it, or does not upsample as the level does",
        )
        yield from (Fork(), *residuals, *stretches, upsample._replace(joins=shortcut.factor_t))

    def _residual(self, block: Any) -> Residual:
        self._own(block, "ResidualBlock")
        silu(block.nonlinearity)
        no_dropout(block.dropout)
        shortcut = None
        if is_stock(block.conv_shortcut, "Identity"):
            plain(block.conv_shortcut, "Identity")
        else:
            shortcut = self._conv(block.conv_shortcut, taps=1, size=1)
        conv1, conv2 = self._conv(block.conv1), self._conv(block.conv2)
        return Residual(self._norm(block.norm1), conv1, self._norm(block.norm2), conv2, shortcut)

    def _attention(self, block: Any) -> Attention:
        self._own(block, "AttentionBlock")
        (weight, bias), out = (conv2d(layer, False, size=1) for layer in (block.to_qkv, block.proj))
        thirds = map(Linear, weight.flatten(1).chunk(3), bias.chunk(3))
        query, key, value = thirds
        return Attention(
            self._norm(block.norm), query, key, value, Linear(out.weight.flatten(1), out.bias)
        )

    def _upsample(self, block: Any) -> Iterator[Step]:
        layers = plain(self._own(block, "Resample").resample, "Sequential")
        require(
            block.mode in ("upsample2d", "upsample3d")
            and len(layers) == 2
            and self._own(layers[0], "Upsample").mode in ("nearest", "nearest-exact")
            and layers[0].scale_factor in (2, (2, 2)),
            "an upsampler is not nearest 2× and a convolution",
        )
        if block.mode == "upsample3d":
            yield Stretch(self._conv(block.time_conv, size=1))
        padding = plain(layers[1], "Conv2d").padding_mode
        require(padding == "zeros", _not_zeros(padding))
        yield Upsample(conv2d(layers[1], False))

    def _conv(self, layer: Any, taps: int = 3, size: int = 3) -> Conv:
        weight, bias = parameters(self._own(layer, "CausalConv3d"))
        require(layer.padding_mode == "zeros", _not_zeros(layer.padding_mode))
        require(
            weight.shape[2:] == (taps, size, size)
            and tuple(layer._padding) == (*[size // 2] * 4, taps - 1, 0)
            and layer.padding == (0, 0, 0)
            and layer.stride == layer.dilation == (1, 1, 1)
            and layer.groups == 1,
            "a convolution's size, stride, padding or groups have been changed",
        )
        return Conv(weight if taps > 1 else weight[:, :, 0], bias)

    def _norm(self, layer: Any) -> RmsNorm:
        self._own(layer, "RMS_norm")
        require(
            layer.channel_first and isinstance(layer.bias, float) and not layer.bias,
            "an RMS norm has a bias, or is not over the channels",
        )
        return RmsNorm(unwrapped(layer.gamma), layer.scale)

    def _own(self, module: Any, name: str) -> Any:
        return plain(module, self._prefix + name)


def _not_zeros(padding: str) -> str:
    return f"a convolution has {padding} padding, and labkit needs zeros in this family"
