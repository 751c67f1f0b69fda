"""Lower ComfyUI's causal family to steps: Wan 2.1, Wan 2.2 and Qwen-Image."""

from collections.abc import Iterator
from typing import Any

from labkit.decode._lower_wan import Blocks
from labkit.decode._steps import Residual, Step, ToFrames
from labkit.decode._stock import has_only, is_stock, no_dropout, plain, require, silu
from labkit.hosts.comfyui._lower_sd import check_attention

_HOME = "comfy.ldm.wan.vae"  # and so `vae2_2` too


def knows(model: Any) -> bool:
    return is_stock(model, "WanVAE", home=_HOME)


def steps(model: Any) -> Iterator[Step]:
    has_only(model, "encoder conv1 conv2 decoder")
    decoder = has_only(_own(model.decoder, "Decoder3d"), "conv1 middle upsamples head")
    yield _BLOCKS.conv(model.conv2, taps=1, size=1)
    yield _BLOCKS.conv(decoder.conv1)

    first, attention, second = _layers(decoder.middle, 3)
    yield _residual(first)
    check_attention(has_only(_own(attention, "AttentionBlock"), "norm to_qkv proj"))
    yield _BLOCKS.attention(attention)
    yield _residual(second)

    previous = None
    for block in decoder.upsamples:
        if is_stock(block, "Up_ResidualBlock", home=_HOME):
            yield from _forked_level(block)
        elif is_stock(block, "Resample", home=_HOME):
            require(type(previous) is not type(block), "a level has no residual block")
            yield from _BLOCKS.upsample(has_only(block, "resample time_conv"))
        else:
            yield _residual(block)
        previous = block

    norm, activation, conv = _layers(decoder.head, 3)
    silu(activation)
    patch = getattr(model, "patch_size", 2 if type(model).__module__ != _HOME else 1)
    yield ToFrames(_BLOCKS.norm(norm), _BLOCKS.conv(conv), patch)


def _forked_level(block: Any) -> Iterator[Step]:
    has_only(_own(block, "Up_ResidualBlock"), "avg_shortcut upsamples")
    blocks, upsampler, shortcut = list(block.upsamples), None, block.avg_shortcut
    if shortcut is not None:
        upsampler, shortcut = (
            has_only(blocks.pop(), "resample time_conv"),
            _own(shortcut, "DupUp3D"),
        )
    require(blocks, "a level has no residual block")
    return _BLOCKS.forked_level([_residual(each) for each in blocks], upsampler, shortcut)


def _residual(block: Any) -> Residual:
    has_only(_own(block, "ResidualBlock"), "residual shortcut")
    norm1, activation1, conv1, norm2, activation2, dropout, conv2 = _layers(block.residual, 7)
    silu(activation1)
    silu(activation2)
    no_dropout(dropout)
    return _BLOCKS.residual(norm1, conv1, norm2, conv2, block.shortcut)


def _layers(sequence: Any, count: int) -> list[Any]:
    require(len(plain(sequence, "Sequential")) == count, "a block's layers have been changed")
    return list(sequence)


def _own(module: Any, name: str) -> Any:
    return plain(module, name, (_HOME, "torch.nn.modules.upsampling"))


_BLOCKS = Blocks(_own)
