"""Refuses a latent that the VAE cannot take, and says why."""

from torch import Tensor

from labkit._errors import InputError
from labkit.decode._steps import Steps, is_causal, latent_channels

_FAMILIES_BY_CHANNELS = {
    4: "SD 1.5 or SDXL",
    16: "SD3, Flux.1 or Wan",
    32: "Flux.2",
    48: "Wan 2.2 5B",
}


def check_kind(latent: object) -> None:
    if not isinstance(latent, Tensor) or not latent.is_floating_point():
        kind = latent.dtype if isinstance(latent, Tensor) else type(latent).__name__
        raise InputError(f"a latent is a floating-point tensor, not {kind}")


def check_shape(latent: Tensor, steps: Steps) -> None:
    shape, channels = list(latent.shape), latent_channels(steps)
    if is_causal(steps) and latent.ndim != 5:
        raise InputError(
            f"this VAE takes [batch, {channels}, frames, height, width], not {shape}; "
            "an image is a clip of one frame"
        )
    if latent.ndim not in (4, 5):
        raise InputError(f"this VAE takes [batch, {channels}, height, width], not {shape}")
    if shape[1] != channels:
        like = f", like {families}" if (families := _FAMILIES_BY_CHANNELS.get(shape[1])) else ""
        raise InputError(f"this latent has {shape[1]} channels{like}; this VAE takes {channels}")
    if not latent.numel():
        raise InputError(f"this latent is empty: its shape is {shape}")
