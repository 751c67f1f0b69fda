"""LTX-Video and LTX-2. They repeat a clip's first and last frames, and most decoders look ahead."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from labkit.errors import InputError
from labkit.vae.families import layers
from labkit.vae.families.host import DiffusersHost, Host, Interface
from labkit.vae.families.stock import (
    Unsupported,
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
from labkit.vae.graph.ops import layouts
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.graph.ops.elementwise import Add, Affine, Silu
from labkit.vae.graph.ops.frames import Delay, Ends
from labkit.vae.graph.ops.norm import LayerNorm, RmsNorm
from labkit.vae.graph.ops.product import Linear
from labkit.vae.graph.ops.resample import Patch, Rearrange

USUAL_TIMESTEP = 0.05  # which ComfyUI decodes at, and LTX-Video's own examples

_NOISE = "this decoder adds fresh noise inside its blocks"
_PADDING_MODES = ("zeros", "replicate", "reflect")


class _Step(NamedTuple):
    kind: str  # "residual", "upsample", "downsample" or "conv"
    layer: Any
    embedder: Any = None  # of the timestep, for a residual block


class _Network(NamedTuple):
    """An encoder's or a decoder's layers."""

    conv_in: Any
    steps: list[_Step]
    norm_out: Any
    conv_out: Any
    patch: int  # so many pixels a side are one pixel's channels
    is_causal: bool
    # Of a decoder that takes a timestep: its multiplier, and the last norm's embedder and table.
    conditioning: tuple[Tensor, Any, Tensor] | None = None
    timestep: float | None = None  # if the host chooses it
    statistics: tuple[Tensor, Tensor] | None = (
        None  # deviations and means, if the host applies them
    )


def decoder(host: Any, model: Any, temb: Any = None, causal: Any = None) -> Graph:
    net = host.network(model, "decoder")
    graph, x, last = _Blocks(host, is_causal=bool(causal or net.is_causal)), INPUT, None
    if net.conditioning is not None:
        multiplier, embedder, table = net.conditioning
        graph.timestep = _scaled(temb if net.timestep is None else net.timestep, multiplier)
        (last,) = graph.modulations(embedder, table)
    if net.statistics is not None:
        x = graph.add(Affine(*net.statistics), x)
    x = graph.body(net, first := graph.conv(net.conv_in), x)
    conv = graph.conv(net.conv_out)
    x = graph.chain(x, graph.norm(net.norm_out, conv, last), Silu(), conv)
    graph.add(layouts.unpatchify(net.patch, len(conv.weight)), x)
    is_derived = net.conditioning is not None
    return Graph(graph.nodes, first.weight.shape[1], has_time=True, is_derived=is_derived)


def encoder(host: Any, model: Any, causal: Any = None) -> Graph:
    net, graph = host.network(model, "encoder"), _Blocks(host, is_causal=True)
    require(causal or net.is_causal, "the encoder is not causal")
    first, conv = graph.conv(net.conv_in), graph.conv(net.conv_out)
    colours, channels = first.weight.shape[1] // net.patch**2, len(conv.weight) - 1
    x = graph.body(net, first, graph.add(layouts.patchify(net.patch, colours), INPUT))
    x = graph.chain(x, graph.norm(net.norm_out, conv), Silu())
    if net.statistics is None:
        graph.chain(x, conv, Rearrange(_with_shared_variance, channels + 1, 2 * channels))
    else:
        conv.weight, conv.bias = conv.weight[:-1], None if conv.bias is None else conv.bias[:-1]
        deviations, means = net.statistics
        graph.chain(x, conv, Affine(deviations, means, is_inverse=True))
    return Graph(graph.nodes, colours, has_time=True, frame_step=graph.frame_step)


def takes_timestep(vae: Any) -> bool:
    """For any of diffusers' VAEs."""
    return getattr(getattr(vae, "decoder", None), "timestep_scale_multiplier", None) is not None


class _Blocks(Builder):
    """What every host has kept of the original code."""

    timestep: Tensor | None = None
    frame_step = 1  # the frames that the steps so far make one of

    def __init__(self, host: Any, *, is_causal: bool) -> None:
        super().__init__()
        self._host, self._ends = host, Ends(repeats=True, ahead=0 if is_causal else 1)
        self._embeddings: dict[Any, Tensor] = {}

    def body(self, net: _Network, first: Conv, x: Value) -> Value:
        x = self.add(first, x)
        for kind, layer, embedder in net.steps:
            if kind == "residual":
                x = self._residual(layer, embedder, x)
            elif kind == "conv":
                x = self.add(conv := self.conv(layer, may_stride=True), x)
                self.frame_step *= conv.time_stride
            else:
                x = (self._upsample if kind == "upsample" else self._downsample)(layer, x)
        return x

    def conv(self, layer: Any, *, may_stride: bool = False) -> Conv:
        conv = self._host.conv(layer, is_causal=not self._ends.ahead)
        frames, side = _patch(conv.stride) if may_stride else (1, 1)
        weight, bias = layers.checked(conv, (3, 3, 3), (frames, side, side), (0, 1, 1))
        require(conv.padding_mode in _PADDING_MODES, layers.other_padding(conv.padding_mode))
        return Conv(
            weight, bias, padding=1, stride=side, time_stride=frames,
            padding_mode=conv.padding_mode, ends=self._ends,
        )  # fmt: skip

    def norm(self, layer: Any, reader: Conv, modulation: Tensor | None = None) -> Op:
        channels, eps = reader.weight.shape[1], self._host.norm_eps(layer)
        shift, gain = (None, None) if modulation is None else modulation
        return RmsNorm(channels, gain, channels**0.5, eps * channels, shift)

    @torch.no_grad()
    def modulations(self, embedder: Any, table: Tensor) -> Tensor:
        """A shift and a gain for each of the table's norms, by the host's own embedder."""
        assert self.timestep is not None
        if embedder not in self._embeddings:
            self._embeddings[embedder] = embedder(self.timestep, None, None, 1, table.dtype)
        embedding = self._embeddings[embedder].to(table).view_as(table)
        pairs = (embedding + table).unflatten(0, (-1, 2))
        pairs[:, 1] += 1
        return pairs

    def _residual(self, block: Any, embedder: Any, x: Value) -> Value:
        activation, shortcut, is_modulated = self._host.residual(block)
        silu(activation)
        no_dropout(block.dropout)
        modulations: Any = None, None
        if is_modulated:
            require(embedder is not None, "a block takes a timestep that nothing embeds for it")
            modulations = self.modulations(embedder, parameter(block, "scale_shift_table"))
        first, second = self.conv(block.conv1), self.conv(block.conv2)
        y = self.chain(x, self.norm(block.norm1, first, modulations[0]), Silu())
        if shortcut is not None:
            norm, linear = shortcut
            x = self.add(LayerNorm(*parameters(plain(norm, "LayerNorm")), norm.eps), x)
            x = self.add(Linear(*layers.checked(linear, (1, 1, 1))), x)
        x = self._delayed(x, 2)
        y = self.chain(y, first, self.norm(block.norm2, second, modulations[1]), Silu(), second)
        return self.add(Add(), y, x)

    def _upsample(self, block: Any, x: Value) -> Value:
        """The shortcut is added before the channels become places, so the convolution can do it."""
        conv, patch = self.conv(block.conv), _patch(block.stride)
        outputs, inputs = conv.weight.shape[:2]
        if block.residual:
            shortcut = self.add(Rearrange(_tiled, inputs, outputs), self._delayed(x, 1))
            x = self.add(Add(), self.add(conv, x), shortcut)
        else:
            x = self.add(conv, x)
        channels = outputs // math.prod(block.stride)
        return self.add(Rearrange(layouts.repeated, outputs, channels, up=patch), x)

    def _downsample(self, block: Any, x: Value) -> Value:
        conv, patch = self.conv(block.conv), _patch(block.stride)
        outputs, inputs = conv.weight.shape[:2]
        channels = outputs * math.prod(block.stride)
        self.frame_step *= patch[0]
        shortcut = self.add(Rearrange(layouts.averaged, inputs, channels, down=patch), x)
        y = self.chain(x, conv, Rearrange(layouts.averaged, outputs, channels, down=patch))
        return self.add(Add(), y, shortcut)

    def _delayed(self, x: Value, convolutions: int) -> Value:
        return self.add(Delay(convolutions), x) if self._ends.ahead else x


def _scaled(timestep: Any, multiplier: Tensor) -> Tensor:
    """As one number in a tensor, rounded as the host would round it."""
    if timestep is None:
        raise InputError(f"this VAE's decoder takes a timestep, such as temb={USUAL_TIMESTEP}")
    if isinstance(timestep, Tensor):
        wants_gradient = timestep.requires_grad and torch.is_grad_enabled()
        require(not wants_gradient, "the timestep requires gradients")
        timestep, others = timestep.flatten()[:1], timestep.flatten()[1:]
        require(not len(others) or (others == timestep).all(), "the items have different timesteps")
        timestep = timestep.detach().to(multiplier.device)
    return (timestep * multiplier.detach()).flatten()


def _patch(stride: Any) -> Patch:
    frames, side, across = stride
    require(side == across and {frames, side} <= {1, 2}, layers.CHANGED_CONV)
    return frames, side


def _tiled(patch: Tensor, op: Rearrange, is_first: bool) -> Tensor:
    return patch.repeat(op.channels // op.inputs, 1, 1, 1)


def _with_shared_variance(patch: Tensor, op: Rearrange, is_first: bool) -> Tensor:
    return torch.cat([patch[:-1], patch[-1:].expand_as(patch[:-1])])


class _Diffusers(DiffusersHost):
    CLASSES: ClassVar = {
        "AutoencoderKLLTXVideo": Interface(("z", "temb", "return_dict")),
        "AutoencoderKLLTX2Video": Interface(
            ("z", "temb", "causal", "return_dict"), ("x", "causal", "return_dict")
        ),
    }

    def network(self, vae: Any, part: str) -> _Network:
        net = self._own(getattr(vae, part), f"{part.title()}3d")
        require(net.patch_size_t == 1, "the VAE's patches span several frames")
        silu(net.conv_act)
        middle, conditioning = list(self._residuals(self._own(net.mid_block, "MidBlock3d"))), None
        if part == "encoder":
            steps = [*(step for block in net.down_blocks for step in self._down(block)), *middle]
        else:
            steps = [*middle, *(step for block in net.up_blocks for step in self._up(block))]
            if takes_timestep(vae):
                multiplier = parameter(net, "timestep_scale_multiplier")
                conditioning = multiplier, net.time_embedder, parameter(net, "scale_shift_table")
        is_causal = (net if hasattr(net, "is_causal") else net.conv_in).is_causal
        return _Network(
            net.conv_in, steps, net.norm_out, net.conv_out, net.patch_size, is_causal, conditioning
        )

    def conv(self, layer: Any, *, is_causal: bool) -> Any:
        """In LTX-Video each layer knows whether it is causal, and in LTX-2 its caller."""
        is_alike = getattr(self._own(layer, "CausalConv3d"), "is_causal", is_causal) == is_causal
        require(is_alike, "only some of the convolutions are causal")
        require(layer.kernel_size == (3, 3, 3), layers.CHANGED_CONV)
        return layer.conv

    def norm_eps(self, layer: Any) -> float:
        if is_stock(layer, "PerChannelRMSNorm"):
            require(plain(layer, "PerChannelRMSNorm").channel_dim == 1, layers.NOT_OVER_CHANNELS)
        else:
            require(plain(layer, "RMSNorm").weight is None, "an RMS norm has a weight")
        return layer.eps

    def residual(self, block: Any) -> tuple[Any, Any, bool]:
        """Its activation, its shortcut's two layers if any, and whether it takes a timestep."""
        self._own(block, "ResnetBlock3d")
        require(block.per_channel_scale1 is block.per_channel_scale2 is None, _NOISE)
        linear = block.conv_shortcut
        if is_stock(linear, "LTXVideoCausalConv3d"):
            linear = self._own(linear, "CausalConv3d").conv
        shortcut = None if linear is block.norm3 is None else (block.norm3, linear)
        return block.nonlinearity, shortcut, block.scale_shift_table is not None

    def _residuals(self, block: Any) -> Iterator[_Step]:
        embedder = getattr(block, "time_embedder", None)
        return (_Step("residual", each, embedder) for each in block.resnets)

    def _up(self, block: Any) -> Iterator[_Step]:
        if self._own(block, "UpBlock3d").conv_in is not None:
            yield _Step("residual", block.conv_in)
        for layer in block.upsamplers or ():
            yield _Step("upsample", self._own(layer, "Upsampler3d"))
        yield from self._residuals(block)

    def _down(self, block: Any) -> Iterator[_Step]:
        is_095 = is_stock(block, "LTXVideo095DownBlock3D")
        yield from self._residuals(self._own(block, "095DownBlock3D" if is_095 else "DownBlock3D"))
        for layer in block.downsamplers or ():
            if type(layer).__name__.endswith("CausalConv3d"):
                yield _Step("conv", layer)
            else:
                yield _Step("downsample", self._own(layer, "Downsampler3d"))
        if getattr(block, "conv_out", None) is not None:
            yield _Step("residual", block.conv_out)

    def _own(self, module: Any, name: str) -> Any:
        prefix = "LTX2Video" if type(module).__name__.startswith("LTX2") else "LTXVideo"
        return plain(module, prefix + name)


class _ComfyUI(Host):
    GIVES_MOMENTS = False
    _HOME = "comfy.ldm.lightricks.vae."
    _KINDS: ClassVar = {
        "ResnetBlock3D": "residual",
        "DepthToSpaceUpsample": "upsample",
        "SpaceToDepthDownsample": "downsample",
        "CausalConv3d": "conv",
    }

    def knows(self, model: Any) -> bool:
        return is_stock(model, "VideoVAE", home=self._HOME)

    def network(self, model: Any, part: str) -> _Network:
        blocks = "up_blocks" if part == "decoder" else "down_blocks"
        net = getattr(has_only(model, "encoder decoder per_channel_statistics"), part)
        parts = f"conv_in {blocks} conv_norm_out conv_act conv_out last_time_embedder"
        silu(has_only(self._own(net, part.title()), parts).conv_act)
        require(
            part == "decoder" or net.latent_log_var in ("uniform", "constant"),
            "the encoder does not end in a single log-variance",
        )
        conditioning = None
        if getattr(net, "timestep_conditioning", False):
            # The embedders run where ComfyUI runs them, though their weights may lie on the host.
            # On a CPU, its layers would not wait for those that they fetch from the GPU.
            multiplier = parameter(net, "timestep_scale_multiplier").to(model.device)
            table = parameter(net, "last_scale_shift_table")
            conditioning = multiplier, net.last_time_embedder, table
        statistics = self._own(model.per_channel_statistics, "processor")
        return _Network(
            net.conv_in,
            [step for block in getattr(net, blocks) for step in self._steps(block)],
            net.conv_norm_out,
            net.conv_out,
            net.patch_size,
            getattr(net, "causal", True),
            conditioning,
            getattr(model, "decode_timestep", USUAL_TIMESTEP),
            (parameter(statistics, "std-of-means"), parameter(statistics, "mean-of-means")),
        )

    def conv(self, layer: Any, *, is_causal: bool) -> Any:
        require(self._own(layer, "CausalConv3d").time_kernel_size == 3, layers.CHANGED_CONV)
        return layer.conv

    def norm_eps(self, layer: Any) -> float:
        require(self._own(layer, "PixelNorm").dim == 1, layers.NOT_OVER_CHANNELS)
        return layer.eps

    def residual(self, block: Any) -> tuple[Any, Any, bool]:
        parts = "norm1 non_linearity conv1 norm2 dropout conv2 conv_shortcut norm3"
        require(not has_only(self._own(block, "ResnetBlock3D"), parts).inject_noise, _NOISE)
        shortcut = None
        if not (layers.is_identity(block.norm3) and layers.is_identity(block.conv_shortcut)):
            shortcut = self._own(block.norm3, "LayerNorm").norm, block.conv_shortcut
        return block.non_linearity, shortcut, block.timestep_conditioning

    def _steps(self, block: Any) -> list[_Step]:
        name = type(block).__name__
        if name == "UNetMidBlock3D":
            has_only(self._own(block, name), "time_embedder res_blocks")
            embedder = block.time_embedder if block.timestep_conditioning else None
            return [_Step("residual", each, embedder) for each in block.res_blocks]
        if name not in self._KINDS:
            raise Unsupported(f"the VAE has the unknown block {name}")
        return [_Step(self._KINDS[name], self._own(block, name))]

    def _own(self, module: Any, name: str) -> Any:
        return plain(module, name, self._HOME)


HOSTS: dict[str, Any] = {"diffusers": _Diffusers(), "comfyui": _ComfyUI()}
