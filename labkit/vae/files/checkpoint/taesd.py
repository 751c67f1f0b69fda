"""TAESD, and its versions for SDXL, SD3 and Flux.1. A file may hold either half, or both."""

import functools
import itertools
import math
import re

from labkit.errors import InputError
from labkit.vae.files.checkpoint import shapes
from labkit.vae.files.checkpoint.shapes import INDEX, Entries, Reading, Settings, Source, has, shape

_BLOCK = re.compile(r"(?:(?:taesd_)?(?:de|en)coder\.(?:layers\.)?)?\d\.conv\.0\.weight")
_RENAMES: shapes.Renames = [
    (r"^taesd_", ""),  # ComfyUI's
    (rf"^encoder\.{INDEX}\.", r"encoder.layers.\1."),
    # The original counts the clamp that comes first as a layer.
    (rf"^decoder\.{INDEX}\.", lambda m: f"decoder.layers.{int(m[1]) - 1}."),
]
# ComfyUI's file also holds the scaling that a latent needs before TAESD takes it.
SCALE, SHIFT = "vae_scale", "vae_shift"
_PUBLISHED_WIDTH = 64  # no shape tells the activation, which is ReLU in those


def knows(entries: Entries) -> bool:
    return any(map(_BLOCK.fullmatch, entries))


def read(source: Source) -> Reading:
    entries = source.entries
    extras = {name: _number(entries, name) for name in (SCALE, SHIFT) if name in entries}
    entries = {name: entry for name, entry in entries.items() if name not in extras}
    # In a file of one half, the numbers are bare, and only the encoder's start at zero.
    bare_half = "encoder" if "0.weight" in entries else "decoder"
    entries = shapes.renamed(entries, [(r"^(?=\d)", f"{bare_half}."), *_RENAMES])
    half = "decoder" if has(entries, "decoder.") else "encoder"
    inputs, width, outputs, blocks = _half(entries, half)
    colours, channels = (outputs, inputs) if half == "decoder" else (inputs, outputs)
    settings = {
        "in_channels": colours,
        "out_channels": colours,
        "latent_channels": channels,
        **_sizes("encoder", width, blocks),
        **_sizes("decoder", width, blocks),
    }
    return Reading(
        "AutoencoderTiny",
        entries,
        settings,
        functools.partial(_encoder_settings, entries),
        untold={} if width == _PUBLISHED_WIDTH else {"act_fn": "relu"},
        scaling={},
        extras=extras,
    )


def _number(entries: Entries, name: str) -> float:
    is_single = math.prod(entries[name].shape) == 1
    if not is_single or not math.isfinite(value := entries[name].floats(name).item()):
        raise InputError(f"its {name} is not a single finite number")
    return value


def _half(entries: Entries, half: str) -> tuple[int, int, int, list[int]]:
    """Its input channels, width and output channels, and the blocks in each of its levels."""
    count = shapes.length(entries, f"{half}.layers", shapes.MAX_REPEATS**2)
    layers = [f"{half}.layers.{index}" for index in range(count)]
    width, inputs, *_ = shape(entries, f"{half}.layers.0.weight", 4)
    # A plain convolution lies before and after each level's blocks.
    convs = [index for index, layer in enumerate(layers) if f"{layer}.weight" in entries]
    levels = [layers[start:end] for start, end in itertools.pairwise(convs)]
    blocks = [[layer for layer in level if has(entries, f"{layer}.conv.")] for level in levels]
    widths = {
        shape(entries, f"{block}.conv.0.weight", 4)[:2] for level in blocks for block in level
    }
    is_plain = widths == {(width, width)} and not any(".pool." in name for name in entries)
    if not is_plain or len(levels) > shapes.MAX_REPEATS:
        raise InputError(
            "it is a kind of TAESD that diffusers' AutoencoderTiny cannot hold, as are those for "
            "Flux.2, Sana and video"
        )
    outputs = shape(entries, f"{layers[-1]}.weight", 4)[0]
    return inputs, width, outputs, [len(level) for level in blocks]


def _sizes(half: str, width: int, blocks: list[int]) -> Settings:
    return {f"{half}_block_out_channels": [width] * len(blocks), f"num_{half}_blocks": blocks}


def _encoder_settings(entries: Entries) -> Settings:
    colours, width, _, blocks = _half(entries, "encoder")
    return {"in_channels": colours, **_sizes("encoder", width, blocks)}
