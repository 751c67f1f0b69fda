"""What every family's reader takes and gives, and the questions that it asks of the tensors."""

import re
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from labkit.errors import InputError
from labkit.vae.files.tensor_file import Entry

Entries = dict[str, Entry]
Settings = Mapping[str, Any]
# Each is a pattern and its replacement. They apply in order, and leave diffusers' own names alone.
Renames = list[tuple[str, str | Callable[[re.Match[str]], str]]]

INDEX = r"(\d{1,4})"
MAX_REPEATS = 16  # of levels, and of blocks in a level
UNKNOWN = "its VAE is not of the SD, Flux, Wan, Qwen, LTX, Hunyuan 1.5, DC-AE or TAESD families"
USE_FOLDER = "give its diffusers folder instead"
# Without this, the classes' defaults, such as SD's and Wan 2.1's, would pass for the file's.
_NO_SCALING = dict.fromkeys(("scaling_factor", "latents_mean", "latents_std"))
_NOTHING: Settings = MappingProxyType({})


class Source(NamedTuple):
    entries: Entries  # of the VAE alone, without a checkpoint's prefix
    metadata: Mapping[str, str]  # of a safetensors file
    config: Settings  # the user's, which overrides what is read


class Reading(NamedTuple):
    """What the file says."""

    kind: str  # a class of diffusers
    entries: Entries  # under that class's names
    settings: Settings  # of the decoder, with any encoder that suits it
    # Called if that is not the file's encoder. It may raise, since a file need not have one.
    encoder_settings: Callable[[], Settings]
    untold: Settings = _NOTHING  # settings that the file leaves open, with their usual values
    scaling: Settings = _NO_SCALING  # for a file that comes without a diffusers config
    extras: Settings = _NOTHING  # for the VAE's config, though its class does not take them


def renamed(entries: Entries, renames: Renames) -> Entries:
    def new(name: str) -> str:
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        return name

    result = {new(name): entry for name, entry in entries.items()}
    if len(result) < len(entries):
        raise InputError("it holds some weights twice, in different layouts")
    return result


def shape(entries: Entries, name: str, ndim: int) -> tuple[int, ...]:
    if name not in entries:
        raise InputError(f"it lacks the weight {name}, or {UNKNOWN}; {USE_FOLDER}")
    if len(sides := entries[name].shape) != ndim or not all(sides):
        raise InputError(f"{UNKNOWN}: {name} is {list(sides)}; {USE_FOLDER}")
    return sides


def has(entries: Entries, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in entries)


def indices(names: Iterable[str], pattern: str) -> set[int]:
    return {int(match[1]) for name in names if (match := re.match(pattern, name))}


def length(entries: Entries, prefix: str, limit: int = MAX_REPEATS) -> int:
    """Of the list of layers whose names are `prefix`, a dot and a number. Zero if there is none."""
    count = 1 + max(indices(entries, rf"{re.escape(prefix)}\.{INDEX}\."), default=-1)
    if count > limit:
        raise InputError(f"{UNKNOWN}: {prefix} has over {limit} parts; {USE_FOLDER}")
    return count


def parts(entries: Entries, prefix: str) -> list[str]:
    """The names in such a list. It has a first one, whose absence `shape` then reports."""
    return [f"{prefix}.{index}" for index in range(length(entries, prefix) or 1)]


def up_levels(entries: Entries, weight: str, ndim: int) -> tuple[list[int], int]:
    """The widths from the finest level on, and diffusers' count of blocks, which leaves one out."""
    levels = parts(entries, "decoder.up_blocks")
    widths = [shape(entries, f"{level}.resnets.0.{weight}", ndim)[0] for level in levels]
    return widths[::-1], max(length(entries, f"{level}.resnets") for level in levels) - 1
