"""The axes and sizes of a diffusers VAE's latent, which its classes tell in no common way."""

from typing import Any

from torch import nn

_LTX = ("AutoencoderKLLTXVideo", "AutoencoderKLLTX2Video")


def is_ltx(vae: Any) -> bool:
    return type(vae).__name__ in _LTX


def is_taesd(vae: Any) -> bool:
    return type(vae).__name__ == "AutoencoderTiny"


def is_for_video(vae: Any) -> bool:
    return any(isinstance(module, nn.Conv3d) for module in vae.modules())


def takes_one_frame(vae: Any) -> bool:
    """Qwen-Image 2.1 is for images, but diffusers' class takes each as a clip of one frame."""
    return type(vae).__name__ == "AutoencoderKLQwenImage21"


def channels(vae: Any) -> int | None:
    """None for the few configs that do not name them."""
    return vae.config.get("latent_channels") or vae.config.get("z_dim")


def pixels_per_latent(vae: Any) -> int:
    ratio = vars(vae).get("spatial_compression_ratio")
    return ratio or 2 ** (len(vae.config.get("block_out_channels") or [0]) - 1)
