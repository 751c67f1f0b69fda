"""Picture quality, which takes trained weights and a real photograph."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from labkit import devices, package_data
from labkit.errors import InputError
from labkit.suites.vae.image_models import Checkpoint, decoder_graph
from labkit.vae.files.models import load_vae


class Quality(NamedTuple):
    psnr_db: float
    largest_error: float  # as a share of the range from black to white


class Photograph:
    """The shipped photograph through `checkpoint` or the demo VAE, decoded whole in fp32."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, *, quick: bool) -> None:
        from PIL import Image

        vae = load_vae(package_data.DEMO_VAE if checkpoint is None else checkpoint)
        if vae.encoder is None:
            raise InputError(f"cannot study {checkpoint}: it has no encoder for the photograph")
        self.vae: Any = vae.to(device).requires_grad_(False)
        self.scale = max(decoder_graph(vae, checkpoint).scales.values())
        with Image.open(package_data.PHOTOGRAPH) as picture:
            pixels = torch.from_numpy(np.array(picture.reduce(3 if quick else 1)))
        height, width = (side - side % self.scale for side in pixels.shape[:2])
        self.original = pixels[:height, :width].permute(2, 0, 1)[None].to(device) / 127.5 - 1
        with torch.no_grad(), devices.fp32_as(device, "ieee"):
            self.latent = vae.encode(self.original).latent_dist.mode()
            self.whole = vae.decode(self.latent).sample

    def quality(self, image: Tensor) -> Quality:
        """Against the whole decode."""
        error = (image.double() - self.whole).abs() / 2
        squared = error.square().mean().item()
        return Quality(-10 * math.log10(squared) if squared else math.inf, error.max().item())
