"""Refuses a latent that the VAE cannot take, and says why. Unpacks one of ComfyUI's for Flux.2."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from labkit.decode._steps import Steps, is_causal, latent_channels
from labkit.errors import InputError

_FAMILIES_BY_CHANNELS = {
    4: "SD 1.5 or SDXL",
    16: "SD3, Flux or Wan",
    32: "Flux.2",
    48: "Wan 2.2 5B",
    128: "LTX, or Flux.2 in ComfyUI",
}


def check_kind(latent: object) -> None:
    if not isinstance(latent, Tensor) or not latent.is_floating_point():
        kind = latent.dtype if isinstance(latent, Tensor) else type(latent).__name__
        raise InputError(f"a latent is a floating-point tensor, not {kind}")


def check_shape(latent: Tensor, steps: Steps) -> None:
    check_sides(latent, latent_channels(steps), is_causal=is_causal(steps))


def check_sides(latent: Tensor, channels: int, *, is_causal: bool) -> None:
    shape = list(latent.shape)
    if latent.ndim in (4, 5) and shape[1] != channels:
        like = f", like {families}" if (families := _FAMILIES_BY_CHANNELS.get(shape[1])) else ""
        raise InputError(f"this latent has {shape[1]} channels{like}; this VAE takes {channels}")
    if is_causal and latent.ndim != 5:
        raise InputError(
            f"this VAE takes [batch, {channels}, frames, height, width], not {shape}; "
            "an image is a clip of one frame"
        )
    if latent.ndim not in (4, 5):
        raise InputError(f"this VAE takes [batch, {channels}, height, width], not {shape}")
    if not latent.numel():
        raise InputError(f"this latent is empty: its shape is {shape}")


def unpacked(latent: Tensor, bn: Any) -> Tensor:
    """Flux.2's denoiser sees patches of 2×2 as channels, after the batch norm `bn`."""
    mean, variance = (
        each.to(latent.device).float()[:, None, None] for each in (bn.running_mean, bn.running_var)
    )
    return F.pixel_shuffle(latent * (variance + bn.eps).sqrt() + mean, 2)
