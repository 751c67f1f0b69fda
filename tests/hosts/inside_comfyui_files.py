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
from comfyui_setup import randomized
from helpers import relative_error
from safetensors.torch import save_file

from labkit.vae.files import latent_writer
from labkit.vae.files.latent_file import for_vae, read_latent
from labkit.vae.files.models import load_vae

STACK, HALVING = ["res_x", 1], ["compress_all", 1]
NARROWING = ["compress_all", {"residual": True, "multiplier": 2}]
STRIDED = [STACK, HALVING, ["res_x_y", 1], STACK, HALVING, STACK, HALVING, STACK, STACK]
FOLDING = [STACK] + [
    block
    for axes in ("space", "time", "all", "all")
    for block in ([f"compress_{axes}_res", {"multiplier": 1}], STACK)
]
NARROWING_DECODER = {"decoder_blocks": [STACK, *[NARROWING, STACK] * 3]}
# If the config names no padding, ComfyUI's decoder reflects, and diffusers' LTX-Video adds zeros.
ZEROS = {"spatial_padding_mode": "zeros"}
LTX = {
    "0.9.0": ZEROS | {"blocks": STRIDED},
    "0.9.1": ZEROS | NARROWING_DECODER | {"encoder_blocks": STRIDED, "timestep_conditioning": True},
    "0.9.5": ZEROS | NARROWING_DECODER | {"encoder_blocks": FOLDING, "timestep_conditioning": True},
    "2": NARROWING_DECODER | {"encoder_blocks": FOLDING},
    "2, causal": NARROWING_DECODER | {"encoder_blocks": FOLDING, "causal_decoder": True},
}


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
    config = {"dims": 3, "latent_channels": 128, "norm_layer": "pixel_norm", "patch_size": 4}
    config |= {"latent_log_var": "uniform", **LTX[version]}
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
    sizes = {"block_out_channels": [8, 8, 16, 64, 64], "num_res_blocks": 1, "z_channels": 32}
    sizes |= {"in_channels": 3, "out_channels": 3, "ffactor_spatial": 16, "ffactor_temporal": 4}
    halves = {"encoder": vae_refiner.Encoder, "decoder": vae_refiner.Decoder}
    weights = randomized(torch.nn.ModuleDict({name: k(**sizes) for name, k in halves.items()}))
    for kind in halves.values():
        narrow(monkeypatch, kind, **sizes)
    theirs, ours = both_vaes(tmp_path, weights)
    assert_decodes_alike(tmp_path, theirs, ours, torch.randn(1, 32, 1, 2, 3))
    assert_encodes_alike(tmp_path, theirs, ours, torch.rand(1, 32, 48, 3))


def test_taesds_file_holds_the_scaling_that_a_saved_latent_needs(tmp_path):
    theirs, ours = both_vaes(tmp_path, randomized(TAESD(latent_channels=16)))
    assert_decodes_alike(tmp_path, theirs, ours, torch.randn(1, 16, 2, 3))
    pixels = torch.rand(1, 16, 24, 3)
    scaled = (theirs.encode(pixels) - ours.config.vae_shift) * ours.config.vae_scale
    assert relative_error(ours.encode(pixels.movedim(-1, 1) * 2 - 1).latents, scaled) < 1e-4
