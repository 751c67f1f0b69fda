"""Undoes the scaling that a pipeline gives a latent, and tells whether a latent still has it."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit import package_data
from labkit.errors import InputError
from labkit.vae.files import latent_layout
from labkit.vae.files.checkpoint import taesd


class Family(NamedTuple):
    kind: str  # its class in diffusers
    channels: int
    settings: dict[str, float] | None = None  # of its config. None if they are the class's defaults


# A single file has no config, so a user names its family. LTX's scaling is among its weights.
FAMILIES = {
    "sd": Family("AutoencoderKL", 4, {"scaling_factor": 0.18215}),
    "sdxl": Family("AutoencoderKL", 4, {"scaling_factor": 0.13025}),
    "sd3": Family("AutoencoderKL", 16, {"scaling_factor": 1.5305, "shift_factor": 0.0609}),
    "flux": Family("AutoencoderKL", 16, {"scaling_factor": 0.3611, "shift_factor": 0.1159}),
    "wan": Family("AutoencoderKLWan", 16),  # and Qwen-Image
    "qwen2.1": Family("AutoencoderKLQwenImage21", 64),
    "hunyuan1.5": Family("AutoencoderKLHunyuanVideo15", 32),
    "sana": Family("AutoencoderDC", 32, {"scaling_factor": 0.41407}),
}
CHOICES = ("none", "config", *FAMILIES)

# With SD's and SDXL's VAEs, flat colours, noise and photographs of 128 pixels a side have between
# 0.4 and 2.4 times the spread of the shipped photograph. These bounds leave a margin on both sides.
_LEAST_SHARE, _MOST_SHARE = 1 / 4, 3
# A scaling that changes the spread by less than this cannot be told from a change of picture.
_LEAST_GAIN = 2
_PHOTOGRAPH_SIDE_PX = 64


class Scaling(NamedTuple):
    """The VAE takes `latent * gain + offset`. Each has one number, or one for every channel."""

    gain: Tensor
    offset: Tensor

    def undo(self, latent: Tensor) -> Tensor:
        shape = (-1, *[1] * (latent.ndim - 2))
        return torch.addcmul(self.offset.view(shape), latent, self.gain.view(shape))

    def apply(self, latent: Tensor) -> Tensor:
        return Scaling(1 / self.gain, -self.offset / self.gain).undo(latent)

    @property
    def changes_nothing(self) -> bool:
        return bool((self.gain == 1).all() and (self.offset == 0).all())


def named(choice: str, vae: Any, channels: int) -> Scaling:
    """The scaling that one of CHOICES stands for."""
    if choice == "none":
        return _from_settings({}, channels)
    if choice == "config":
        if (scaling := of_vae(vae, channels)) is None:
            raise InputError(f"the VAE's file does not hold its scaling; {flags(vae, channels)}")
        return scaling
    kind, family_channels, settings = FAMILIES[choice]
    if family_channels != channels:
        raise InputError(
            f"--scaling {choice} is for latents of {family_channels} channels, not {channels}"
        )
    return _from_settings(settings or _defaults(kind), channels)


def of_vae(vae: Any, channels: int) -> Scaling | None:
    """None if the VAE came without the config that gives it."""
    # LTX keeps its means and deviations among the weights.
    settings = {**vae.config, **dict(vae.named_buffers(recurse=False))}
    given = [settings[name] for name in ("scaling_factor", "latents_std") if name in settings]
    if given and all(value is None for value in given):
        return None
    return _from_settings(settings, channels)


def of_ltx_in_comfy(vae: Any) -> Scaling:
    """ComfyUI's LTX VAE normalises by itself, so its saved latents are as a denoiser has them."""
    return Scaling(vae.latents_std.float().cpu(), vae.latents_mean.float().cpu())


def of_taesd_in_comfy(vae: Any) -> Scaling | None:
    """That of the full VAE that it stands in for. None unless it came from ComfyUI's file."""
    if not (factor := vae.config.get(taesd.SCALE)):
        return None
    settings = {"scaling_factor": factor, "shift_factor": vae.config.get(taesd.SHIFT)}
    return _from_settings(settings, vae.config.latent_channels)


def flags(vae: Any, channels: int) -> str:
    """What to tell a user whose latent's scaling is not known."""
    if latent_layout.is_ltx(vae):  # whose pipelines differ in what they return
        return (
            "give --scaling none if the latent is as vae.decode takes it and LTX-2's pipelines "
            "return it, or --scaling config if it is scaled, as a denoiser has it"
        )
    if of_vae(vae, channels) is not None:
        scaled = "--scaling config"
    else:
        fitting = [
            f"--scaling {name}"
            for name, family in FAMILIES.items()
            if (family.kind, family.channels) == (type(vae).__name__, channels)
        ]
        scaled = " or ".join(fitting or ["--scaling config and the VAE's --config"])
    return (
        f"give {scaled} if the latent is scaled, as a diffusers pipeline returns it, "
        "or --scaling none if it is as vae.decode takes it"
    )


def spread(latent: Tensor) -> float:
    """The root mean square. Unlike the deviation, it does not vanish for a flat picture."""
    return torch.linalg.vector_norm(latent, dtype=torch.float64).item() / math.sqrt(latent.numel())


def is_scaled(latent: Tensor, vae: Any, scaling: Scaling | None) -> bool | None:
    """None unless the latent's spread rules out one of the two answers."""
    gain = math.inf if scaling is None else scaling.gain.mean().item()
    if gain < _LEAST_GAIN:
        return None
    found, usual_if_scaled = spread(latent), 1.0  # which is what a scaling is chosen to give
    # The encoder is asked, since a VAE that its user trained often keeps SD's factor by default.
    if 1 / _LEAST_SHARE < gain < math.inf and (usual := _photographs_spread(vae)):
        if found < usual * _LEAST_SHARE:
            return True
        usual_if_scaled = usual / gain
    return False if found > usual_if_scaled * _MOST_SHARE else None


def _photographs_spread(vae: Any) -> float | None:
    import diffusers
    import numpy as np
    from PIL import Image, ImageOps

    is_plain = isinstance(vae, diffusers.AutoencoderKL) and vae.config.in_channels == 3
    if not is_plain or vae.encoder is None:
        return None
    with Image.open(package_data.PHOTOGRAPH) as picture:
        pixels = np.array(ImageOps.fit(picture, (_PHOTOGRAPH_SIDE_PX, _PHOTOGRAPH_SIDE_PX)))
    image = torch.from_numpy(pixels).permute(2, 0, 1)[None].to(vae.device) / 127.5 - 1
    with torch.no_grad():
        return spread(vae.encode(image).latent_dist.mode().cpu())


def _defaults(kind: str) -> dict[str, Any]:
    import diffusers

    parameters = inspect.signature(getattr(diffusers, kind).__init__).parameters
    return {name: parameter.default for name, parameter in parameters.items()}


def _from_settings(settings: Mapping[str, Any], channels: int) -> Scaling:
    def numbers(name: str, default: float) -> Tensor:
        value = settings.get(name)
        try:
            values = torch.as_tensor(default if value is None else value).float().cpu().flatten()
        except (RuntimeError, TypeError, ValueError):
            raise InputError(f"the VAE's {name} is not made of numbers") from None
        if len(values) not in (1, channels):
            raise InputError(
                f"the VAE's {name} has {len(values)} numbers, and the latent {channels} channels; "
                "undo the scaling before saving, and give --scaling none"
            )
        return values

    factor = numbers("scaling_factor", 1)
    if settings.get("latents_mean") is None or settings.get("latents_std") is None:
        return Scaling(1 / factor, numbers("shift_factor", 0))
    return Scaling(numbers("latents_std", 1) / factor, numbers("latents_mean", 0))
