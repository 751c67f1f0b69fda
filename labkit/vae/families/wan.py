"""Wan 2.1, Wan 2.2 and Qwen-Image, which are causal; and Qwen-Image 2.1, a Wan 2.2 in 2-D."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.ops.rearrange import ZERO
from labkit.vae.families import layers
from labkit.vae.families.host import DiffusersHost, Host, Interface
from labkit.vae.families.stock import has_only, is_stock, no_dropout, plain, require, silu, weights
from labkit.vae.graph.network import INPUT, Builder, Graph
from labkit.vae.graph.op import Op, Value
from labkit.vae.graph.ops import layouts
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.graph.ops.elementwise import Add, Clamp, Silu
from labkit.vae.graph.ops.frames import DepthToTime
from labkit.vae.graph.ops.product import Linear
from labkit.vae.graph.ops.resample import Nearest, Rearrange

_FRAME_STEP = 4  # both hosts encode a clip's first frame, and then so many at a time
_UNLIKE_ITS_LEVEL = "a level's shortcut has other factors than the level"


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
    has_time: bool = True  # whether the host's tensors have that axis


def decoder(host: Any, model: Any) -> Graph:
    net = host.network(model, "decoder")
    graph = _Blocks(host, net)
    x = graph.chain(INPUT, graph.conv(net.quant, taps=1, size=1), graph.conv(net.conv_in))
    x = graph.middle(net, x)
    for level in net.levels:
        y, frames = graph.residuals(level.blocks, x), 0
        if level.resampler is not None:
            y, frames = graph.upsample(level.resampler, y)
        if (skip := level.shortcut) is not None:
            is_alike = (host.own(skip, "DupUp3D").factor_t, skip.factor_s) == (frames, 2)
            require(is_alike, _UNLIKE_ITS_LEVEL)
            is_still = frames > 1 and graph.is_2d
            layout, patch = (_later_frame, (1, 2)) if is_still else (layouts.repeated, (frames, 2))
            shortcut = Rearrange(layout, skip.in_channels, skip.out_channels, up=patch)
            y = graph.add(Add(), y, graph.add(shortcut, x))
        x = y
    conv = graph.conv(net.conv_out)
    x = graph.chain(x, graph.norm(net.norm_out), Silu(), conv, Clamp(-1, 1))
    if net.patch > 1:
        graph.add(layouts.unpatchify(net.patch, len(conv.weight)), x)
    return Graph(graph.nodes, net.quant.weight.shape[1], has_time=net.has_time)


def encoder(host: Any, model: Any) -> Graph:
    net = host.network(model, "encoder")
    graph = _Blocks(host, net)
    first = graph.conv(net.conv_in)
    colours = first.weight.shape[1] // net.patch**2
    x = graph.add(layouts.patchify(net.patch, colours), INPUT) if net.patch > 1 else INPUT
    x, stretch = graph.add(first, x), 1
    for level in net.levels:
        if (skip := level.shortcut) is not None:  # first, so that the blocks may overwrite x
            factors = host.own(skip, "AvgDown3D").factor_t, skip.factor_s
            layout = _after_zeros if skip.factor_t > 1 else layouts.averaged
            patch = (1, skip.factor_s) if graph.is_2d else factors
            mean = graph.add(Rearrange(layout, skip.in_channels, skip.out_channels, down=patch), x)
        x, frames, side = graph.residuals(level.blocks, x), 1, 1
        if level.resampler is not None:
            (x, frames), side = graph.downsample(level.resampler, x), 2
        if skip is not None:
            require(factors == (frames, side), _UNLIKE_ITS_LEVEL)
            x = graph.add(Add(), x, mean)
        stretch *= frames
    require(
        graph.is_2d or _FRAME_STEP % stretch == 0,
        "the encoder takes more frames to one than its host gives it",
    )
    x = graph.chain(
        graph.middle(net, x), graph.norm(net.norm_out), Silu(), graph.conv(net.conv_out)
    )
    graph.add(graph.conv(net.quant, taps=1, size=1), x)
    frame_step = 1 if graph.is_2d else _FRAME_STEP
    return Graph(graph.nodes, colours, has_time=net.has_time, frame_step=frame_step)


def _later_frame(patch: Tensor, op: Rearrange, is_first: bool) -> Tensor:
    """Of the two frames that the shortcut would make of an image."""
    channels = patch.repeat_interleave(8 * op.channels // op.inputs, 0)
    return layouts.to_places(channels, (2, 2))[:, 1:]


def _after_zeros(patch: Tensor, op: Rearrange, is_first: bool) -> Tensor:
    """An image, or a clip's first frame, is averaged with a frame of zeros before it."""
    if is_first or op.down[0] == 1:
        patch = torch.cat([torch.full_like(patch[:, :1], ZERO), patch[:, :1]], 1)
    return layouts.averaged(patch, op, is_first)


class _Blocks(Builder):
    """What every host has kept of the original code.

    A network that `is_2d` treats an image as a clip's first frame, and has no filters over time.
    """

    def __init__(self, host: Any, net: _Network) -> None:
        super().__init__()
        self._host, self.is_2d = host, _is_2d(host.own(net.conv_in, "CausalConv3d"))

    def middle(self, net: _Network, x: Value) -> Value:
        first, block, second = net.middle
        x = self.residuals([first], x)
        weight, bias = layers.pointwise(self._host.attention(block).to_qkv)
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        projections = *zip(weight.chunk(3), biases, strict=True), layers.pointwise(block.proj)
        x = layers.attention(self, x, self.add(self.norm(block.norm), x), *projections)
        return self.residuals([second], x)

    def residuals(self, blocks: Sequence[Any], x: Value) -> Value:
        for norm1, conv1, norm2, conv2, shortcut in map(self._host.residual, blocks):
            y = self.chain(x, self.norm(norm1), Silu())
            if not layers.is_identity(shortcut):
                conv = self.conv(shortcut, taps=1, size=1)
                x = self.add(Linear(conv.weight, conv.bias), x)
            y = self.chain(y, self.conv(conv1), self.norm(norm2), Silu(), self.conv(conv2))
            x = self.add(Add(), y, x)
        return x

    def upsample(self, block: Any, x: Value) -> tuple[Value, int]:
        """Also gives its factor in time."""
        first, conv = self._resampler(block, "upsample")
        layers.check_nearest(self._host.own(first, "Upsample"))
        if (in_time := block.mode == "upsample3d") and not self.is_2d:
            x = self.chain(x, self.conv(block.time_conv, size=1, skips=True), DepthToTime(2))
        return self.chain(x, Nearest(), layers.zero_padded(conv)), 1 + in_time

    def downsample(self, block: Any, x: Value) -> tuple[Value, int]:
        first, conv = self._resampler(block, "downsample")
        is_plain = plain(first, "ZeroPad2d").padding == (0, 1, 0, 1) and not first.value
        require(is_plain, "a downsampler's padding has been changed")
        x = layers.downsample(self, conv, x)
        if (in_time := block.mode == "downsample3d") and not self.is_2d:
            x = self.add(self.conv(block.time_conv, size=1, stride=2, skips=True), x)
        return x, 1 + in_time

    def conv(
        self, layer: Any, taps: int = 3, size: int = 3, stride: int = 1, *, skips: bool = False
    ) -> Conv:
        weight, bias = weights(self._host.own(layer, "CausalConv3d"))
        require(layer.padding_mode == "zeros", layers.other_padding(layer.padding_mode))
        taps, axes = 1 if self.is_2d else taps, weight.ndim - 2
        halo, past = size // 2, taps - 1 if stride == 1 else 0  # with a stride, its caller pads
        own_padding = layer._padding if isinstance(layer._padding, int) else tuple(layer._padding)
        require(
            weight.shape[2:] == (taps, size, size)[-axes:]
            # The layer pads all sides itself, or in newer ComfyUI only the past.
            and (own_padding, layer.padding)
            in (((*[halo] * 4, past, 0)[: 2 * axes], (0,) * axes), (past, (0, halo, halo)))
            and layer.stride == (stride, 1, 1)[-axes:]
            and set(layer.dilation) == {1}
            and layer.groups == 1,
            layers.CHANGED_CONV,
        )
        return Conv(weight, bias, padding=halo, time_stride=stride, skips_first_frame=skips)

    def norm(self, layer: Any) -> Op:
        return layers.length_norm(self._host.own(layer, "RMS_norm"))

    def _resampler(self, block: Any, kind: str) -> list[Any]:
        has_only(self._host.own(block, "Resample"), "resample time_conv")
        require(block.mode in (f"{kind}2d", f"{kind}3d"), f"a level ends in {block.mode}")
        return _layers(block.resample, 2)


def _is_2d(conv: Any) -> bool:
    return conv.kernel_size[:-2] in ((), (1,))


def _layers(sequence: Any, count: int) -> list[Any]:
    require(len(plain(sequence, "Sequential")) == count, layers.CHANGED_BLOCK)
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


class _Diffusers(DiffusersHost):
    CLASSES = dict.fromkeys(
        ("AutoencoderKLWan", "AutoencoderKLQwenImage", "AutoencoderKLQwenImage21"),
        Interface(tiles_patches=True),
    )

    def own(self, module: Any, name: str) -> Any:
        """The families' classes differ only in how their names begin."""
        found = type(module).__name__
        prefix = next((each for each in ("QwenImage21", "QwenImage") if found.startswith(each)), "")
        return plain(module, (prefix or ("" if name in ("DupUp3D", "AvgDown3D") else "Wan")) + name)

    def network(self, vae: Any, part: str) -> _Network:
        net = self.own(getattr(vae, part), f"{part.title()}3d")
        silu(net.nonlinearity)
        return _Network(
            vae.post_quant_conv if part == "decoder" else vae.quant_conv,
            net.conv_in,
            layers.middle(self.own(net.mid_block, "MidBlock")),
            list(_flat_levels(self, net.up_blocks if part == "decoder" else net.down_blocks)),
            net.norm_out,
            net.conv_out,
            vae.config.get("patch_size") or 1,
        )

    def nested_level(self, block: Any) -> _Level | None:
        if type(block).__name__.endswith("ResidualDownBlock"):
            self.own(block, "ResidualDownBlock")
            return _Level(block.resnets, block.downsampler, block.avg_shortcut)
        if type(block).__name__.endswith("ResidualUpBlock"):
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


class _ComfyUI(Host):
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
        parts = getattr(model, quant), net.conv1, _layers(net.middle, 3), levels, norm, conv
        return _Network(*parts, patch, not _is_2d(self.own(net.conv1, "CausalConv3d")))

    def nested_level(self, block: Any) -> _Level | None:
        kinds = {"Up_ResidualBlock": "upsamples", "Down_ResidualBlock": "downsamples"}
        if (name := kinds.get(type(block).__name__)) is None:
            return None
        has_only(self.own(block, type(block).__name__), f"avg_shortcut {name}")
        level, *others = _flat_levels(self, getattr(block, name))
        require(not any(map(any, others)), layers.CHANGED_BLOCK)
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
