"""Lightricks' own layout of LTX's VAEs, which ComfyUI shares: its names, and its config."""

import json
from collections.abc import Mapping
from typing import Any

from labkit.errors import InputError
from labkit.vae.files.checkpoint import shapes
from labkit.vae.files.checkpoint.shapes import Entries, has

_STATISTICS = "per_channel_statistics."
_USED_STATISTICS = {"mean-of-means": "latents_mean", "std-of-means": "latents_std"}
_RENAMES: shapes.Renames = [
    (r"\.res_blocks\.", ".resnets."),
    (r"\.norm3\.norm\.", ".norm3."),
    (r"\.last_(time_embedder|scale_shift_table)", r".\1"),
    *((f"^{_STATISTICS}{old}$", new) for old, new in _USED_STATISTICS.items()),
]
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def renamed(entries: Entries) -> Entries:
    """The original has one list of stacks of blocks, lone blocks and resamplers, and no levels."""
    is_original = any(".res_blocks." in name for name in entries)
    places = _decoder_places(entries) | _encoder_places(entries) if is_original else {}
    renames: shapes.Renames = [
        (r"^\w+\.(?:up|down)_blocks\.\d+(?=\.)", lambda m: places.get(m[0], m[0])),
        *_RENAMES,
    ]
    result = shapes.renamed(entries, renames)
    return {name: entry for name, entry in result.items() if not name.startswith(_STATISTICS)}


def _decoder_places(entries: Entries) -> dict[str, str]:
    """The first stack is the middle block, and each later one ends a level."""
    middle, *others = shapes.parts(entries, "decoder.up_blocks")
    places, level = {middle: "decoder.mid_block"}, 0
    for part in others:
        places[part] = f"decoder.up_blocks.{level}"
        if has(entries, f"{part}.res_blocks."):
            level += 1
        else:
            places[part] += ".conv_in" if has(entries, f"{part}.conv1.") else ".upsamplers.0"
    return places


def _encoder_places(entries: Entries) -> dict[str, str]:
    """The last stack is the middle block, and each earlier one starts a level."""
    *others, middle = shapes.parts(entries, "encoder.down_blocks")
    places, level = {middle: "encoder.mid_block"}, -1
    for part in others:
        if has(entries, f"{part}.res_blocks."):
            level += 1
            layer = ""
        else:
            layer = ".conv_out" if has(entries, f"{part}.conv1.") else ".downsamplers.0"
        places[part] = f"encoder.down_blocks.{level}{layer}"
    return places


def stated_settings(metadata: Mapping[str, str]) -> dict[str, Any]:
    """What the file's config says and no shape does, under the names of diffusers' LTX-2 class.

    Its `upsample_residual` has a value for each upsampler, from the finest on.
    """
    try:
        models = json.loads(metadata.get("config", "{}"))
        # Only LTX-2 has sound, and its decoder reflects unless its config says otherwise.
        usual = {"decoder_spatial_padding_mode": "reflect"} if "audio_vae" in models else {}
        return usual | _settings(models.get("vae") or {})
    except (AttributeError, RecursionError, TypeError, ValueError):
        raise InputError(
            "the config in its metadata is damaged; give --config (config= in Python) its "
            "diffusers config.json"
        ) from None


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    settings = {"decoder_causal": _switch(config.get("causal_decoder", False))}
    stated: dict[str, Any] = {"patch_size": config.get("patch_size")}
    for half in ("encoder", "decoder"):
        name = f"{half}_spatial_padding_mode"
        stated[name] = config.get("spatial_padding_mode", config.get(name))
        if stated[name] not in (None, *_PADDING_MODES):
            raise ValueError(name)
    if (blocks := config.get("decoder_blocks", config.get("blocks"))) is not None:
        stated["upsample_residual"] = [
            _has_shortcut(kind, options) for kind, options in blocks if kind.startswith("compress")
        ]
    return settings | {name: value for name, value in stated.items() if value is not None}


def _has_shortcut(kind: str, options: Any) -> bool:
    """The original reads that option only for an upsampler of all three axes."""
    is_read = kind == "compress_all" and isinstance(options, dict)
    return is_read and _switch(options.get("residual", False))


def _switch(value: object) -> bool:
    """Text such as "false" would count as true."""
    if not isinstance(value, bool):
        raise TypeError(value)
    return value
