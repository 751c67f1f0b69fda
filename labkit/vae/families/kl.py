"""The image VAEs with GroupNorm: SD 1.5, SDXL, SD3, Flux.1 and Flux.2."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from labkit.vae.families import layers
from labkit.vae.families.host import DiffusersHost, Host, Interface
from labkit.vae.families.stock import (
    has_only,
    is_stock,
    no_dropout,
    parameters,
    plain,
    require,
    silu,
)
from labkit.vae.graph.network import INPUT, Builder, Graph
from labkit.vae.graph.op import Value
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.graph.ops.elementwise import Add, Silu
from labkit.vae.graph.ops.product import Linear
from labkit.vae.graph.ops.resample import Nearest

_NOT_STRIDED = "a downsampler is not a convolution with stride 2"


class _Network(NamedTuple):
    """An encoder's or a decoder's layers."""

    quant: Any  # the 1×1 convolution next to the latent, if there is one
    conv_in: Any
    middle: Sequence[tuple[Any, Any]]  # each block, after the attention before it if any
    levels: Sequence[tuple[Sequence[Any], Any]]  # blocks, and the resampler's convolution if any
    norm_out: Any
    conv_out: Any


def decoder(host: Any, model: Any) -> Graph:
    net, graph, x = host.decoder(model), Builder(), INPUT
    if net.quant is not None:
        x = graph.add(Conv(*layers.pointwise(net.quant)), x)
    x = _middle(graph, host, net, layers.conv2d(graph, net.conv_in, x))
    for blocks, upsampler in net.levels:
        for block in blocks:
            x = _residual(graph, host, block, x)
        if upsampler is not None:
            x = layers.conv2d(graph, upsampler, graph.add(Nearest(), x))
    layers.conv2d(graph, net.conv_out, _activated(graph, net.norm_out, x)[1])
    return Graph(graph.nodes, (net.quant or net.conv_in).weight.shape[1])


def encoder(host: Any, model: Any) -> Graph:
    net, graph = host.encoder(model), Builder()
    x = layers.conv2d(graph, net.conv_in, INPUT)
    for blocks, downsampler in net.levels:
        for block in blocks:
            x = _residual(graph, host, block, x)
        if downsampler is not None:
            x = layers.downsample(graph, downsampler, x)
    x = _middle(graph, host, net, x)
    x = layers.conv2d(graph, net.conv_out, _activated(graph, net.norm_out, x)[1])
    if net.quant is not None:
        graph.add(Conv(*layers.pointwise(net.quant)), x)
    return Graph(graph.nodes, net.conv_in.weight.shape[1])


def _middle(graph: Builder, host: Any, net: _Network, x: Value) -> Value:
    for attention, block in net.middle:
        if attention is not None:
            norm, *projections = host.attention(attention)
            x = layers.attention(graph, *layers.group_norm(graph, norm, x), *projections)
        x = _residual(graph, host, block, x)
    return x


def _residual(graph: Builder, host: Any, block: Any, x: Value) -> Value:
    shortcut = host.shortcut(block)
    x, y = _activated(graph, block.norm1, x)
    if shortcut is not None:
        x = graph.add(Linear(*layers.pointwise(shortcut)), x)
    _, y = _activated(graph, block.norm2, layers.conv2d(graph, block.conv1, y))
    return graph.add(Add(), layers.conv2d(graph, block.conv2, y), x)


def _activated(graph: Builder, norm: Any, x: Value) -> tuple[Value, Value]:
    x, normed = layers.group_norm(graph, norm, x)
    return x, graph.add(Silu(), normed)


class _Diffusers(DiffusersHost):
    CLASSES = dict.fromkeys(
        ("AutoencoderKL", "AutoencoderKLFlux2"),
        Interface(("z", "return_dict", "generator"), takes_only_images=True),
    )
    # Fusing copies to_q, to_k and to_v into a layer of its own, so that processor is not listed.
    _PROCESSORS = ("AttnProcessor", "AttnProcessor2_0")

    def decoder(self, vae: Any) -> _Network:
        net = plain(vae.decoder, "Decoder")
        levels = [
            (plain(level, "UpDecoderBlock2D").resnets, self._upsampler(level.upsamplers))
            for level in net.up_blocks
        ]
        return self._network(net, vae.post_quant_conv, levels)

    def encoder(self, vae: Any) -> _Network:
        net = plain(vae.encoder, "Encoder")
        levels = [
            (plain(level, "DownEncoderBlock2D").resnets, self._downsampler(level.downsamplers))
            for level in net.down_blocks
        ]
        return self._network(net, vae.quant_conv, levels)

    def shortcut(self, block: Any) -> Any:
        """It checks the rest of the residual block too."""
        silu(plain(block, "ResnetBlock2D").nonlinearity)
        no_dropout(block.dropout)
        require(
            block.output_scale_factor == 1
            and block.time_embedding_norm != "scale_shift"
            and block.upsample is block.downsample is block.time_emb_proj is None,
            "a residual block scales, resamples or takes a time embedding",
        )
        return block.conv_shortcut

    def attention(self, block: Any) -> list[Any]:
        """Its norm, and its four projections."""
        processor = plain(block, "Attention").processor
        require(
            is_stock(processor, *self._PROCESSORS), f"attention runs {type(processor).__name__}"
        )
        no_dropout(block.to_out[1])
        linears = block.to_q, block.to_k, block.to_v, block.to_out[0]
        projections = [parameters(plain(layer, "Linear")) for layer in linears]
        require(
            block.heads == 1
            and block.scale == len(projections[0][0]) ** -0.5
            and block.residual_connection
            and block.rescale_output_factor == 1
            and block.spatial_norm is block.norm_q is block.norm_k is None,
            "attention is not a single plain head with a residual",
        )
        return [block.group_norm, *projections]

    def _network(self, net: Any, quant: Any, levels: list[Any]) -> _Network:
        middle = plain(net.mid_block, "UNetMidBlock2D")
        silu(net.conv_act)
        blocks = list(zip([None, *middle.attentions], middle.resnets, strict=False))
        return _Network(quant, net.conv_in, blocks, levels, net.conv_norm_out, net.conv_out)

    def _upsampler(self, blocks: Any) -> Any:
        if not blocks:
            return None
        block = plain(blocks[0], "Upsample2D")
        is_nearest = block.interpolate and not block.use_conv_transpose and block.norm is None
        is_plain = len(blocks) == 1 and block.use_conv and block.name == "conv"
        require(is_nearest and is_plain, layers.NOT_NEAREST)
        return block.conv

    def _downsampler(self, blocks: Any) -> Any:
        if not blocks:
            return None
        block = plain(blocks[0], "Downsample2D")
        is_plain = len(blocks) == 1 and block.use_conv and block.norm is None
        require(is_plain and block.padding == 0, _NOT_STRIDED)
        return block.conv


class _ComfyUI(Host):
    _ENGINES = ("AutoencoderKL", "AutoencodingEngineLegacy", "AutoencodingEngine")
    _HOME = "comfy.ldm.models.autoencoder"

    def knows(self, model: Any) -> bool:
        """Hunyuan and others share the outer class, and some the decoder's too."""
        return (
            is_stock(model, *self._ENGINES, home=self._HOME)
            and is_stock(model.decoder, "Decoder", home=layers.COMFY_LAYERS)
            and hasattr(model.decoder.conv_in, "weight")
        )

    def decoder(self, model: Any) -> _Network:
        net = self._own(model.decoder, "Decoder", "conv_in mid up norm_out conv_out")
        require(
            not (net.tanh_out or getattr(net, "give_pre_end", False)),
            "the decoder ends in tanh, or before its last layers",
        )
        levels = []
        for index, level in enumerate(net.up):  # the finest is stored first
            blocks = self._blocks(level, "upsample", net.num_res_blocks + 1)
            if index:
                block = self._own(level.upsample, "Upsample", "conv")
                require(block.with_conv and block.scale_factor == 2, layers.NOT_NEAREST)
            levels.append((blocks, block.conv if index else None))
        return self._network(model, net, "post_quant_conv", levels[::-1])

    def encoder(self, model: Any) -> _Network:
        net = self._own(model.encoder, "Encoder", "conv_in down mid norm_out conv_out")
        regularizer = plain(model.regularization, "DiagonalGaussianRegularizer", self._HOME)
        require(not regularizer.sample, "the VAE's regularizer samples")
        levels = []
        for index, level in enumerate(net.down, 1):
            blocks = self._blocks(level, "downsample", net.num_res_blocks)
            if is_inner := index < len(net.down):
                require(self._own(level.downsample, "Downsample", "conv").with_conv, _NOT_STRIDED)
            levels.append((blocks, level.downsample.conv if is_inner else None))
        return self._network(model, net, "quant_conv", levels)

    def shortcut(self, block: Any) -> Any:
        self._own(block, "ResnetBlock", "swish norm1 conv1 norm2 dropout conv2 nin_shortcut")
        silu(block.swish)
        no_dropout(block.dropout)
        return None if block.in_channels == block.out_channels else block.nin_shortcut

    def attention(self, block: Any) -> list[Any]:
        layers.check_comfy_attention(
            plain(block, "AttnBlock", layers.COMFY_LAYERS), "norm q k v proj_out"
        )
        return [block.norm, *map(layers.pointwise, (block.q, block.k, block.v, block.proj_out))]

    def _network(self, model: Any, net: Any, quant: str, levels: list[Any]) -> _Network:
        has_only(model, "encoder decoder regularization quant_conv post_quant_conv bn")
        if (bn := getattr(model, "bn", None)) is not None:  # which the nodes apply
            is_usual = list(model.ps) == [2, 2] and model.bn_eps == bn.eps and not bn.affine
            require(is_usual, "the latent's patches or their norm have been changed")
        require(len(levels) == net.num_resolutions, "the network's levels have been changed")
        middle = has_only(net.mid, "block_1 attn_1 block_2")
        blocks = (None, middle.block_1), (middle.attn_1, middle.block_2)
        conv = None if type(model).__name__ == "AutoencodingEngine" else getattr(model, quant)
        return _Network(conv, net.conv_in, blocks, levels, net.norm_out, net.conv_out)

    def _blocks(self, level: Any, resampler: str, count: int) -> Any:
        require(
            len(has_only(level, f"block attn {resampler}").block) == count and not len(level.attn),
            "a level has attention, or its blocks have been changed",
        )
        return level.block

    def _own(self, module: Any, name: str, parts: str) -> Any:
        return has_only(plain(module, name, layers.COMFY_LAYERS), parts)


HOSTS: dict[str, Any] = {"diffusers": _Diffusers(), "comfyui": _ComfyUI()}
