"""DC-AE, Sana's autoencoder. Only diffusers has it."""

from typing import Any, ClassVar

from labkit.vae.families import layers
from labkit.vae.families.host import DiffusersHost, Interface
from labkit.vae.families.stock import (
    Unsupported,
    is_stock,
    parameter,
    plain,
    require,
    silu,
    weights,
)
from labkit.vae.graph.network import INPUT, Builder, Graph, summary_of
from labkit.vae.graph.op import Op, Value
from labkit.vae.graph.ops import layouts
from labkit.vae.graph.ops.attention import AttendLinearly, Projections, SumKeys
from labkit.vae.graph.ops.elementwise import Add, Silu
from labkit.vae.graph.ops.grouped import Depthwise, GroupedLinear
from labkit.vae.graph.ops.norm import BatchNorm, RmsNorm
from labkit.vae.graph.ops.product import Linear
from labkit.vae.graph.ops.resample import Nearest, Rearrange

_HOME = "diffusers.models.autoencoders.autoencoder_dc"


def decoder(host: Any, model: Any) -> Graph:
    net, graph = plain(model.decoder, "Decoder", _HOME), Builder()
    first = layers.zero_padded(net.conv_in)
    x = layers.with_shortcut(graph, first, layouts.repeated if net.in_shortcut else None, INPUT)
    for level in reversed(net.up_blocks):
        for block in plain(level, "Sequential"):
            x = _block(graph, block, x)
    x = graph.chain(x, _norm(net.norm_out, "rms_norm"), *layers.activation(net.conv_act))
    _block(graph, net.conv_out, x)
    return Graph(graph.nodes, first.weight.shape[1])


def encoder(host: Any, model: Any) -> Graph:
    net, graph = plain(model.encoder, "Encoder", _HOME), Builder()
    x = _block(graph, net.conv_in, INPUT)
    for level in net.down_blocks:
        for block in plain(level, "Sequential"):
            x = _block(graph, block, x)
    last = layers.zero_padded(net.conv_out)
    layers.with_shortcut(graph, last, layouts.averaged if net.out_shortcut else None, x)
    return Graph(graph.nodes, getattr(net.conv_in, "conv", net.conv_in).weight.shape[1])


def _block(graph: Builder, block: Any, x: Value) -> Value:
    match name := type(block).__name__:
        case "Conv2d":
            return graph.add(layers.zero_padded(block), x)
        case "ResBlock":
            first, second = map(layers.zero_padded, (plain(block, name).conv1, block.conv2))
            norm = _norm(block.norm, block.norm_type)
            y = graph.chain(x, first, *layers.activation(block.nonlinearity), second, norm)
            return graph.add(Add(), y, x)
        case "EfficientViTBlock":
            return _gated(graph, block.conv_out, _attention(graph, plain(block, name).attn, x))
        case "DCUpBlock2d" | "DCDownBlock2d":
            require(plain(block, name).factor == 2, layers.CHANGED_BLOCK)
            return (_upsample if name == "DCUpBlock2d" else _downsample)(graph, block, x)
    raise Unsupported(f"the VAE has the unknown block {name}")


def _upsample(graph: Builder, block: Any, x: Value) -> Value:
    conv = layers.zero_padded(block.conv)
    outputs, inputs = conv.weight.shape[:2]
    if not block.interpolate:
        x = layers.with_shortcut(graph, conv, layouts.repeated if block.shortcut else None, x)
        return graph.add(Rearrange(layouts.repeated, outputs, outputs // 4, up=(1, 2)), x)
    require(block.interpolation_mode in layers.NEAREST, layers.NOT_NEAREST)
    y = graph.chain(x, Nearest(), conv)
    if not block.shortcut:
        return y
    return graph.add(
        Add(), y, graph.add(Rearrange(layouts.repeated, inputs, outputs, up=(1, 2)), x)
    )


def _downsample(graph: Builder, block: Any, x: Value) -> Value:
    conv = layers.zero_padded(block.conv, stride=1 if block.downsample else 2)
    outputs, inputs = conv.weight.shape[:2]
    y, channels = graph.add(conv, x), 4 * outputs if block.downsample else outputs
    if block.downsample:
        y = graph.add(Rearrange(layouts.averaged, outputs, channels, down=(1, 2)), y)
    if not block.shortcut:
        return y
    shortcut = graph.add(Rearrange(layouts.averaged, inputs, channels, down=(1, 2)), x)
    return graph.add(Add(), y, shortcut)


def _attention(graph: Builder, block: Any, x: Value) -> Value:
    """Each scale has heads of its own, so the output's projection is a sum over the scales.

    On a few pixels diffusers multiplies in another order, which comes to the same.
    """
    processor = plain(block, "SanaMultiscaleLinearAttention").processor
    is_usual = is_stock(processor, "SanaMultiscaleAttnProcessor2_0")
    require(is_usual, f"attention runs {type(processor).__name__}")
    plain(block.nonlinearity, "ReLU")
    *projections, out = map(_unbiased, (block.to_q, block.to_k, block.to_v, block.to_out))
    width, scales = block.attention_head_dim, block.to_qkv_multiscale
    heads = [graph.chain(x, Projections(*projections), SumKeys(width))]
    for scale in scales:
        depthwise = _depthwise(plain(scale, "SanaMultiscaleAttentionProjection").proj_in)
        weight, bias = layers.checked(scale.proj_out, (1, 1), groups=len(depthwise.weight) // width)
        require(bias is None, layers.CHANGED_CONV)
        heads.append(graph.chain(heads[0], depthwise, GroupedLinear(weight), SumKeys(width)))
    total = None
    for each, weight in zip(heads, out.chunk(len(heads), 1), strict=True):
        y = graph.add(AttendLinearly(block.eps), each, summary_of(each))
        y = graph.add(Linear(weight, None), y)
        total = y if total is None else graph.add(Add(), y, total)
    assert total is not None
    y = graph.add(_norm(block.norm_out, block.norm_type), total)
    return graph.add(Add(), y, x) if block.residual_connection else y


def _gated(graph: Builder, block: Any, x: Value) -> Value:
    silu(plain(block, "GLUMBConv").nonlinearity)
    wide, narrow = (
        Linear(*layers.pointwise(each)) for each in (block.conv_inverted, block.conv_point)
    )
    y = graph.chain(x, wide, Silu(), _depthwise(block.conv_depth, gates=True), narrow)
    if block.norm_type == "rms_norm":
        y = graph.add(_norm(block.norm, block.norm_type), y)
    return graph.add(Add(), y, x) if block.residual_connection else y


def _depthwise(layer: Any, *, gates: bool = False) -> Depthwise:
    size, channels = plain(layer, "Conv2d").kernel_size[0], layer.out_channels
    require(size % 2 and layer.in_channels == channels, layers.CHANGED_CONV)
    require(layer.padding_mode == "zeros", layers.other_padding(layer.padding_mode))
    return Depthwise(*layers.checked(layer, (size, size), None, (size // 2,) * 2, channels), gates)


def _unbiased(layer: Any) -> Any:
    weight, bias = weights(plain(layer, "Linear"))
    require(bias is None, "an attention's projection has a bias")
    return weight


def _norm(layer: Any, kind: str) -> Op:
    if kind == "rms_norm":
        gain, shift = weights(plain(layer, "RMSNorm"))
        return RmsNorm(len(gain), gain, len(gain) ** 0.5, layer.eps * len(gain), shift)
    is_frozen = not plain(layer, "BatchNorm2d").training and layer.running_mean is not None
    require(is_frozen, "a batch norm takes the statistics of each batch, as in training")
    gain, shift, mean, variance = (
        parameter(layer, name) for name in ("weight", "bias", "running_mean", "running_var")
    )
    return BatchNorm(gain, shift, mean=mean, variance=variance, eps=layer.eps)


class _Diffusers(DiffusersHost):
    GIVES_MOMENTS = False
    CLASSES: ClassVar = {
        "AutoencoderDC": Interface(encoded="autoencoders.vae.EncoderOutput", takes_only_images=True)
    }


HOSTS: dict[str, Any] = {"diffusers": _Diffusers()}
