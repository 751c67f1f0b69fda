"""Picture quality, which takes trained weights and a real photograph."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from labkit import devices, package_data
from labkit.errors import InputError
from labkit.suites.vae.image_models import Checkpoint, by_engine, checked_graph, decoder_graph
from labkit.vae.decoder import Decoder
from labkit.vae.direction import DECODE, ENCODE
from labkit.vae.encoder import Encoder
from labkit.vae.files.models import load_vae

_SATURATION = 4  # standard deviations, as strong guidance leaves in a latent
_FAINT_NOISE = 0.003  # standard deviations: enough that no two pixels round alike


class Quality(NamedTuple):
    psnr_db: float
    largest_error: float  # as a share of the range from black to white


class Photograph:
    """The shipped photograph through `checkpoint` or the demo VAE, decoded whole in fp32."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, *, quick: bool) -> None:
        self.vae = _load(checkpoint, device)
        self.scale = max(decoder_graph(self.vae, checkpoint).scales.values())
        self.original = pixels(self.scale, device, quick=quick)
        with torch.no_grad(), devices.fp32_as(device, "ieee"):
            self.latent = self.vae.encode(self.original).latent_dist.mode()
            self.whole = self.vae.decode(self.latent).sample

    def quality(self, image: Tensor) -> Quality:
        """Against the whole decode."""
        return quality(image, self.whole)


class RoundTrip(NamedTuple):
    """The photograph, encoded to its distribution's mode and decoded again."""

    image: Tensor
    latent_error: float  # relative to diffusers' latent in fp32


@torch.no_grad()
def round_trips(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, *, quick: bool
) -> tuple[Tensor, dict[str, RoundTrip]]:
    """The photograph, and what diffusers and labkit make of it with weights in `dtype`.

    A video VAE takes it as a clip of one frame.
    """
    vae = _load(checkpoint, device)
    graph = checked_graph(vae, checkpoint, ENCODE)
    checked_graph(vae, checkpoint, DECODE)
    original = pixels(max(graph.scales.values()), device, quick=quick)
    x = original[:, :, None] if graph.has_time else original
    with devices.fp32_as(device, "ieee"):
        exact = vae.encode(x).latent_dist.mode()

    def result(latent: Tensor, image: Tensor) -> RoundTrip:
        error = (latent.float() - exact).norm() / exact.norm()
        return RoundTrip(image.float().reshape(original.shape), error.item())

    vae, x = nn.Module.to(vae, dtype), x.to(dtype)
    latent = vae.encode(x).latent_dist.mode()
    results = {"diffusers": result(latent, vae.decode(latent).sample)}
    latent = by_engine(Encoder(vae), x).chunk(2, 1)[0]
    results["labkit"] = result(latent, by_engine(Decoder(vae), latent))
    return original, results


def quality(image: Tensor, reference: Tensor) -> Quality:
    """Both are from −1 to 1."""
    error = (image.double() - reference).abs() / 2
    squared = error.square().mean().item()
    return Quality(-10 * math.log10(squared) if squared else math.inf, error.max().item())


def hard_latents(latent: Tensor) -> dict[str, Tensor]:
    """A photograph's latent, and others of its size that stretch a precision's range."""
    axes, generator = tuple(range(2, latent.ndim)), torch.Generator().manual_seed(0)
    mean, deviation = latent.mean(axes, keepdim=True), latent.std()
    noise = torch.randn(latent.shape, generator=generator).to(latent) * deviation
    return {
        "photograph": latent,
        "flat": mean.expand_as(latent).contiguous(),
        "nearly flat": mean + _FAINT_NOISE * noise,
        "saturated": (latent - mean).sign() * (_SATURATION * deviation),
        "noisy": noise,
    }


def pixels(
    multiple: int, device: torch.device, *, quick: bool = False, side: int | None = None
) -> Tensor:
    """The photograph from −1 to 1. Its sides are multiples of `multiple`, and at most `side`."""
    from PIL import Image

    with Image.open(package_data.PHOTOGRAPH) as picture:
        colours = torch.from_numpy(np.array(picture.reduce(3 if quick else 1)))
    for axis, length in enumerate(colours.shape[:2]):
        kept = min(length, side or length)
        colours = colours.narrow(axis, (length - kept) // 2, kept - kept % multiple)
    return colours.permute(2, 0, 1)[None].to(device) / 127.5 - 1


def _load(checkpoint: Checkpoint, device: torch.device) -> Any:
    vae = load_vae(package_data.DEMO_VAE if checkpoint is None else checkpoint)
    if getattr(vae, "encoder", None) is None:
        raise InputError(f"cannot study {checkpoint}: it has no encoder for the photograph")
    return nn.Module.to(vae, device, torch.float32).requires_grad_(False)
