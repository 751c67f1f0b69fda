"""Files of LTX, HunyuanVideo 1.5 and TAESD that ComfyUI's own modules make and read.

test_comfyui.py runs this file with inside_comfyui.py.
"""

import gc
import json
from unittest import mock

import comfy.sd
import nodes
import pytest
import torch
from comfy import model_management
from comfy.ldm.hunyuan_video import vae_refiner
from comfy.ldm.lightricks.vae import causal_video_autoencoder as ltx
from comfy.taesd.taesd import TAESD
from comfyui_setup import HUNYUAN, LTX, hunyuan_weights, ltx_config, randomized
from helpers import relative_error
from safetensors.torch import save_file

from labkit.vae.files import latent_writer
from labkit.vae.files.latent_file import for_vae, read_latent
from labkit.vae.files.models import load_vae


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    for kind in ("input", "output"):
        monkeypatch.setattr(nodes.folder_paths, f"get_{kind}_directory", lambda: str(tmp_path))
    with torch.inference_mode():
        yield
    gc.collect()  # ComfyUI fails if a model is collected while it unloads others
    model_management.unload_all_models()


def narrow(monkeypatch, kind, **widths):
    """ComfyUI builds each family at its real width, whatever the weights say."""
    real = kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda *args, **kwargs: real(*args, **kwargs | widths))


def both_vaes(folder, weights, metadata=None):
    save_file({name: w.contiguous() for name, w in weights.items()}, folder / "vae.sft", metadata)
    return comfy.sd.VAE(sd=weights, metadata=metadata), load_vae(folder / "vae.sft")


def assert_decodes_alike(folder, theirs, ours, latent, *arguments):
    nodes.SaveLatent().save({"samples": latent}, "saved")
    image = ours.decode(for_vae(read_latent(folder / "saved_00001_.latent"), ours), *arguments)
    image = ((image.sample + 1) / 2).clamp(0, 1).movedim(1, -1)
    assert relative_error(image, theirs.decode(latent)) < 1e-4


def assert_encodes_alike(folder, theirs, ours, frames):
    mean = ours.encode(frames.movedim(-1, 0)[None] * 2 - 1).latent_dist.mode()
    content = latent_writer.file_content(latent_writer.as_saved(mean, ours), ours, {})
    (folder / "ours.latent").write_bytes(content)
    (loaded,) = nodes.LoadLatent().load("ours.latent")
    assert relative_error(loaded["samples"], theirs.encode(frames)) < 1e-4


@pytest.mark.parametrize("version", LTX)
def test_ltxs_files(version, tmp_path, monkeypatch):
    config = ltx_config(LTX[version])
    narrow(monkeypatch, ltx.Decoder, base_channels=8)
    if not version.startswith("2"):  # LTX-2's class is as wide at first as its latent
        narrow(monkeypatch, ltx.Encoder, base_channels=8)
    weights = randomized(ltx.VideoVAE(config=config))
    theirs, ours = both_vaes(tmp_path, weights, {"config": json.dumps({"vae": config})})
    assert ("LTX2" in type(ours).__name__) == version.startswith("2")
    latent = torch.randn(1, 128, 2, 2, 2)
    timestep = torch.tensor([0.05]) if ours.config.timestep_conditioning else None
    # ComfyUI mixes noise into such a VAE's latent. With this as the noise, that changes nothing.
    with mock.patch.object(torch, "randn_like", torch.clone):
        assert_decodes_alike(tmp_path, theirs, ours, latent, timestep)
    assert_encodes_alike(tmp_path, theirs, ours, torch.rand(9, 32, 64, 3))


def test_hunyuanvideo_15s_files(tmp_path, monkeypatch):
    """Of one frame, since ComfyUI's attention also sees later frames, and diffusers' does not."""
    for kind in (vae_refiner.Encoder, vae_refiner.Decoder):
        narrow(monkeypatch, kind, **HUNYUAN)
    theirs, ours = both_vaes(tmp_path, hunyuan_weights(**HUNYUAN))
    assert_decodes_alike(tmp_path, theirs, ours, torch.randn(1, 32, 1, 2, 3))
    assert_encodes_alike(tmp_path, theirs, ours, torch.rand(1, 32, 48, 3))


def test_taesds_file_holds_the_scaling_that_a_saved_latent_needs(tmp_path):
    theirs, ours = both_vaes(tmp_path, randomized(TAESD(latent_channels=16)))
    assert_decodes_alike(tmp_path, theirs, ours, torch.randn(1, 16, 2, 3))
    pixels = torch.rand(1, 16, 24, 3)
    scaled = (theirs.encode(pixels) - ours.config.vae_shift) * ours.config.vae_scale
    assert relative_error(ours.encode(pixels.movedim(-1, 1) * 2 - 1).latents, scaled) < 1e-4
