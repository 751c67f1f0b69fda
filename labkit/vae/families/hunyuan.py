"""HunyuanVideo 1.5. It repeats the pixels at every border, and its attention spans frames."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from labkit.vae.families import layers
from labkit.vae.families.host import DiffusersHost, Host, Interface
from labkit.vae.families.stock import has_only, is_stock, no_dropout, plain, require, silu
from labkit.vae.graph.network import INPUT, Builder, Graph
from labkit.vae.graph.op import Op, Value
from labkit.vae.graph.ops import layouts
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.graph.ops.elementwise import Add, Silu
from labkit.vae.graph.ops.frames import Ends
from labkit.vae.graph.ops.product import Linear
from labkit.vae.graph.ops.resample import Rearrange

_ORDER = "thwc"


class _Level(NamedTuple):
    blocks: Sequence[Any]
    conv: Any = None  # of its resampler, if it has one
    in_time: bool = False


class _Network(NamedTuple):
    """An encoder's or a decoder's layers."""

    conv_in: Any
    middle: Sequence[Any]  # a block, attention, and a block
    levels: Sequence[_Level]
    norm_out: Any
    conv_out: Any


def decoder(host: Any, model: Any) -> Graph:
    net, graph = host.network(model, "decoder"), _Blocks(host)
    first = graph.conv(net.conv_in)
    x = graph.middle(net, layers.with_shortcut(graph, first, layouts.repeated, INPUT))
    for level in net.levels:
        x = graph.residuals(level.blocks, x)
        if level.conv is not None:
            conv, frames = graph.conv(level.conv), 1 + level.in_time
            # The shortcut is added before the channels become places, so the convolution can do it.
            x = layers.with_shortcut(graph, conv, _stretched if frames > 1 else layouts.repeated, x)
            outputs = len(conv.weight)
            x = graph.add(Rearrange(_to_places, outputs, outputs // 4 // frames, up=(frames, 2)), x)
    graph.chain(x, graph.norm(net.norm_out), Silu(), graph.conv(net.conv_out))
    return Graph(graph.nodes, first.weight.shape[1], has_time=True)


def encoder(host: Any, model: Any) -> Graph:
    net, graph = host.network(model, "encoder"), _Blocks(host)
    x = graph.add(first := graph.conv(net.conv_in), INPUT)
    for level in net.levels:
        x = graph.residuals(level.blocks, x)
        if level.conv is not None:
            conv, patch = graph.conv(level.conv), (1 + level.in_time, 2)
            outputs, inputs = conv.weight.shape[:2]
            channels = outputs * 4 * patch[0]
            shortcut = graph.add(Rearrange(_averaged, inputs, channels, down=patch), x)
            y = graph.chain(x, conv, Rearrange(_to_channels, outputs, channels, down=patch))
            x = graph.add(Add(), y, shortcut)
    x, conv = graph.middle(net, x), graph.conv(net.conv_out)
    y = graph.chain(x, graph.norm(net.norm_out), Silu())
    layers.with_shortcut(graph, conv, layouts.averaged, y, x)
    frame_step = math.prod(1 + level.in_time for level in net.levels)
    return Graph(graph.nodes, first.weight.shape[1], has_time=True, frame_step=frame_step)


class _Blocks(Builder):
    """What every host has kept of the original code."""

    def __init__(self, host: Any) -> None:
        super().__init__()
        self._host = host

    def middle(self, net: _Network, x: Value) -> Value:
        first, block, second = net.middle
        x = self.residuals([first], x)
        projections = [layers.checked(each, (1, 1, 1)) for each in self._host.attention(block)]
        normed = self.add(self.norm(block.norm), x)
        x = layers.attention(self, x, normed, *projections, across=self._host.ATTENDS_TO)
        return self.residuals([second], x)

    def residuals(self, blocks: Sequence[Any], x: Value) -> Value:
        for block in blocks:
            shortcut, y = self._host.shortcut(block), self.chain(x, self.norm(block.norm1), Silu())
            if shortcut is not None:
                x = self.add(Linear(*layers.checked(shortcut, (1, 1, 1))), x)
            first, second = self.conv(block.conv1), self.conv(block.conv2)
            x = self.add(Add(), self.chain(y, first, self.norm(block.norm2), Silu(), second), x)
        return x

    def conv(self, layer: Any) -> Conv:
        weight, bias = layers.checked(self._host.conv(layer), (3, 3, 3))
        return Conv(weight, bias, padding=1, padding_mode="replicate", ends=Ends(repeats=True))

    def norm(self, layer: Any) -> Op:
        return layers.length_norm(self._host.own(layer, "RMS_norm"))


def _to_places(patch: Tensor, op: Rearrange, is_first: bool) -> Tensor:
    """A first frame has twice the channels that it needs, and takes each place's first half."""
    if is_first:
        return layouts.to_places(patch, (1, 2), _ORDER)[: op.channels]
    return layouts.to_places(patch, op.up, _ORDER)


def _stretched(patch: Tensor, op: Rearrange, is_first: bool) -> Tensor:
    """The shortcut for that. A first frame has all its channels in the half that is taken."""
    if not is_first:
        return layouts.repeated(patch, op, is_first)
    halves = patch.view(4, 1, -1).repeat_interleave(op.channels // op.inputs // 2, 2)
    return halves.expand(-1, 2, -1).reshape(-1, 1, 1, 1)


def _to_channels(patch: Tensor, op: Rearrange, is_first: bool) -> Tensor:
    return layouts.to_channels(patch, _ORDER)


def _averaged(patch: Tensor, op: Rearrange, is_first: bool) -> Tensor:
    return layouts.means(
        _to_channels(patch[:, :1] if is_first else patch, op, is_first), op.channels
    )


class _Diffusers(DiffusersHost):
    CLASSES: ClassVar = {"AutoencoderKLHunyuanVideo15": Interface()}
    ATTENDS_TO = "past"

    def own(self, module: Any, name: str) -> Any:
        return plain(module, f"HunyuanVideo15{name}")

    def network(self, vae: Any, part: str) -> _Network:
        way = "up" if part == "decoder" else "down"
        net = self.own(getattr(vae, part), f"{part.title()}3D")
        silu(net.conv_act)
        levels = [self._level(block, way) for block in getattr(net, f"{way}_blocks")]
        middle = layers.middle(self.own(net.mid_block, "MidBlock"))
        return _Network(net.conv_in, middle, levels, net.norm_out, net.conv_out)

    def conv(self, layer: Any) -> Any:
        mode = self.own(layer, "CausalConv3d").pad_mode
        require(mode == "replicate", layers.other_padding(mode))
        require(layer.time_causal_padding == (1, 1, 1, 1, 2, 0), layers.CHANGED_CONV)
        return layer.conv

    def shortcut(self, block: Any) -> Any:
        """It checks the rest of the residual block too."""
        silu(self.own(block, "ResnetBlock").nonlinearity)
        return block.conv_shortcut

    def attention(self, block: Any) -> tuple[Any, ...]:
        return self.own(block, "AttnBlock").to_q, block.to_k, block.to_v, block.proj_out

    def _level(self, block: Any, way: str) -> _Level:
        resamplers = getattr(self.own(block, f"{way.title()}Block3D"), f"{way}samplers")
        if not resamplers:
            return _Level(block.resnets)
        require(len(resamplers) == 1, layers.CHANGED_BLOCK)
        resampler = self.own(resamplers[0], f"{way.title()}sample")
        in_time = bool(getattr(resampler, f"add_temporal_{way}sample"))
        return _Level(block.resnets, resampler.conv, in_time)


class _ComfyUI(Host):
    ATTENDS_TO = "clip"  # it has no mask, so its frames differ from diffusers'
    _HOME = "comfy.ldm.hunyuan_video.vae_refiner"
    _ENGINE = "comfy.ldm.models.autoencoder"

    def knows(self, model: Any) -> bool:
        """The same classes with GroupNorms are another VAE's."""
        return (
            is_stock(model, "AutoencodingEngine", home=self._ENGINE)
            and is_stock(model.decoder, "Decoder", home=self._HOME)
            and getattr(model.decoder, "refiner_vae", False)
        )

    def own(self, module: Any, name: str) -> Any:
        return plain(module, name, (self._HOME, layers.COMFY_LAYERS))

    def network(self, model: Any, part: str) -> _Network:
        way = "up" if part == "decoder" else "down"
        net = getattr(has_only(model, "encoder decoder regularization"), part)
        has_only(self.own(net, part.title()), f"conv_in mid {way} norm_out conv_out regul")
        if part == "encoder":
            plain(model.regularization, "EmptyRegularizer", self._ENGINE)
            samples = plain(net.regul, "DiagonalGaussianRegularizer", self._ENGINE).sample
            require(not samples, "the VAE's regularizer samples")
        middle = has_only(net.mid, "block_1 attn_1 block_2")
        blocks = middle.block_1, middle.attn_1, middle.block_2
        levels = [self._level(stage, way) for stage in getattr(net, way)]
        return _Network(net.conv_in, blocks, levels, net.norm_out, net.conv_out)

    def conv(self, layer: Any) -> Any:
        """Its caller pads for it."""
        is_older = type(layer).__name__ == "NoPadConv3d"
        return self.own(layer, "NoPadConv3d" if is_older else "CarriedConv3d").conv

    def shortcut(self, block: Any) -> Any:
        is_older = type(block).__name__ == "HunyuanRefinerResnetBlock"
        self.own(block, type(block).__name__ if is_older else "ResnetBlock")
        parts = "swish norm1 conv1 norm2 dropout conv2 nin_shortcut temb_proj"  # the last is idle
        silu(has_only(block, parts).swish)
        no_dropout(block.dropout)
        return None if block.in_channels == block.out_channels else self.conv(block.nin_shortcut)

    def attention(self, block: Any) -> tuple[Any, ...]:
        layers.check_comfy_attention(self.own(block, "AttnBlock"), "norm q k v proj_out")
        return block.q, block.k, block.v, block.proj_out

    def _level(self, stage: Any, way: str) -> _Level:
        resampler = getattr(has_only(stage, f"block {way}sample"), f"{way}sample", None)
        if resampler is None:
            return _Level(stage.block)
        has_only(self.own(resampler, "UpSmpl" if way == "up" else "DnSmpl"), "conv")
        return _Level(stage.block, resampler.conv, resampler.tus if way == "up" else resampler.tds)


HOSTS: dict[str, Any] = {"diffusers": _Diffusers(), "comfyui": _ComfyUI()}
