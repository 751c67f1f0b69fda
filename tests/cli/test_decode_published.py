"""`labkit decode` with the published SD and SDXL VAEs, since only trained weights give a latent
its real spread. They are downloaded by name."""

from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from helpers import downloaded_vae
from PIL import Image

from labkit import package_data
from labkit.vae.files import latent_scaling

HUB_IDS = {"sd": "stabilityai/sd-vae-ft-mse", "sdxl": "stabilityai/sdxl-vae"}
WEIGHTS = "diffusion_pytorch_model.safetensors"


class Published(NamedTuple):
    family: str
    folder: Path
    vae: Any
    latent: torch.Tensor  # of a crop of the photograph, not scaled
    picture: np.ndarray  # what diffusers makes of that


@pytest.fixture(scope="module", params=HUB_IDS)
def published(request):
    folder, processor = downloaded_vae(HUB_IDS[request.param]), VaeImageProcessor()
    vae = diffusers.AutoencoderKL.from_pretrained(folder).requires_grad_(False)
    with Image.open(package_data.PHOTOGRAPH) as photograph:
        crop = photograph.crop((290, 300, 354, 348))
    latent = vae.encode(processor.preprocess(crop)).latent_dist.mode()
    (picture,) = processor.postprocess(vae.decode(latent).sample)
    return Published(request.param, folder, vae, latent, np.array(picture, int))


@pytest.fixture
def decode(command, published):
    def call(vae, *flags, is_scaled):
        factor = published.vae.config.scaling_factor if is_scaled else 1
        torch.save(published.latent * factor, "z.pt")
        status, _, errors = command("decode z.pt -o z.png --force --vae", vae, *flags)
        if status == 0:
            assert abs(np.array(Image.open("z.png")) - published.picture).max() <= 1
        return status, errors

    return call


@pytest.mark.parametrize(("source", "is_scaled"), [("hub id", True), ("folder", False)])
def test_with_a_config_a_photographs_latent_needs_no_flag(decode, published, source, is_scaled):
    vae = HUB_IDS[published.family] if source == "hub id" else published.folder
    status, errors = decode(vae, is_scaled=is_scaled)
    assert status == 0 and errors.count("\n") == 1
    assert f"taken as {'scaled' if is_scaled else 'not scaled'}" in errors


def test_with_a_single_file_only_a_scaled_latent_needs_the_flag(decode, published):
    Path("vae.safetensors").symlink_to(published.folder / WEIGHTS)
    assert decode("vae.safetensors", is_scaled=False)[0] == 0
    status, errors = decode("vae.safetensors", is_scaled=True)
    assert status == 2 and "--scaling sd or --scaling sdxl" in errors and errors.count("\n") == 1
    assert decode("vae.safetensors", "--scaling", published.family, is_scaled=True) == (0, "")


def test_the_pictures_with_the_least_and_most_spread_are_never_misjudged(published):
    vae, scaling = published.vae, latent_scaling.of_vae(published.vae, 4)
    faint_noise = torch.randn(1, 3, 48, 48) * 0.03
    yellow = torch.tensor([1.0, 1, -1]).view(1, 3, 1, 1).expand(1, 3, 48, 48)
    smallest, largest = vae.encode(torch.cat([faint_noise, yellow])).latent_dist.mode().split(1)
    assert not latent_scaling.is_scaled(smallest, vae, scaling)
    for known in (scaling, None):
        scaled = largest * vae.config.scaling_factor
        assert latent_scaling.is_scaled(scaled, vae, known) is not False
