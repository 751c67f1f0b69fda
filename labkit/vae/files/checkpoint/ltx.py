"""The VAEs of LTX-Video and LTX-2. Their weights have the same names, so their layers decide."""

import functools
import math
from typing import Any, NamedTuple

import torch

from labkit.errors import InputError
from labkit.vae.files.checkpoint import ltx_original, shapes
from labkit.vae.files.checkpoint.shapes import Entries, Reading, Settings, Source, has, shape
from labkit.vae.files.tensor_file import Entry

_LTX_VIDEO, _LTX_2 = "AutoencoderKLLTXVideo", "AutoencoderKLLTX2Video"
_MULTIPLIER, _USUAL_MULTIPLIER = "decoder.timestep_scale_multiplier", 1000.0
_PADDING = "decoder_spatial_padding_mode"
_PATCH, _COLOURS = 4, 3  # of every published one

# The positions and the factor of each, from the finest on.
_Upsamplers = tuple[tuple[int, int], ...]


class _Stride(NamedTuple):
    name: str
    frames: int
    side: int


# By the positions that a resampler makes of one, or one of.
_STRIDES = {
    2: _Stride("temporal", 2, 1), 4: _Stride("spatial", 1, 2), 8: _Stride("spatiotemporal", 2, 2),
}  # fmt: skip
_ALL_AXES = 8
# No shape tells whether an upsampler has a shortcut, or how the decoder pads.
_PUBLISHED: dict[_Upsamplers, tuple[bool, str]] = {
    ((8, 1),) * 3: (False, "zeros"),  # LTX-Video 0.9.0
    ((8, 2),) * 3: (True, "reflect"),  # LTX-2, and LTX-Video since 0.9.1, whose class pads by zeros
    ((4, 2), (2, 2), (8, 1), (8, 2)): (False, "zeros"),  # LTX-2.3
}


class _Level(NamedTuple):
    name: str
    width: int
    positions: int  # 1 if it has no upsampler
    factor: int  # by which its upsampler narrows


def knows(entries: Entries) -> bool:
    """No other family with that first layer has blocks whose norms have no weights."""
    has_norms = any(name.startswith("decoder.") and ".norm1." in name for name in entries)
    return "decoder.conv_in.conv.weight" in entries and not has_norms


def read(source: Source) -> Reading:
    entries = ltx_original.renamed(source.entries)
    is_overridden = "_class_name" in source.config  # by a whole config of diffusers
    stated = {} if is_overridden else ltx_original.stated_settings(source.metadata)
    levels = [
        _level(entries, name) for name in reversed(shapes.parts(entries, "decoder.up_blocks"))
    ]
    upsamplers = tuple((level.positions, level.factor) for level in levels if level.positions > 1)
    settings = _decoder_settings(entries, levels)

    is_residual, padding = _PUBLISHED.get(upsamplers, (False, "reflect"))
    usual = {"upsample_residual": [is_residual] * len(levels), _PADDING: padding}
    open_names = () if upsamplers in _PUBLISHED else usual
    untold: dict[str, Any] = {name: usual[name] for name in open_names if name not in stated}
    shortcuts = stated.pop("upsample_residual", [is_residual] * len(upsamplers))
    settings["upsample_residual"] = _by_level(shortcuts, levels)

    outputs = shape(entries, "decoder.conv_out.conv.weight", 5)[0]
    patch = source.config.get("patch_size", stated.get("patch_size"))
    if patch is None and outputs != _COLOURS * _PATCH**2:
        untold["patch_size"] = patch = 1
    settings |= _sizes(outputs, _PATCH if patch is None else patch, upsamplers)

    kind = _kind(settings | stated | dict(source.config), upsamplers)
    shortcut = ".conv_shortcut.conv." if kind == _LTX_VIDEO else ".conv_shortcut."
    entries = shapes.renamed(entries, [(r"\.conv_shortcut\.(?:conv\.)?", shortcut)])
    if settings["timestep_conditioning"]:  # early conversions to diffusers left this constant out
        entries.setdefault(_MULTIPLIER, Entry((), lambda: torch.tensor(_USUAL_MULTIPLIER)))
    settings |= {"decoder_causal": False, _PADDING: padding, **stated}
    encoder = functools.partial(_encoder_settings, entries, kind, upsamplers)
    return Reading(kind, entries, settings, encoder, untold=untold, scaling={})


def _level(entries: Entries, name: str) -> _Level:
    width = _width(entries, name)
    if not has(entries, f"{name}.upsamplers."):
        return _Level(name, width, 1, 1)
    outputs, inputs, *_ = shape(entries, f"{name}.upsamplers.0.conv.conv.weight", 5)
    if outputs // width not in _STRIDES:
        raise InputError(f"{shapes.UNKNOWN}: {name} has another upsampler; {shapes.USE_FOLDER}")
    return _Level(name, width, outputs // width, inputs // width)


def _width(entries: Entries, stack: str) -> int:
    return shape(entries, f"{stack}.resnets.0.conv1.conv.weight", 5)[0]


def _decoder_settings(entries: Entries, levels: list[_Level]) -> dict[str, Any]:
    stacks = [*(level.name for level in levels), "decoder.mid_block"]
    strides = [_STRIDES.get(level.positions, _STRIDES[_ALL_AXES]) for level in levels]
    return {
        "latent_channels": shape(entries, "decoder.conv_in.conv.weight", 5)[1],
        "decoder_block_out_channels": [level.width * level.factor for level in levels],
        "decoder_layers_per_block": [shapes.length(entries, f"{name}.resnets") for name in stacks],
        "decoder_spatio_temporal_scaling": [level.positions > 1 for level in levels],
        "decoder_inject_noise": [
            f"{name}.resnets.0.per_channel_scale1" in entries for name in stacks
        ],
        "upsample_factor": [level.factor for level in levels],
        # diffusers lists this one alone from the coarsest level on.
        "upsample_type": [stride.name for stride in reversed(strides)],
        "timestep_conditioning": "decoder.scale_shift_table" in entries,
    }


def _by_level(shortcuts: list[bool], levels: list[_Level]) -> list[bool]:
    """diffusers also lists the levels that have no upsampler."""
    if len(shortcuts) != sum(level.positions > 1 for level in levels):
        raise InputError("the config in its metadata has other upsamplers than its weights")
    each = iter(shortcuts)
    return [level.positions > 1 and next(each) for level in levels]


def _sizes(outputs: int, patch: object, upsamplers: _Upsamplers) -> dict[str, int]:
    if not isinstance(patch, int) or patch < 1 or outputs % patch**2:
        raise InputError(
            f"the patch_size in its config must be an integer whose square divides {outputs}"
        )
    strides = [_STRIDES[positions] for positions, _ in upsamplers]
    return {
        "patch_size": patch,
        "in_channels": outputs // patch**2,
        "out_channels": outputs // patch**2,
        # The classes' own count takes every resampler for 2×2×2.
        "spatial_compression_ratio": patch * math.prod(stride.side for stride in strides),
        "temporal_compression_ratio": math.prod(stride.frames for stride in strides),
    }


def _kind(settings: Settings, upsamplers: _Upsamplers) -> str:
    """LTX-Video's class can only pad with zeros, and only upsample all three axes together."""
    if (named := settings.get("_class_name")) in (_LTX_VIDEO, _LTX_2):
        return str(named)
    modes = [settings.get(f"{half}_spatial_padding_mode") for half in ("encoder", "decoder")]
    needs_ltx_2 = any(mode not in (None, "zeros") for mode in modes) or any(
        positions != _ALL_AXES for positions, _ in upsamplers
    )
    # Of those whose upsamplers narrow, every LTX-Video takes a timestep, and LTX-2 does not.
    narrows = any(factor > 1 for _, factor in upsamplers)
    is_like_ltx_2 = narrows and not settings["timestep_conditioning"]
    return _LTX_2 if needs_ltx_2 or is_like_ltx_2 else _LTX_VIDEO


def _encoder_settings(entries: Entries, kind: str, upsamplers: _Upsamplers) -> Settings:
    levels = shapes.parts(entries, "encoder.down_blocks")
    stacks = [*levels, "encoder.mid_block"]
    widths = [_width(entries, name) for name in stacks]
    # Since 0.9.5, a downsampler folds positions into channels. Before, it had a stride.
    folding = [f"{name}.downsamplers.0.conv.conv.weight" for name in levels]
    types = [
        _STRIDES[width // shape(entries, name, 5)[0]].name if name in entries else "conv"
        for name, width in zip(folding, widths[1:], strict=True)
    ]
    if "conv" in types and any(positions != _ALL_AXES for positions, _ in upsamplers):
        raise InputError("diffusers' strided downsamplers halve all three axes")
    if kind == _LTX_2:
        block, widths = "LTX2VideoDownBlock3D", widths[1:]
    elif set(types) == {"conv"}:
        block, widths = "LTXVideoDownBlock3D", widths[:-1]
    else:
        block = "LTXVideo095DownBlock3D"
    return {
        "block_out_channels": widths,
        "down_block_types": [block] * len(levels),
        "downsample_type": types,
        "layers_per_block": [shapes.length(entries, f"{name}.resnets") for name in stacks],
        "spatio_temporal_scaling": [has(entries, f"{name}.downsamplers.") for name in levels],
    }
