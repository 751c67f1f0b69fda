"""Lower ComfyUI's image VAEs to steps: SD 1.5, SDXL, SD3, Flux.1 and Flux.2."""

from collections.abc import Iterator
from typing import Any

from labkit.decode._lower_kl import conv2d, group_norm, pointwise
from labkit.decode._steps import Attention, Residual, Step, ToImage, Upsample
from labkit.decode._stock import has_only, is_stock, no_dropout, plain, require, silu

_HOME = "comfy.ldm.modules.diffusionmodules.model"
_ENGINES = ("AutoencoderKL", "AutoencodingEngineLegacy", "AutoencodingEngine")


def knows(model: Any) -> bool:
    """Hunyuan and others share the outer class, and some the decoder's too."""
    return (
        is_stock(model, *_ENGINES, home="comfy.ldm.models.autoencoder")
        and is_stock(model.decoder, "Decoder", home=_HOME)
        and hasattr(model.decoder.conv_in, "weight")
    )


def steps(model: Any) -> Iterator[Step]:
    has_only(model, "encoder decoder regularization quant_conv post_quant_conv bn")
    decoder = _own(model.decoder, "Decoder", "conv_in mid up norm_out conv_out")
    require(
        not (decoder.tanh_out or getattr(decoder, "give_pre_end", False)),
        "the decoder ends in tanh, or before its last layers",
    )
    wraps = plain(decoder.conv_out, "Conv2d").padding_mode == "circular"
    if type(model).__name__ != "AutoencodingEngine":
        yield conv2d(model.post_quant_conv, wraps, size=1)
    yield conv2d(decoder.conv_in, wraps)

    middle = has_only(decoder.mid, "block_1 attn_1 block_2")
    yield _residual(middle.block_1, wraps)
    yield _attention(middle.attn_1, wraps)
    yield _residual(middle.block_2, wraps)

    require(len(decoder.up) == decoder.num_resolutions, "the decoder's levels have been changed")
    for index, level in reversed([*enumerate(decoder.up)]):  # the finest is stored first
        require(
            len(has_only(level, "block attn upsample").block) == decoder.num_res_blocks + 1
            and not len(level.attn),
            "a level has attention, or its blocks have been changed",
        )
        yield from (_residual(block, wraps) for block in level.block)
        if index:
            yield _upsample(level.upsample, wraps)

    yield ToImage(group_norm(decoder.norm_out), conv2d(decoder.conv_out, wraps), wraps)


def check_attention(block: Any) -> None:
    """ComfyUI chooses among several functions that all do the same."""
    home = getattr(block.optimized_attention, "__globals__", {}).get("__name__")
    require(home == _HOME, "the attention function has been replaced")


def _residual(block: Any, wraps: bool) -> Residual:
    _own(block, "ResnetBlock", "swish norm1 conv1 norm2 dropout conv2 nin_shortcut")
    silu(block.swish)
    no_dropout(block.dropout)
    shortcut = None
    if block.in_channels != block.out_channels:
        shortcut = conv2d(block.nin_shortcut, wraps, size=1)
    conv1, conv2 = conv2d(block.conv1, wraps), conv2d(block.conv2, wraps)
    return Residual(group_norm(block.norm1), conv1, group_norm(block.norm2), conv2, shortcut)


def _attention(block: Any, wraps: bool) -> Attention:
    check_attention(_own(block, "AttnBlock", "norm q k v proj_out"))
    layers = (pointwise(layer, wraps) for layer in (block.q, block.k, block.v, block.proj_out))
    return Attention(group_norm(block.norm), *layers)


def _upsample(block: Any, wraps: bool) -> Upsample:
    _own(block, "Upsample", "conv")
    require(
        block.with_conv and block.scale_factor == 2,
        "an upsampler is not nearest 2× and a convolution",
    )
    return Upsample(conv2d(block.conv, wraps))


def _own(module: Any, name: str, layers: str) -> Any:
    return has_only(plain(module, name, _HOME), layers)
