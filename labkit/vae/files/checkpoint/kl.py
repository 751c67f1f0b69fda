"""The VAEs of SD, SDXL, SD3, Flux.1 and Flux.2."""

import functools

from labkit.vae.files.checkpoint import shapes
from labkit.vae.files.checkpoint.shapes import INDEX, Entries, Reading, Settings, Source, has, shape

# The original names that HunyuanVideo 1.5 also has. Its levels and attention are named otherwise.
SHARED_RENAMES: shapes.Renames = [
    (r"\.mid\.block_([12])\.", lambda m: f".mid_block.resnets.{int(m[1]) - 1}."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
    (r"(?<=\.attentions\.0\.)[qkv](?=\.)", r"to_\g<0>"),
    (r"^encoder\.down\.", "encoder.down_blocks."),
    (r"\.block\.", ".resnets."),
    (r"\.(up|down)sample\.", r".\1samplers.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
]
_ATTENTION = {
    **{"proj_out": "to_out.0", "norm": "group_norm"},
    # diffusers' own, in files from before 0.17
    **{"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"},
}
# No shape tells a norm's groups or the activation. These VAEs all have 32 groups and SiLU.
# Each is its widths, latent channels and whether it has a post_quant_conv.
_PUBLISHED = {
    ((128, 256, 512, 512), 4, True),  # SD and SDXL
    ((128, 256, 512), 4, True),  # SD's x4 upscaler
    ((128, 256, 512, 512), 16, False),  # SD3 and Flux.1
    ((128, 256, 512, 512), 32, True),  # Flux.2
    ((96, 192, 384, 384), 32, True),  # Flux.2's small decoder
}
_PUBLISHED_BLOCKS, _PUBLISHED_GROUPS = 2, 32


def knows(entries: Entries) -> bool:
    return "decoder.conv_in.weight" in entries


def read(source: Source) -> Reading:
    entries = _renamed(source.entries)
    _, channels, *_ = shape(entries, "decoder.conv_in.weight", 4)
    widths, blocks = shapes.up_levels(entries, "conv1.weight", 4)
    colours = shape(entries, "decoder.conv_out.weight", 4)[0]
    has_post_quant = has(entries, "post_quant_conv.")
    has_attention = has(entries, "decoder.mid_block.attentions.")
    is_published = (
        (tuple(widths), channels, has_post_quant) in _PUBLISHED
        and blocks == _PUBLISHED_BLOCKS
        and has_attention
    )
    settings = {
        "in_channels": colours,
        "out_channels": colours,
        "latent_channels": channels,
        "block_out_channels": widths,
        "layers_per_block": blocks,
        # One group suits any width, so the weights can be checked before the count is asked for.
        "norm_num_groups": _PUBLISHED_GROUPS if is_published else 1,
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        # The two come as a pair, so an encoder without its own is not whole.
        "use_quant_conv": has_post_quant or has(entries, "quant_conv."),
        "use_post_quant_conv": has_post_quant,
        "mid_block_add_attention": has_attention,
        "sample_size": 1024,
    }
    return Reading(
        "AutoencoderKLFlux2" if "bn.running_mean" in entries else "AutoencoderKL",
        entries,
        settings,
        functools.partial(_encoder_settings, entries, widths),
        untold={} if is_published else {"norm_num_groups": _PUBLISHED_GROUPS},
    )


def _renamed(entries: Entries) -> Entries:
    last = shapes.length(entries, "decoder.up") - 1  # the original counts from the finest level
    renames: shapes.Renames = [
        (r"^(?:de|en)coder\.(?=(?:post_)?quant_conv\.)", ""),
        *SHARED_RENAMES,
        (r"(?<=\.attentions\.0\.)\w+", lambda m: _ATTENTION.get(m[0], m[0])),
        (rf"^decoder\.up\.{INDEX}\.", lambda m: f"decoder.up_blocks.{last - int(m[1])}."),
        (r"\.norm_out\.", ".conv_norm_out."),
    ]
    return shapes.renamed(entries, renames)


def _encoder_settings(entries: Entries, widths: list[int]) -> Settings:
    """Flux.2's small decoder comes with the full encoder."""
    names = (f"encoder.down_blocks.{n}.resnets.0.conv1.weight" for n in range(len(widths)))
    return {
        "in_channels": shape(entries, "encoder.conv_in.weight", 4)[1],
        "block_out_channels": [shape(entries, name, 4)[0] for name in names],
        "decoder_block_out_channels": widths,
    }
