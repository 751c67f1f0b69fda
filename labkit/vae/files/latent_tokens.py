"""The packed latents of some pipelines: a token for each patch of 2×2, or for each position."""

import math
import re
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from labkit import text_files
from labkit.errors import InputError
from labkit.vae.files import latent_layout
from labkit.vae.files.latent_layout import pixels_per_latent

Size = tuple[int, int]  # a picture's width and height in pixels

_LEAST_CHANNELS = 16  # no pipeline packs the latent of a VAE with fewer
_MAX_SHOWN = 3


def parse_size(text: str) -> Size:
    if not (match := re.fullmatch(r"\s*(\d{1,6})\s*[x×]\s*(\d{1,6})\s*", text.lower())):
        raise InputError(
            f"--size is a width and a height, as 1216x832, not {text_files.quoted(text)}"
        )
    return int(match[1]), int(match[2])


def is_packed(latent: Tensor, vae: Any, channels: int, size: Size | None) -> bool:
    """Whether it is [batch, tokens, a patch's channels], or one item of that."""
    has_tokens = latent.ndim in (2, 3) and latent.shape[-1] == channels * _patch(vae) ** 2
    if not has_tokens or channels < _LEAST_CHANNELS or not latent.numel():
        if size is not None:
            raise InputError(
                f"--size is for a packed latent, and {list(latent.shape)} is not one for this VAE"
            )
        return False
    if latent.ndim == 2 or latent.shape[0] != channels:
        return True
    width_px, height_px = (side * pixels_per_latent(vae) for side in latent.shape[:0:-1])
    if size is None:
        raise InputError(
            f"a latent of {list(latent.shape)} could be {channels} packed pictures or a plain one; "
            f"give the picture's --size, which is {width_px}x{height_px} if it is plain"
        )
    return size != (width_px, height_px)


def unpacked(latent: Tensor, vae: Any, size: Size | None) -> Tensor:
    """With a latent's axes. Flux.2's patches stay as channels, since its scaling is theirs."""
    tokens, token_px = latent.shape[-2], _patch(vae) * pixels_per_latent(vae)
    is_clip = latent_layout.is_ltx(vae)
    # A square number of tokens settles nothing: 1024x1024 and 2048x512 have as many.
    if size is None:
        such_as = "" if is_clip else f", such as {_sizes(tokens, token_px)}"
        raise InputError(
            "this latent is packed, and does not hold its picture's size; give --size "
            f"WIDTHxHEIGHT{such_as}"
        )
    # Pipelines round down too, and Qwen-Image 2.1's to an even number of tokens.
    step = 2 if latent_layout.takes_one_frame(vae) else 1
    columns, rows = (side_px // (token_px * step) * step for side_px in size)
    takes = f"--size {size[0]}x{size[1]} takes {rows * columns} tokens"
    if is_clip:
        if not rows * columns or tokens % (rows * columns):
            raise InputError(f"{takes} for each frame, and this latent has {tokens}")
        frames = tokens // (rows * columns)
        return (
            latent.reshape(-1, frames, rows, columns, latent.shape[-1]).movedim(-1, 1).contiguous()
        )
    if rows * columns != tokens:
        raise InputError(
            f"{takes}, and this latent has {tokens}, as for {_sizes(tokens, token_px)}"
        )
    grid = latent.reshape(-1, rows, columns, latent.shape[-1]).movedim(-1, 1).contiguous()
    if hasattr(vae, "bn"):
        return grid
    grid = F.pixel_shuffle(grid, _patch(vae))
    return grid[:, :, None] if latent_layout.is_for_video(vae) else grid


def _patch(vae: Any) -> int:
    return 1 if latent_layout.is_ltx(vae) or latent_layout.takes_one_frame(vae) else 2


def _sizes(tokens: int, token_px: int) -> str:
    """Those with so many tokens that are nearest to a square."""
    sizes: list[str] = []
    for short in range(math.isqrt(tokens), 0, -1):
        if tokens % short == 0:
            long_px, short_px = tokens // short * token_px, short * token_px
            sizes += f"{long_px}x{short_px}", f"{short_px}x{long_px}"
    return " or ".join(list(dict.fromkeys(sizes))[:_MAX_SHOWN])
