"""The VAE of HunyuanVideo 1.5."""

import functools
import itertools

from labkit.vae.files.checkpoint import kl, shapes
from labkit.vae.files.checkpoint.shapes import Entries, Reading, Settings, Source, has, shape

_RENAMES: shapes.Renames = [
    *kl.SHARED_RENAMES,
    (r"^decoder\.up\.", "decoder.up_blocks."),  # from the coarsest level, unlike SD's
    (r"\.conv_shortcut\.conv\.", ".conv_shortcut."),
]
_GAIN_WITH_TIME = 8  # the channels that an upsampler makes for each that it gives, if 2×2×2


def knows(entries: Entries) -> bool:
    return "decoder.conv_in.conv.weight" in entries and "decoder.norm_out.gamma" in entries


def read(source: Source) -> Reading:
    entries = shapes.renamed(source.entries, _RENAMES)
    widths, blocks = shapes.up_levels(entries, "conv1.conv.weight", 5)
    gains = [
        shape(entries, f"{level}.upsamplers.0.conv.conv.weight", 5)[0]
        // shape(entries, f"{finer}.resnets.0.conv1.conv.weight", 5)[1]
        for level, finer in itertools.pairwise(shapes.parts(entries, "decoder.up_blocks"))
        if has(entries, f"{level}.upsamplers.")
    ]
    colours = shape(entries, "decoder.conv_out.conv.weight", 5)[0]
    settings = {
        "in_channels": colours,
        "out_channels": colours,
        "latent_channels": shape(entries, "decoder.conv_in.conv.weight", 5)[1],
        "block_out_channels": widths,
        "layers_per_block": blocks,
        "spatial_compression_ratio": 2 ** len(gains),
        "temporal_compression_ratio": 2 ** gains.count(_GAIN_WITH_TIME),
        "upsample_match_channel": not _has_shortcuts(entries, "decoder."),
    }
    kind = "AutoencoderKLHunyuanVideo15"
    return Reading(kind, entries, settings, functools.partial(_encoder_settings, entries))


def _encoder_settings(entries: Entries) -> Settings:
    return {
        "in_channels": shape(entries, "encoder.conv_in.conv.weight", 5)[1],
        "downsample_match_channel": not _has_shortcuts(entries, "encoder."),
    }


def _has_shortcuts(entries: Entries, half: str) -> bool:
    """Blocks have them where the resamplers leave the change of width to the blocks."""
    return any(name.startswith(half) and ".conv_shortcut." in name for name in entries)
