"""The causal VAEs with RMS norms: Wan 2.1, Wan 2.2 and Qwen-Image."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from labkit.vae.families import layers
from labkit.vae.families.stock import (
    has_only,
    is_stock,
    no_dropout,
    parameter,
    parameters,
    plain,
    require,
    silu,
)
from labkit.vae.graph.network import INPUT, Builder, Graph
from labkit.vae.graph.op import Op, Value
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.graph.ops.elementwise import Add, Clamp, Silu
from labkit.vae.graph.ops.frames import DepthToTime
from labkit.vae.graph.ops.norm import RmsNorm
from labkit.vae.graph.ops.product import Linear
from labkit.vae.graph.ops.resample import DepthToSpace, Mean, Nearest, Repeat, SpaceToDepth

_FRAME_STEP = 4  # both hosts encode a clip's first frame, and then so many at a time
_UNLIKE_ITS_LEVEL = "a level's shortcut has other factors than the level, or uneven channels"


class _Level(NamedTuple):
    blocks: Sequence[Any]
    resampler: Any = None
    shortcut: Any = None  # past the whole level, in Wan 2.2


class _Network(NamedTuple):
    """An encoder's or a decoder's layers."""

    quant: Any  # the 1×1 convolution next to the latent
    conv_in: Any
    middle: Sequence[Any]  # a block, attention, and a block
    levels: Sequence[_Level]
    norm_out: Any
    conv_out: Any
    patch: int  # so many pixels a side are one pixel's channels


def decoder(host: Any, model: Any) -> Graph:
    net, graph = host.network(model, "decoder"), _Blocks(host)
    x = graph.chain(INPUT, graph.conv(net.quant, taps=1, size=1), graph.conv(net.conv_in))
    x = graph.middle(net, x)
    for level in net.levels:
        y, frames = graph.residuals(level.blocks, x), 0
        if level.resampler is not None:
            y, frames = graph.upsample(level.resampler, y)
        if (skip := level.shortcut) is not None:
            is_alike = (host.own(skip, "DupUp3D").factor_t, skip.factor_s) == (frames, 2)
            require(is_alike and skip.in_channels % skip.out_channels == 0, _UNLIKE_ITS_LEVEL)
            y = graph.add(Add(), y, graph.add(Repeat(skip.out_channels, frames), x))
        x = y
    x = graph.chain(x, graph.norm(net.norm_out), Silu(), graph.conv(net.conv_out), Clamp(-1, 1))
    if net.patch > 1:
        graph.add(DepthToSpace(net.patch), x)
    return Graph(graph.nodes, net.quant.weight.shape[1], has_time=True)


def encoder(host: Any, model: Any) -> Graph:
    net, graph = host.network(model, "encoder"), _Blocks(host)
    x = graph.add(SpaceToDepth(net.patch), INPUT) if net.patch > 1 else INPUT
    x, stretch = graph.add(graph.conv(net.conv_in), x), 1
    for level in net.levels:
        if (skip := level.shortcut) is not None:  # first, so that the blocks may overwrite x
            factors = host.own(skip, "AvgDown3D").factor_t, skip.factor_s
            mean = graph.add(Mean(skip.out_channels, *factors), x)
        x, frames, side = graph.residuals(level.blocks, x), 1, 1
        if level.resampler is not None:
            (x, frames), side = graph.downsample(level.resampler, x), 2
        if skip is not None:
            require(
                factors == (frames, side) and not skip.factor % skip.group_size, _UNLIKE_ITS_LEVEL
            )
            x = graph.add(Add(), x, mean)
        stretch *= frames
    require(
        _FRAME_STEP % stretch == 0, "the encoder takes more frames to one than its host gives it"
    )
    x = graph.chain(
        graph.middle(net, x), graph.norm(net.norm_out), Silu(), graph.conv(net.conv_out)
    )
    graph.add(graph.conv(net.quant, taps=1, size=1), x)
    colours = net.conv_in.weight.shape[1] // net.patch**2
    return Graph(graph.nodes, colours, has_time=True, frame_step=_FRAME_STEP)


class _Blocks(Builder):
    """What every host has kept of the original code."""

    def __init__(self, host: Any) -> None:
        super().__init__()
        self._host = host

    def middle(self, net: _Network, x: Value) -> Value:
        first, block, second = net.middle
        x = self.residuals([first], x)
        weight, bias = layers.pointwise(self._host.attention(block).to_qkv)
        projections = (
            *zip(weight.chunk(3), bias.chunk(3), strict=True),
            layers.pointwise(block.proj),
        )
        x = layers.attention(self, x, self.add(self.norm(block.norm), x), *projections)
        return self.residuals([second], x)

    def residuals(self, blocks: Sequence[Any], x: Value) -> Value:
        for norm1, conv1, norm2, conv2, shortcut in map(self._host.residual, blocks):
            y = self.chain(x, self.norm(norm1), Silu())
            if is_stock(shortcut, "Identity"):
                plain(shortcut, "Identity")
            else:
                conv = self.conv(shortcut, taps=1, size=1)
                x = self.add(Linear(conv.weight, conv.bias), x)
            y = self.chain(y, self.conv(conv1), self.norm(norm2), Silu(), self.conv(conv2))
            x = self.add(Add(), y, x)
        return x

    def upsample(self, block: Any, x: Value) -> tuple[Value, int]:
        """Also gives its factor in time."""
        first, conv = self._resampler(block, "upsample")
        is_nearest = self._host.own(first, "Upsample").mode in ("nearest", "nearest-exact")
        require(
            is_nearest and first.scale_factor in (2, (2, 2)),
            "an upsampler is not nearest 2× and a convolution",
        )
        if in_time := block.mode == "upsample3d":
            x = self.chain(x, self.conv(block.time_conv, size=1, skips=True), DepthToTime(2))
        return layers.conv2d(self, conv, self.add(Nearest(), x), may_wrap=False), 1 + in_time

    def downsample(self, block: Any, x: Value) -> tuple[Value, int]:
        first, conv = self._resampler(block, "downsample")
        is_plain = plain(first, "ZeroPad2d").padding == (0, 1, 0, 1) and not first.value
        require(is_plain, "a downsampler's padding has been changed")
        x = layers.downsample(self, conv, x)
        if in_time := block.mode == "downsample3d":
            x = self.add(self.conv(block.time_conv, size=1, stride=2, skips=True), x)
        return x, 1 + in_time

    def conv(
        self, layer: Any, taps: int = 3, size: int = 3, stride: int = 1, *, skips: bool = False
    ) -> Conv:
        weight, bias = parameters(self._host.own(layer, "CausalConv3d"))
        require(layer.padding_mode == "zeros", layers.not_zeros(layer.padding_mode))
        halo, past = size // 2, taps - 1 if stride == 1 else 0  # with a stride, its caller pads
        own_padding = layer._padding if isinstance(layer._padding, int) else tuple(layer._padding)
        require(
            weight.shape[2:] == (taps, size, size)
            # The layer pads all sides itself, or in newer ComfyUI only the past.
            and (own_padding, layer.padding)
            in (((*[halo] * 4, past, 0), (0, 0, 0)), (past, (0, halo, halo)))
            and layer.stride == (stride, 1, 1)
            and layer.dilation == (1, 1, 1)
            and layer.groups == 1,
            layers.CHANGED_CONV,
        )
        return Conv(weight, bias, padding=halo, time_stride=stride, skips_first_frame=skips)

    def norm(self, layer: Any) -> Op:
        bias = self._host.own(layer, "RMS_norm").bias
        require(
            layer.channel_first and isinstance(bias, float | None) and not bias,
            "an RMS norm has a bias, or is not over the channels",
        )
        return RmsNorm(False, parameter(layer, "gamma"), layer.scale)

    def _resampler(self, block: Any, kind: str) -> list[Any]:
        has_only(self._host.own(block, "Resample"), "resample time_conv")
        require(block.mode in (f"{kind}2d", f"{kind}3d"), f"a level ends in {block.mode}")
        return _layers(block.resample, 2)


def _layers(sequence: Any, count: int) -> list[Any]:
    require(len(plain(sequence, "Sequential")) == count, "a block's layers have been changed")
    return list(sequence)


def _flat_levels(host: Any, blocks: Any) -> Iterator[_Level]:
    """Where blocks are numbered straight through, a resampler ends each level."""
    residuals: list[Any] = []
    for block in blocks:
        if type(block).__name__.endswith("Resample"):
            yield _Level(residuals, block)
            residuals = []
        elif (level := host.nested_level(block)) is not None:
            yield from (_Level(residuals), level)
            residuals = []
        else:
            residuals.append(block)
    yield _Level(residuals)


class _Diffusers:
    def knows(self, vae: Any) -> bool:
        return is_stock(vae, "AutoencoderKLWan", "AutoencoderKLQwenImage")

    def own(self, module: Any, name: str) -> Any:
        """Wan's and Qwen-Image's classes differ only in how their names begin."""
        prefix = "QwenImage" if type(module).__name__.startswith("QwenImage") else "Wan"
        return plain(module, name if name in ("DupUp3D", "AvgDown3D") else prefix + name)

    def network(self, vae: Any, part: str) -> _Network:
        net = self.own(getattr(vae, part), f"{part.title()}3d")
        middle = self.own(net.mid_block, "MidBlock")
        require(
            len(middle.resnets) == 2 and [each is None for each in middle.attentions] == [False],
            "the middle block's layers have been changed",
        )
        silu(net.nonlinearity)
        return _Network(
            vae.post_quant_conv if part == "decoder" else vae.quant_conv,
            net.conv_in,
            (middle.resnets[0], middle.attentions[0], middle.resnets[1]),
            list(_flat_levels(self, net.up_blocks if part == "decoder" else net.down_blocks)),
            net.norm_out,
            net.conv_out,
            vae.config.get("patch_size") or 1,
        )

    def nested_level(self, block: Any) -> _Level | None:
        if is_stock(block, "WanResidualDownBlock"):
            self.own(block, "ResidualDownBlock")
            return _Level(block.resnets, block.downsampler, block.avg_shortcut)
        if is_stock(block, "WanResidualUpBlock"):
            self.own(block, "ResidualUpBlock")
            return _Level(block.resnets, block.upsampler, block.avg_shortcut)
        if type(block).__name__.endswith("UpBlock"):
            upsamplers = self.own(block, "UpBlock").upsamplers
            return _Level(block.resnets, None if upsamplers is None else upsamplers[0])
        return None

    def residual(self, block: Any) -> tuple[Any, ...]:
        silu(self.own(block, "ResidualBlock").nonlinearity)
        no_dropout(block.dropout)
        return block.norm1, block.conv1, block.norm2, block.conv2, block.conv_shortcut

    def attention(self, block: Any) -> Any:
        return self.own(block, "AttentionBlock")


class _ComfyUI:
    _HOME = "comfy.ldm.wan.vae"  # and so `vae2_2` too

    def knows(self, model: Any) -> bool:
        return is_stock(model, "WanVAE", home=self._HOME)

    def own(self, module: Any, name: str) -> Any:
        return plain(module, name, (self._HOME, "torch.nn.modules.upsampling"))

    def network(self, model: Any, part: str) -> _Network:
        quant, blocks = ("conv2", "upsamples") if part == "decoder" else ("conv1", "downsamples")
        net = getattr(has_only(model, "encoder conv1 conv2 decoder"), part)
        has_only(self.own(net, f"{part.title()}3d"), f"conv1 middle {blocks} head")
        norm, activation, conv = _layers(net.head, 3)
        silu(activation)
        levels = list(_flat_levels(self, getattr(net, blocks)))
        patch = getattr(model, "patch_size", 1 if type(model).__module__ == self._HOME else 2)
        middle = _layers(net.middle, 3)
        return _Network(getattr(model, quant), net.conv1, middle, levels, norm, conv, patch)

    def nested_level(self, block: Any) -> _Level | None:
        kinds = {"Up_ResidualBlock": "upsamples", "Down_ResidualBlock": "downsamples"}
        if (name := kinds.get(type(block).__name__)) is None:
            return None
        has_only(self.own(block, type(block).__name__), f"avg_shortcut {name}")
        level, *others = _flat_levels(self, getattr(block, name))
        require(not any(map(any, others)), "a block's layers have been changed")
        return level._replace(shortcut=block.avg_shortcut)

    def residual(self, block: Any) -> tuple[Any, ...]:
        has_only(self.own(block, "ResidualBlock"), "residual shortcut")
        norm1, activation1, conv1, norm2, activation2, dropout, conv2 = _layers(block.residual, 7)
        silu(activation1)
        silu(activation2)
        no_dropout(dropout)
        return norm1, conv1, norm2, conv2, block.shortcut

    def attention(self, block: Any) -> Any:
        layers.check_comfy_attention(self.own(block, "AttentionBlock"), "norm to_qkv proj")
        return block


HOSTS: dict[str, Any] = {"diffusers": _Diffusers(), "comfyui": _ComfyUI()}
