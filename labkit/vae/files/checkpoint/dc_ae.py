"""DC-AE, the autoencoder of Sana and of MIT's own models."""

import functools
from typing import Any

from torch import Tensor

from labkit.vae.files.checkpoint import shapes
from labkit.vae.files.checkpoint.shapes import Entries, Reading, Settings, Source, has, shape
from labkit.vae.files.tensor_file import Entry

_RENAMES: shapes.Renames = [
    (r"(?<=\.)(?:main|op_list)\.", ""),  # the original's wrappers for shortcuts and sequences
    (r"\.context_module\.", ".attn."),
    (r"\.local_module\.", ".conv_out."),
    (r"\.aggreg\.(\d+)\.0\.", r".to_qkv_multiscale.\1.proj_in."),
    (r"\.aggreg\.(\d+)\.1\.", r".to_qkv_multiscale.\1.proj_out."),
    (r"\.proj\.conv\.", ".to_out."),
    (r"\.proj\.norm\.", ".norm_out."),
    (r"\.(?:conv2|point_conv)\.norm\.", ".norm."),
    (r"\.(depth|inverted|point)_conv\.conv\.", r".conv_\1."),
    (r"\.(conv[12]?)\.conv\.", r".\1."),
    (r"\.project_in\.", ".conv_in."),
    (r"^encoder\.project_out\.0\.conv\.", "encoder.conv_out."),
    (r"^decoder\.project_out\.0\.", "decoder.norm_out."),
    (r"^decoder\.project_out\.2\.", "decoder.conv_out."),
    (r"^encoder\.stages\.", "encoder.down_blocks."),
    (r"^decoder\.stages\.", "decoder.up_blocks."),
    (r"^decoder\.conv_in\.conv\.", "decoder.conv_in."),
]
_QKV = "qkv.conv.weight"
_DOWN, _UP = "encoder.down_blocks", "decoder.up_blocks"
# No shape tells the activations, the shortcuts, or the size of a head that has no convolution.
# Each is its latent channels, and the blocks in each level of its decoder.
_PUBLISHED = {
    (32, (3, 3, 3, 3, 3, 3)),  # Sana's
    (32, (0, 5, 10, 2, 2, 2)),  # f32c32
    (128, (0, 5, 10, 2, 2, 2, 2)),  # f64c128
    (512, (0, 5, 10, 2, 2, 2, 2, 2)),  # f128c512
}
_PUBLISHED_WIDTHS = [128, 256, 512, 512, 1024, 1024, 2048, 2048]  # as far as each has levels
_PUBLISHED_HEAD = 32
_ACTIVATIONS = {"batch_norm": "relu", "rms_norm": "silu"}


def knows(entries: Entries) -> bool:
    is_original = has(entries, "decoder.project_in.")
    return is_original or bool(shapes.indices(entries, r"decoder\.up_blocks\.\d+\.(\d)\."))


def read(source: Source) -> Reading:
    entries = _with_split_qkv(shapes.renamed(source.entries, _RENAMES))
    # Without blocks at the finest level, the outermost layers resample, and have a name more.
    for layer, finest in (("encoder.conv_in", f"{_DOWN}.0."), ("decoder.conv_out", f"{_UP}.0.")):
        if has(entries, finest):
            entries = shapes.renamed(entries, [(rf"^{layer}\.conv\.", f"{layer}.")])
    levels = _levels(entries, _UP)
    widths, blocks = levels["block_out_channels"], _blocks(entries, _UP)
    norms = ["batch_norm" if _has_batch_norm(entries, names) else "rms_norm" for names in blocks]
    is_shuffled = _is_shuffled(entries, widths)
    if blocks[0]:
        colours = shape(entries, "decoder.conv_out.weight", 4)[0]
    else:
        colours = shape(entries, "decoder.conv_out.conv.weight", 4)[0] // (4 if is_shuffled else 1)
    heads = [name for name in entries if name.endswith(".to_qkv_multiscale.0.proj_out.weight")]
    usual: dict[str, Any] = {"decoder_act_fns": [_ACTIVATIONS[norm] for norm in norms]}
    if not heads and any(".attn." in name for name in entries):
        usual["attention_head_dim"] = _PUBLISHED_HEAD
    settings = {
        "in_channels": colours,
        "latent_channels": shape(entries, "decoder.conv_in.weight", 4)[1],
        # Heads of one channel suit any width, so the weights can be checked before asking.
        "attention_head_dim": shape(entries, heads[0], 4)[1] if heads else 1,
        "decoder_norm_types": norms,
        "upsample_block_type": "pixel_shuffle" if is_shuffled else "interpolate",
        "downsample_block_type": "Conv",
        **{f"{half}_{name}": levels[name] for name in levels for half in ("encoder", "decoder")},
    }
    sizes = settings["latent_channels"], tuple(levels["layers_per_block"])
    is_published = sizes in _PUBLISHED and widths == _PUBLISHED_WIDTHS[: len(widths)]
    return Reading(
        "AutoencoderDC",
        entries,
        settings | usual if is_published else settings,
        functools.partial(_encoder_settings, entries),
        untold={} if is_published else usual,
    )


def _with_split_qkv(entries: Entries) -> Entries:
    """The original has one convolution for diffusers' three linear layers."""
    result = {name: entry for name, entry in entries.items() if not name.endswith(_QKV)}
    for name in entries.keys() - result.keys():
        outputs, *rest = shape(entries, name, 4)
        for index, part in enumerate(() if outputs % 3 else "qkv"):
            load = functools.partial(_third, entries[name], index)
            result[name.replace(_QKV, f"to_{part}.weight")] = Entry((outputs // 3, *rest), load)
    return result


def _third(entry: Entry, index: int) -> Tensor:
    return entry.load().chunk(3)[index]


def _blocks(entries: Entries, half: str) -> list[list[str]]:
    """The names of each level's blocks, from the finest level on. A resampler is not one."""
    levels = shapes.parts(entries, half)
    layers = (shapes.parts(entries, level) for level in levels)
    return [
        [name for name in names if has(entries, f"{name}.conv1.") or has(entries, f"{name}.attn.")]
        for names in layers
    ]


def _levels(entries: Entries, half: str) -> dict[str, list[Any]]:
    """Settings that each half has for itself, without the half's name."""
    blocks, kinds, widths, scales = _blocks(entries, half), [], [], []
    for first, *_ in filter(None, blocks):
        is_plain = has(entries, f"{first}.conv1.")
        kinds.append("ResBlock" if is_plain else "EfficientViTBlock")
        last_conv = "conv2" if is_plain else "conv_out.conv_point"
        widths.append(shape(entries, f"{first}.{last_conv}.weight", 4)[0])
        convs = f"{first}.attn.to_qkv_multiscale"
        numbers = range(shapes.length(entries, convs))
        scales.append([shape(entries, f"{convs}.{n}.proj_in.weight", 4)[2] for n in numbers])
    if not blocks[0] and widths:  # such a level has no weights, so any width will do
        kinds, widths, scales = ["ResBlock", *kinds], [widths[0] // 2, *widths], [[], *scales]
    return {
        "block_types": kinds,
        "block_out_channels": widths,
        "layers_per_block": [len(names) for names in blocks],
        "qkv_multiscales": scales,
    }


def _has_batch_norm(entries: Entries, blocks: list[str]) -> bool:
    layers = (f"{block}.{norm}" for block in blocks for norm in ("norm", "attn.norm_out"))
    return any(f"{layer}.running_mean" in entries for layer in layers)


def _is_shuffled(entries: Entries, widths: list[int]) -> bool:
    """Whether the coarsest upsampler makes four channels for each that it gives."""
    name = f"{_UP}.{len(widths) - 2}.0.conv.weight"
    return name not in entries or shape(entries, name, 4)[0] != widths[-2]


def _encoder_settings(entries: Entries) -> Settings:
    levels = _levels(entries, _DOWN)
    widths, depths = levels["block_out_channels"], levels["layers_per_block"]
    name = f"{_DOWN}.{len(widths) - 2}.{depths[-2]}.conv.weight"
    is_strided = name in entries and shape(entries, name, 4)[0] == widths[-1]
    return {
        **{f"encoder_{name}": value for name, value in levels.items()},
        "downsample_block_type": "Conv" if is_strided else "pixel_unshuffle",
    }
