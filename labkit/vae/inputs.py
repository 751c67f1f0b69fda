"""Refuses an input that the VAE cannot take, and says why. Unpacks ComfyUI's latent for Flux.2."""

import math
from numbers import Real
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from labkit.errors import InputError
from labkit.vae.direction import DECODE, Direction
from labkit.vae.graph.network import Graph

_FAMILIES_BY_CHANNELS = {
    4: "SD 1.5 or SDXL",
    16: "SD3, Flux or Wan",
    32: "Flux.2, HunyuanVideo 1.5 or DC-AE",
    48: "Wan 2.2 5B",
    64: "Qwen-Image 2.1",
    128: "LTX, or Flux.2 in ComfyUI",
}


def check_kind(x: object, direction: Direction) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"the {direction.input} must be a floating-point tensor, not {kind}")


def timestep(temb: object, latent: Tensor) -> Tensor | float:
    """A tensor is copied, since a stream reads it later."""
    if isinstance(temb, Tensor) and (temb.numel(),) in ((1,), latent.shape[:1]):
        return temb.clone()
    if isinstance(temb, Real) and not isinstance(temb, bool) and math.isfinite(temb):
        return float(temb)
    found = f"a tensor of shape {list(temb.shape)}" if isinstance(temb, Tensor) else repr(temb)
    raise InputError(f"temb must be a number, or a tensor with one for each item, not {found}")


def check_shape(x: Tensor, graph: Graph, direction: Direction) -> None:
    check_sides(x, graph.channels, is_causal=graph.has_time, direction=direction)
    *_, height, width = x.shape
    size = f"this {direction.input} is {width}×{height}, and this VAE takes sides"
    if min(height, width) < (least := graph.least_side):
        raise InputError(f"{size} of at least {least}")
    if height % (multiple := graph.side_multiple) or width % multiple:
        raise InputError(f"{size} that are multiples of {multiple}")


def check_sides(
    x: Tensor, channels: int, *, is_causal: bool, direction: Direction = DECODE
) -> None:
    shape, noun = list(x.shape), direction.input
    if x.ndim in (4, 5) and shape[1] != channels:
        families = _FAMILIES_BY_CHANNELS.get(shape[1]) if direction == DECODE else None
        like = f", like {families}" if families else ""
        raise InputError(f"this {noun} has {shape[1]} channels{like}; this VAE takes {channels}")
    if is_causal and x.ndim != 5:
        raise InputError(
            f"this VAE takes [batch, {channels}, frames, height, width], not {shape}; "
            "an image is a clip of one frame"
        )
    if x.ndim not in (4, 5):
        raise InputError(f"this VAE takes [batch, {channels}, height, width], not {shape}")
    if not x.numel():
        raise InputError(f"this {noun} is empty: its shape is {shape}")


def unpacked(latent: Tensor, bn: Any) -> Tensor:
    """Flux.2's denoiser sees patches of 2×2 as channels, after the batch norm `bn`."""
    mean, variance = (
        each.to(latent.device).float()[:, None, None] for each in (bn.running_mean, bn.running_var)
    )
    return F.pixel_shuffle(latent * (variance + bn.eps).sqrt() + mean, 2)
