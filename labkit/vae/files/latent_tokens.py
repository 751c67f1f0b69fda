"""The packed latents of Flux's and Qwen-Image's pipelines: a token for each patch of 2×2."""

import math
import re
from typing import Any

from torch import Tensor

from labkit import text_files
from labkit.errors import InputError

Size = tuple[int, int]  # a picture's width and height in pixels

_PATCH = 2
_LEAST_CHANNELS = 16  # no pipeline packs the latent of a VAE with fewer
_MAX_SHOWN = 3


def parse_size(text: str) -> Size:
    if not (match := re.fullmatch(r"\s*(\d{1,6})\s*[x×]\s*(\d{1,6})\s*", text.lower())):
        raise InputError(
            f"--size is a width and a height, as 1216x832, not {text_files.quoted(text)}"
        )
    return int(match[1]), int(match[2])


def is_packed(latent: Tensor, vae: Any, channels: int, size: Size | None) -> bool:
    """Whether it is [batch, tokens, 4 × channels], or one item of that."""
    has_tokens = latent.ndim in (2, 3) and latent.shape[-1] == channels * _PATCH**2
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


def as_grid(latent: Tensor, vae: Any, size: Size | None) -> Tensor:
    """The tokens as [batch, 4 × channels, rows, columns]."""
    tokens, token_px = latent.shape[-2], _PATCH * pixels_per_latent(vae)
    # A square number of tokens settles nothing: 1024x1024 and 2048x512 have as many.
    if size is None:
        raise InputError(
            "this latent is packed, and does not hold its picture's size; give --size "
            f"WIDTHxHEIGHT, such as {_sizes(tokens, token_px)}"
        )
    columns, rows = (side_px // token_px for side_px in size)  # pipelines round down too
    if rows * columns != tokens:
        raise InputError(
            f"--size {size[0]}x{size[1]} takes {rows * columns} tokens, and this latent has "
            f"{tokens}, as for {_sizes(tokens, token_px)}"
        )
    return latent.reshape(-1, rows, columns, latent.shape[-1]).permute(0, 3, 1, 2).contiguous()


def _sizes(tokens: int, token_px: int) -> str:
    """Those with so many tokens that are nearest to a square."""
    sizes: list[str] = []
    for short in range(math.isqrt(tokens), 0, -1):
        if tokens % short == 0:
            long_px, short_px = tokens // short * token_px, short * token_px
            sizes += f"{long_px}x{short_px}", f"{short_px}x{long_px}"
    return " or ".join(list(dict.fromkeys(sizes))[:_MAX_SHOWN])


def pixels_per_latent(vae: Any) -> int:
    ratio = vars(vae).get("spatial_compression_ratio")
    return ratio or 2 ** (len(vae.config.get("block_out_channels") or [0]) - 1)
