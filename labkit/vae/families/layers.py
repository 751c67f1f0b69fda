"""PyTorch's and ComfyUI's plain layers, and the blocks that several families have, as ops."""

from typing import Any

from torch import Tensor

from labkit.vae.families.stock import (
    Unsupported,
    has_only,
    is_stock,
    parameter,
    parameters,
    plain,
    require,
    weights,
)
from labkit.vae.graph.network import Builder, summary_of
from labkit.vae.graph.op import Op, Value
from labkit.vae.graph.ops.attention import SelfAttention
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.graph.ops.elementwise import Add, Relu, Silu
from labkit.vae.graph.ops.norm import GroupNorm, RmsNorm, Statistics
from labkit.vae.graph.ops.pad import Pad
from labkit.vae.graph.ops.resample import Layout, Rearrange

CHANGED_BLOCK = "a block's layers have been changed"
CHANGED_CONV = "a convolution's size, stride, padding or groups have been changed"
NOT_OVER_CHANNELS = "an RMS norm is not over the channels"
NOT_NEAREST = "an upsampler is not nearest 2× and a convolution"
NEAREST = ("nearest", "nearest-exact")  # which agree at 2×
COMFY_LAYERS = "comfy.ldm.modules.diffusionmodules.model"
_ACTIVATIONS = {"SiLU": (Silu,), "ReLU": (Relu,), "Identity": ()}

Projection = tuple[Tensor, Tensor | None]  # a weight and a bias
_Sizes = tuple[int, ...]


def conv2d(graph: Builder, layer: Any, x: Value) -> Value:
    """3×3, padded with zeros, or for a seamless texture circularly."""
    if getattr(layer, "padding_mode", None) != "circular":
        return graph.add(zero_padded(layer), x)
    return graph.chain(x, Pad(1, 1, circular=True), Conv(*checked(layer, (3, 3), None, (1, 1))))


def zero_padded(layer: Any, stride: int = 1) -> Conv:
    """3×3."""
    weight, bias = checked(layer, (3, 3), (stride, stride), (1, 1))
    require(layer.padding_mode == "zeros", other_padding(layer.padding_mode))
    return Conv(weight, bias, padding=1, stride=stride)


def downsample(graph: Builder, layer: Any, x: Value) -> Value:
    """3×3 with stride 2, after a row and a column of zeros."""
    return graph.chain(x, Pad(0, 1), Conv(*checked(layer, (3, 3), (2, 2)), stride=2))


def pointwise(layer: Any) -> Projection:
    return checked(layer, (1, 1))


def checked(
    layer: Any,
    size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes | None = None,
    groups: int = 1,
) -> Projection:
    """Of a plain convolution with so many axes. By default it has stride 1 and no padding."""
    weight, bias = weights(plain(layer, f"Conv{len(size)}d"))
    ones, padding = (1,) * len(size), padding or (0,) * len(size)
    # Other padding than zeros goes by this, and some tools change it to wrap one axis only.
    sides = tuple(layer._reversed_padding_repeated_twice)
    require(
        weight.shape[2:] == size
        and layer.padding == padding
        and (layer.padding_mode == "zeros" or sides[::2] == sides[1::2] == padding[::-1])
        and layer.stride == (stride or ones)
        and layer.dilation == ones
        and layer.groups == groups,
        CHANGED_CONV,
    )
    return weight, bias


def with_shortcut(
    graph: Builder, conv: Conv, layout: Layout | None, x: Value, skipped: Value | None = None
) -> Value:
    """Adds the convolution's input, or else `skipped`, once `layout` has given it more channels
    or fewer. With no layout, it adds nothing.
    """
    if layout is None:
        return graph.add(conv, x)
    outputs, inputs = conv.weight.shape[:2]
    shortcut = graph.add(Rearrange(layout, inputs, outputs), x if skipped is None else skipped)
    return graph.add(Add(), graph.add(conv, x), shortcut)


def activation(layer: Any) -> list[Op]:
    name = type(layer).__name__
    require(name in _ACTIVATIONS, f"labkit has no lowering for the layer {name}")
    plain(layer, name)
    return [kind() for kind in _ACTIVATIONS[name]]


def is_identity(layer: Any) -> bool:
    return is_stock(layer, "Identity") and plain(layer, "Identity") is layer


def check_nearest(upsample: Any) -> None:
    require(upsample.mode in NEAREST and upsample.scale_factor in (2, (2, 2)), NOT_NEAREST)


def group_norm(graph: Builder, layer: Any, x: Value) -> tuple[Value, Value]:
    """Gives `x` under its new name, and its norm."""
    weight, bias = parameters(plain(layer, "GroupNorm"))
    x = graph.add(Statistics(weight, bias, layer.num_groups, layer.eps), x)
    return x, graph.add(GroupNorm(), x, summary_of(x))


def length_norm(layer: Any) -> Op:
    """Wan's RMS norm, which Hunyuan has too. It divides by a pixel's length, with no epsilon."""
    bias, gain = getattr(layer, "bias", None), parameter(layer, "gamma")
    require(isinstance(bias, float | None) and not bias, "an RMS norm has a bias")
    require(getattr(layer, "channel_first", True), NOT_OVER_CHANNELS)
    return RmsNorm(len(gain), gain, layer.scale)


def middle(block: Any) -> tuple[Any, Any, Any]:
    """diffusers' residual block, attention and residual block."""
    require(
        len(block.resnets) == 2 and [each is None for each in block.attentions] == [False],
        "the middle block's layers have been changed",
    )
    return block.resnets[0], block.attentions[0], block.resnets[1]


def attention(
    graph: Builder, x: Value, normed: Value, *projections: Projection, across: str = "frame"
) -> Value:
    """`x` plus attention over `normed`. The projections are of query, key, value and output."""
    (query, query_bias), (key, _), (value, value_bias), (out, out_bias) = projections
    if query_bias is None or value_bias is None or out_bias is None:
        raise Unsupported("an attention's projection has no bias")
    op = SelfAttention(query, query_bias, key, value, value_bias, out, out_bias, across)
    return graph.add(Add(), graph.add(op, normed, normed), x)


def check_comfy_attention(block: Any, layers: str) -> None:
    """ComfyUI chooses among several functions that all do the same."""
    home = getattr(has_only(block, layers).optimized_attention, "__globals__", {}).get("__name__")
    require(home == COMFY_LAYERS, "the attention function has been replaced")


def other_padding(padding: str) -> str:
    return f"a convolution has {padding} padding, which labkit does not have for this family"
