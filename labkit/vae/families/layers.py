"""PyTorch's and ComfyUI's plain layers, as ops."""

from typing import Any

from torch import Tensor

from labkit.vae.families.stock import Unsupported, has_only, parameters, plain, require
from labkit.vae.graph.network import Builder, summary_of
from labkit.vae.graph.op import Value
from labkit.vae.graph.ops.attention import SelfAttention
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.graph.ops.elementwise import Add
from labkit.vae.graph.ops.norm import GroupNorm, Statistics
from labkit.vae.graph.ops.pad import Pad

CHANGED_CONV = "a convolution's size, stride, padding or groups have been changed"
COMFY_LAYERS = "comfy.ldm.modules.diffusionmodules.model"

Projection = tuple[Tensor, Tensor]  # a weight and a bias


def conv2d(graph: Builder, layer: Any, x: Value, *, may_wrap: bool = True) -> Value:
    """3×3, padded with zeros, or for a seamless texture circularly."""
    weight, bias = _checked(layer, size=3, stride=1, padding=1)
    if layer.padding_mode == "zeros":
        return graph.add(Conv(weight, bias, padding=1), x)
    if layer.padding_mode != "circular" or not may_wrap:
        raise Unsupported(not_zeros(layer.padding_mode))
    # Circular padding goes by this, and some tools change it to wrap one axis only.
    require(set(layer._reversed_padding_repeated_twice) == {1}, CHANGED_CONV)
    return graph.chain(x, Pad(1, 1, circular=True), Conv(weight, bias))


def downsample(graph: Builder, layer: Any, x: Value) -> Value:
    """3×3 with stride 2, after a row and a column of zeros."""
    weight, bias = _checked(layer, size=3, stride=2, padding=0)
    return graph.chain(x, Pad(0, 1), Conv(weight, bias, stride=2))


def pointwise(layer: Any) -> Projection:
    return _checked(layer, size=1, stride=1, padding=0)


def group_norm(graph: Builder, layer: Any, x: Value) -> tuple[Value, Value]:
    """Gives `x` under its new name, and its norm."""
    weight, bias = parameters(plain(layer, "GroupNorm"))
    x = graph.add(Statistics(weight, bias, layer.num_groups, layer.eps), x)
    return x, graph.add(GroupNorm(silu=False), x, summary_of(x))


def attention(graph: Builder, x: Value, normed: Value, *projections: Projection) -> Value:
    """`x` plus attention over `normed`. The projections are of query, key, value and output."""
    query, (key, _), value, out = projections
    y = graph.add(SelfAttention(*query, key, *value, *out), normed, normed)
    return graph.add(Add(), y, x)


def check_comfy_attention(block: Any, layers: str) -> None:
    """ComfyUI chooses among several functions that all do the same."""
    home = getattr(has_only(block, layers).optimized_attention, "__globals__", {}).get("__name__")
    require(home == COMFY_LAYERS, "the attention function has been replaced")


def not_zeros(padding: str) -> str:
    return f"a convolution has {padding} padding, which labkit does not have for this family"


def _checked(layer: Any, size: int, stride: int, padding: int) -> Projection:
    weight, bias = parameters(plain(layer, "Conv2d"))
    require(
        weight.shape[2:] == (size, size)
        and layer.padding == (padding, padding)
        and (padding or not any(layer._reversed_padding_repeated_twice))
        and layer.stride == (stride, stride)
        and layer.dilation == (1, 1)
        and layer.groups == 1,
        CHANGED_CONV,
    )
    return weight, bias
