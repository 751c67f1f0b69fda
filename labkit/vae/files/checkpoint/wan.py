"""The VAEs of Wan and Qwen-Image, and of Qwen-Image 2.1, which is Wan 2.2's without time."""

import functools
import math
import re

from labkit.vae.files.checkpoint import shapes
from labkit.vae.files.checkpoint.shapes import INDEX, Entries, Reading, Settings, Source, has, shape

_RESIDUAL = {"0": "norm1", "2": "conv1", "3": "norm2", "6": "conv2"}
_WAN_22 = True, 48, 12  # residual, with so many latent and output channels
_FIRST_LAYER = "decoder.conv_in.weight"


def knows(entries: Entries) -> bool:
    return any(name.endswith(".gamma") for name in entries)


def read(source: Source) -> Reading:
    entries = _renamed(source.entries)
    if _FIRST_LAYER in entries and entries[_FIRST_LAYER].shape[2:] in ((3, 3), (1, 3, 3)):
        kind, ndim, most_colours = "AutoencoderKLQwenImage21", 4, 4
        entries = _without_time(entries)
    else:
        kind, ndim, most_colours = "AutoencoderKLWan", 5, 3
    _, channels, *_ = shape(entries, _FIRST_LAYER, ndim)
    widths, blocks = shapes.up_levels(entries, "conv1.weight", ndim)
    is_residual = has(entries, "decoder.up_blocks.0.upsampler.")
    stretched = shapes.indices(entries, rf"decoder\.up_blocks\.{INDEX}\..*time_conv\.")
    outputs = shape(entries, "decoder.conv_out.weight", ndim)[0]
    patch = 2 if (is_residual, channels, outputs) == _WAN_22 else None
    settings = {
        "z_dim": channels,
        "base_dim": math.gcd(*widths),
        "decoder_base_dim": None,
        "dim_mult": [width // math.gcd(*widths) for width in widths],
        "num_res_blocks": blocks,
        "temperal_downsample": [level in stretched for level in reversed(range(len(widths) - 1))],
        "is_residual": is_residual,
        "in_channels": outputs,
        "out_channels": outputs,
        "patch_size": patch,
        "scale_factor_spatial": 2 ** (len(widths) - 1) * (patch or 1),
    }
    # More outputs may be that many colours, or fewer colours in patches.
    is_told = patch is not None or outputs <= most_colours
    encoder = functools.partial(_encoder_settings, entries, widths, ndim)
    return Reading(kind, entries, settings, encoder, untold={} if is_told else {"patch_size": None})


def _renamed(entries: Entries) -> Entries:
    # Wan 2.1 numbers its blocks straight through, and an upsampler ends each level.
    upsamplers = shapes.indices(entries, rf"decoder\.upsamples\.{INDEX}\.resample\.")
    per_level = 1 + min(upsamplers, default=9999)
    nested = rf"\.(up|down)samples\.{INDEX}\.\1samples\."  # Wan 2.2 has a list for each level
    resamples = r"(?=resample\.|time_conv\.)"

    def flat(match: re.Match[str]) -> str:
        level, block = divmod(int(match[1]), per_level)
        layer = "upsamplers.0" if block + 1 == per_level else f"resnets.{block}"
        return f".up_blocks.{level}.{layer}."

    renames: shapes.Renames = [
        (r"^conv1\.", "quant_conv."),
        (r"^conv2\.", "post_quant_conv."),
        (r"^(decoder|encoder)\.conv1\.", r"\1.conv_in."),
        (r"\.middle\.1\.", ".mid_block.attentions.0."),
        (r"\.middle\.([02])\.", lambda m: f".mid_block.resnets.{int(m[1]) // 2}."),
        (rf"{nested}\d+\.{resamples}", r".\1_blocks.\2.\1sampler."),
        (nested, r".\1_blocks.\2.resnets."),
        (rf"\.upsamples\.{INDEX}\.", flat),
        (r"\.downsamples\.", ".down_blocks."),  # which diffusers also numbers straight through
        (r"\.residual\.([0236])\.", lambda m: f".{_RESIDUAL[m[1]]}."),
        (r"\.shortcut\.", ".conv_shortcut."),
        (r"\.head\.0\.", ".norm_out."),
        (r"\.head\.2\.", ".conv_out."),
    ]
    return shapes.renamed(entries, renames)


def _without_time(entries: Entries) -> Entries:
    """ComfyUI's Qwen-Image 2.1 has 3-D kernels, one frame long, for diffusers' 2-D kernels."""
    return entries | {
        name: entry._replace(shape=entry.shape[:2] + entry.shape[3:])
        for name, entry in entries.items()
        if len(entry.shape) == 5 and entry.shape[2] == 1
    }


def _encoder_settings(entries: Entries, widths: list[int], ndim: int) -> Settings:
    """The two halves have the same multipliers, each of its own base width."""
    base, inputs, *_ = shape(entries, "encoder.conv_in.weight", ndim)
    decoder_base = widths[-1] * base // shape(entries, "encoder.conv_out.weight", ndim)[1]
    return {
        "in_channels": inputs,
        "base_dim": base,
        "decoder_base_dim": decoder_base,
        "dim_mult": [width // decoder_base for width in widths],
    }
