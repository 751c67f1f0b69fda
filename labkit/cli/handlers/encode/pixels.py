"""A file's frames as a VAE takes them: cropped, in its colours, and from -1 to 1."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from labkit.cli.handlers.encode.frames import Frames
from labkit.errors import InputError
from labkit.vae.files import latent_layout, latent_writer

_LUMA = 0.299, 0.587, 0.114  # as Pillow makes grey
_WAN_FRAMES = 4
_ALPHA_NOTE = "its transparency is dropped"


class Intake(NamedTuple):
    """What a VAE takes."""

    colours: int
    multiple_px: int  # of each side
    group: int | None  # the frames for each latent frame after the first. None for an image VAE


def intake_of(vae: Any) -> Intake:
    settings = {**vae.config, **vars(vae)}
    colours = settings.get("in_channels") or settings.get("input_channels") or 3
    if "z_dim" in settings:  # Wan counts each pixel of a patch
        colours //= (settings.get("patch_size") or 1) ** 2
    if colours not in (1, 3, 4):
        raise InputError(f"this VAE takes {colours} channels, and not grey, RGB or RGBA")
    is_for_video = latent_layout.is_for_video(vae)
    return Intake(
        colours,
        latent_layout.pixels_per_latent(vae) * latent_writer.patch_side(vae),
        settings.get("temporal_compression_ratio", _WAN_FRAMES) if is_for_video else None,
    )


def pieces(frames: Frames, intake: Intake) -> Iterator[Tensor]:
    """[1, colours, frames, height, width] for each latent frame. Adds notes on what is left out."""
    group, count = [], 0
    for count, pixels in enumerate(_cropped(frames, intake.multiple_px), 1):
        if intake.colours < pixels.shape[2] == 4 and _ALPHA_NOTE not in frames.notes:
            alpha = pixels[..., 3]
            frames.notes += [_ALPHA_NOTE] if alpha.min() < _white(alpha) else []
        group.append(_in_colours(pixels, intake.colours))
        if (count - 1) % (intake.group or 1) == 0:
            yield torch.stack(group, 1)[None]
            group = []
    if not count:
        raise InputError("it holds no frame")
    if group:
        frames.notes.append(
            f"only {count - len(group)} of its {count} frames are encoded, "
            f"since this VAE takes 1 + {intake.group}k"
        )


def _cropped(frames: Frames, multiple_px: int) -> Iterator[np.ndarray]:
    """Around the centre, as ComfyUI does."""
    size = None
    for pixels in frames.arrays:
        height, width, _ = pixels.shape
        rows, columns = (side - side % multiple_px for side in (height, width))
        if size is None:
            size = f"{width}x{height}"
            if not rows or not columns:
                raise InputError(f"it is {size}, and this VAE needs sides of {multiple_px} or more")
            if (rows, columns) != (height, width):
                frames.notes.append(f"cropped from {size} to {columns}x{rows}")
        elif size != f"{width}x{height}":
            raise InputError(f"its frames change from {size} to {width}x{height}")
        top, left = (height - rows) // 2, (width - columns) // 2
        yield pixels[top : top + rows, left : left + columns]


def _in_colours(pixels: np.ndarray, colours: int) -> Tensor:
    planes = np.ascontiguousarray(pixels[..., : max(colours, 3)].transpose(2, 0, 1), np.float32)
    values = torch.from_numpy(planes).mul_(2 / _white(pixels)).sub_(1)
    if colours == 1:
        return torch.tensordot(torch.tensor([_LUMA]), values, 1)
    if colours > len(values):
        return torch.cat([values, torch.ones_like(values[:1])])  # opaque
    return values


def _white(pixels: np.ndarray) -> int:
    return 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
