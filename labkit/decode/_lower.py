"""Lower diffusers' AutoencoderKL family to steps.

Only what is known to compute exactly what the steps do is accepted: classes are matched exactly,
since a subclass or an adapter may do anything. This runs on every call, so it touches no weights.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from labkit.decode._steps import (
    Attention,
    Conv,
    Linear,
    Norm,
    Residual,
    Step,
    Steps,
    ToImage,
    Upsample,
)

_VAE_CLASSES = ("AutoencoderKL", "AutoencoderKLFlux2")
# Fusing copies to_q, to_k and to_v into a layer of its own, so that processor is not listed.
_PLAIN_ATTENTION = ("AttnProcessor", "AttnProcessor2_0")


class Unsupported(Exception):
    """labkit's engine cannot stand in for the host's decode. The message says why."""


def lower(vae: Any) -> Steps:
    if not _is(vae, *_VAE_CLASSES):
        raise Unsupported(f"labkit has no lowering for {type(vae).__name__}")
    _require(not hasattr(vae, "_hf_hook"), "the VAE has an offload hook")
    _require(not {"decode", "_decode"} & vars(vae).keys(), "the VAE's decode has been replaced")
    hooks = nn.modules.module
    _require(
        not (hooks._global_forward_hooks or hooks._global_forward_pre_hooks),
        "a global forward hook is registered",
    )
    return tuple(_steps(vae))


def _steps(vae: Any) -> Iterator[Step]:
    decoder = _plain(vae.decoder, "Decoder")
    wraps = _plain(decoder.conv_out, "Conv2d").padding_mode == "circular"
    if vae.post_quant_conv is not None:
        yield _conv(vae.post_quant_conv, wraps, size=1)
    yield _conv(decoder.conv_in, wraps)

    middle = _plain(decoder.mid_block, "UNetMidBlock2D")
    first, *others = middle.resnets
    yield _residual(first, wraps)
    for attention, resnet in zip(middle.attentions, others, strict=False):
        if attention is not None:
            yield _attention(attention)
        yield _residual(resnet, wraps)

    for block in decoder.up_blocks:
        for resnet in _plain(block, "UpDecoderBlock2D").resnets:
            yield _residual(resnet, wraps)
        for upsampler in block.upsamplers or ():
            yield _upsample(upsampler, wraps)

    _silu(decoder.conv_act)
    yield ToImage(_norm(decoder.conv_norm_out), _conv(decoder.conv_out, wraps), wraps)


def _residual(block: Any, wraps: bool) -> Residual:
    _plain(block, "ResnetBlock2D")
    _silu(block.nonlinearity)
    _no_dropout(block.dropout)
    _require(
        block.output_scale_factor == 1
        and block.time_embedding_norm != "scale_shift"
        and block.upsample is block.downsample is block.time_emb_proj is None,
        "a residual block scales, resamples or takes a time embedding",
    )
    shortcut = None if block.conv_shortcut is None else _conv(block.conv_shortcut, wraps, size=1)
    conv1, conv2 = _conv(block.conv1, wraps), _conv(block.conv2, wraps)
    return Residual(_norm(block.norm1), conv1, _norm(block.norm2), conv2, shortcut)


def _attention(block: Any) -> Attention:
    _plain(block, "Attention")
    processor = block.processor
    _require(_is(processor, *_PLAIN_ATTENTION), f"attention runs {type(processor).__name__}")
    _no_dropout(block.to_out[1])
    layers = [_linear(layer) for layer in (block.to_q, block.to_k, block.to_v, block.to_out[0])]
    _require(
        block.heads == 1
        and block.scale == layers[0].weight.shape[0] ** -0.5
        and block.residual_connection
        and block.rescale_output_factor == 1
        and block.spatial_norm is block.norm_q is block.norm_k is None,
        "attention is not a single plain head with a residual",
    )
    return Attention(_norm(block.group_norm), *layers)


def _upsample(block: Any, wraps: bool) -> Upsample:
    _plain(block, "Upsample2D")
    _require(
        block.interpolate
        and block.use_conv
        and block.name == "conv"
        and not block.use_conv_transpose
        and block.norm is None,
        "an upsampler is not nearest 2× and a convolution",
    )
    return Upsample(_conv(block.conv, wraps))


def _conv(layer: Any, wraps: bool, size: int = 3) -> Conv:
    weight, bias = _parameters(_plain(layer, "Conv2d"))
    if size > 1 and layer.padding_mode != ("circular" if wraps else "zeros"):
        raise Unsupported(
            f"a convolution has {layer.padding_mode} padding, and labkit needs all zeros or all "
            "circular"
        )
    _require(
        weight.shape[2:] == (size, size)
        and layer.padding == (size // 2, size // 2)
        # Circular padding goes by this, and some tools change it to wrap one axis only.
        and (not wraps or set(layer._reversed_padding_repeated_twice) == {size // 2})
        and layer.stride == layer.dilation == (1, 1)
        and layer.groups == 1,
        "a convolution's size, stride, padding or groups have been changed",
    )
    return Conv(weight, bias)


def _linear(layer: Any) -> Linear:
    return Linear(*_parameters(_plain(layer, "Linear")))


def _norm(layer: Any) -> Norm:
    return Norm(*_parameters(_plain(layer, "GroupNorm")), layer.num_groups, layer.eps)


def _silu(layer: Any) -> None:
    _plain(layer, "SiLU")


def _no_dropout(layer: Any) -> None:
    _require(not (_plain(layer, "Dropout").training and layer.p), "dropout is active")


def _parameters(layer: Any) -> tuple[Tensor, Tensor]:
    weight, bias = layer.weight, layer.bias
    _require(weight is not None and bias is not None, "a layer has no weight or no bias")
    for tensor in (weight, bias):
        _require(
            type(tensor) in (nn.Parameter, Tensor), "a layer's weights are quantized or wrapped"
        )
    return weight, bias


def _plain(module: Any, expected: str) -> Any:
    """`module`, if it is of the stock class and nothing has been attached to it."""
    if not _is(module, expected):
        kind = type(module)
        raise Unsupported(f"a {expected} has been replaced by {kind.__module__}.{kind.__name__}")
    if module._forward_hooks or module._forward_pre_hooks:
        raise Unsupported(f"a {expected} has a forward hook")
    if "forward" in vars(module) or "_conv_forward" in vars(module):
        raise Unsupported(f"a {expected}'s forward has been replaced")
    return module


def _is(thing: object, *names: str) -> bool:
    # By name, so that decoding does not pay for importing the classes that the host never used.
    kind = type(thing)
    return kind.__name__ in names and kind.__module__.startswith(
        ("diffusers.models.", "torch.nn.modules.")
    )


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)
