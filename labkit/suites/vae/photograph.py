"""Picture quality, which takes trained weights and a real photograph."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from labkit import devices, package_data
from labkit.errors import InputError
from labkit.suites.vae import image_models
from labkit.suites.vae.image_models import Checkpoint, by_engine, checked_graph
from labkit.vae.decoder import Decoder
from labkit.vae.direction import DECODE, ENCODE
from labkit.vae.encoder import Encoder
from labkit.vae.files.models import load_vae
from labkit.vae.graph.network import Graph

_SATURATION = 4  # standard deviations, as strong guidance leaves in a latent
_FAINT_NOISE = 0.003  # standard deviations: enough that no two pixels round alike


class Quality(NamedTuple):
    psnr_db: float
    largest_error: float  # as a share of the range from black to white


class Photograph:
    """The shipped photograph through `checkpoint` or the demo VAE, decoded whole in fp32."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, *, quick: bool) -> None:
        self.vae = _load(checkpoint, device)
        graph = checked_graph(self.vae, checkpoint, DECODE)
        if graph.links_frames:
            raise image_models.other_kind(checkpoint, is_video=True)
        self.scale = max(graph.scales.values())
        self.original = pixels(self.scale, device, quick=quick)
        with torch.no_grad(), devices.fp32_as(device, "ieee"):
            self.latent = _mode(self.vae, _as_input(self.original, graph))
            self.whole = image_models.decode(self.vae, self.latent)

    def quality(self, image: Tensor) -> Quality:
        """Against the whole decode."""
        return quality(image, self.whole)


class RoundTrip(NamedTuple):
    """The photograph, encoded to its likeliest latent and decoded again."""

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
    original = pixels(max(graph.scales.values()), device, quick=quick)
    x = _as_input(original, checked_graph(vae, checkpoint, DECODE))
    with devices.fp32_as(device, "ieee"):
        exact = _mode(vae, x)

    def result(latent: Tensor, image: Tensor) -> RoundTrip:
        error = (latent.float() - exact).norm() / exact.norm()
        return RoundTrip(colours(image).float(), error.item())

    vae, x = nn.Module.to(vae, dtype), x.to(dtype)
    latent = _mode(vae, x)
    results = {"diffusers": result(latent, image_models.decode(vae, latent))}
    latent = by_engine(Encoder(vae), x)[:, : latent.shape[1]]  # any log-variances follow
    results["labkit"] = result(latent, by_engine(Decoder(vae), latent))
    return original, results


def colours(image: Tensor) -> Tensor:
    """Without any alpha, and without the axis of a single frame."""
    return image[:, :3].flatten(2, -2)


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
        levels = torch.from_numpy(np.array(picture.reduce(3 if quick else 1)))
    for axis, length in enumerate(levels.shape[:2]):
        kept = min(length, side or length)
        levels = levels.narrow(axis, (length - kept) // 2, kept - kept % multiple)
    return levels.permute(2, 0, 1)[None].to(device) / 127.5 - 1


def _as_input(picture: Tensor, decoder: Graph) -> Tensor:
    """Opaque for a VAE that has alpha, and as one frame for a VAE that takes clips."""
    size = (1, decoder.channels, *[1] * decoder.has_time, 2, 2)
    alpha = decoder.output_size(size)[1] - picture.shape[1]
    x = nn.functional.pad(picture, (0, 0, 0, 0, 0, alpha), value=1.0)
    return x[:, :, None] if decoder.has_time else x


def _mode(vae: Any, x: Tensor) -> Tensor:
    encoded = vae.encode(x, return_dict=False)[0]
    return encoded if isinstance(encoded, Tensor) else encoded.mode()


def _load(checkpoint: Checkpoint, device: torch.device) -> Any:
    vae = load_vae(package_data.DEMO_VAE if checkpoint is None else checkpoint)
    if getattr(vae, "encoder", None) is None:
        raise InputError(f"cannot study {checkpoint}: it has no encoder for the photograph")
    return nn.Module.to(vae, device, torch.float32).requires_grad_(False)
