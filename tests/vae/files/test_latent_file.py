import diffusers
import numpy as np
import pytest
import torch
from helpers import MakesFolder, small_causal_vae, small_vae
from safetensors.torch import save_file

from labkit.vae.files.latent_file import SavedLatent, for_vae, read_latent

MARKER = {"latent_format_version_0": torch.empty(0)}
WRITERS = {
    "new.latent": lambda z, path: save_file({"latent_tensor": z} | MARKER, path, {"prompt": "{}"}),
    "old.LATENT": lambda z, path: save_file({"latent_tensor": z * 0.18215}, path),
    "renamed.safetensors": lambda z, path: save_file({"latent_tensor": z} | MARKER, path),
    "lone.safetensors": lambda z, path: save_file({"z": z.bfloat16()}, path),
    "named.safetensors": lambda z, path: save_file({"latents": z, "seed": torch.tensor(1)}, path),
    "plain.npy": lambda z, path: np.save(path, z.half().numpy()),
    "fortran.npy": lambda z, path: np.save(path, np.asfortranarray(z.numpy(), ">f8")),
    "plain.pt": lambda z, path: torch.save(z.clone().requires_grad_(), path),
    "view.pt": lambda z, path: torch.save([torch.stack([-z, z], -1)[..., 1]], path),
    "comfy.pt": lambda z, path: torch.save({"samples": z, "noise_mask": -z, "index": [0]}, path),
    "wrong ending.safetensors": lambda z, path: torch.save(z, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(tmp_path, name):
    latent = torch.randn(2, 4, 3, 5).bfloat16().half().float()
    WRITERS[name](latent, tmp_path / name)
    saved = read_latent(tmp_path / name)
    taken = for_vae(saved, small_vae()) if name == "old.LATENT" else saved.values
    torch.testing.assert_close(taken, latent, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "channels", "marker", "scaling"),
    [
        ("z.latent", 16, MARKER, "none"),
        ("z.safetensors", 4, MARKER, "none"),
        ("z.latent", 4, {}, "sd"),
        ("z.latent", 16, {}, None),
        ("z.safetensors", 4, {}, None),
    ],
)
def test_only_comfyuis_own_files_tell_their_scaling(tmp_path, name, channels, marker, scaling):
    save_file({"latent_tensor": torch.randn(1, channels, 2, 2)} | marker, tmp_path / name)
    assert read_latent(tmp_path / name).scaling == scaling


def cut(path):
    np.save(path, np.ones(99))
    path.write_bytes(path.read_bytes()[:-1])


ONE = torch.ones(1)
BAD = {
    "cut off": cut,
    "pickled objects": lambda path: np.save(path, np.array([MakesFolder(path.parent / "made")])),
    "could run code": lambda path: torch.save(MakesFolder(path.parent / "made"), path),
    "uint8, and not floating": lambda path: np.save(path, np.ones(3, np.uint8)),
    "torch.int64, and not plain": lambda path: torch.save(ONE.long(), path),
    "sparse": lambda path: torch.save(ONE.to_sparse(), path),
    "without data": lambda path: torch.save(ONE.to("meta"), path),
    "holds a list": lambda path: torch.save([ONE, ONE], path),
    "no tensor": lambda path: save_file(MARKER, path),
    "2 tensors, such as 'a', 'b'": lambda path: torch.save({"a": ONE, "b": ONE}, path),
    "a model's weights": lambda path: save_file(small_vae().state_dict(), path),
    "NaN or infinity": lambda path: torch.save(torch.tensor([0, torch.nan, 1]), path),
    "more than the limit": lambda path: torch.save(ONE.expand(2**40), path),
    "is not a regular file": lambda path: path.mkdir(),
    "there is no file": lambda path: None,
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_files(tmp_path, cause):
    BAD[cause](tmp_path / "z.npy")
    with pytest.raises(ValueError, match=cause):
        read_latent(tmp_path / "z.npy")
    assert not (tmp_path / "made").exists()


def test_axes_that_were_left_out():
    images, clips = small_vae(), small_causal_vae()
    for vae, saved, taken in [
        (images, (4, 2, 3), (1, 4, 2, 3)),
        (clips, (16, 2, 3), (1, 16, 1, 2, 3)),
        (clips, (16, 5, 2, 3), (1, 16, 5, 2, 3)),
        (clips, (5, 16, 2, 3), (5, 16, 1, 2, 3)),
    ]:
        assert for_vae(SavedLatent(torch.zeros(saved), "none"), vae).shape == taken
    for vae, saved, cause in [
        (clips, (16, 16, 2, 3), "could be 16 images or one clip"),
        (clips, (1, 4, 2, 3), "has 4 channels, like SD 1.5 or SDXL; this VAE takes 16"),
        (images, (0, 4, 2, 3), "is empty"),
        (images, (2, 3), r"takes \[batch, 4, height, width\]"),
    ]:
        with pytest.raises(ValueError, match=cause):
            for_vae(SavedLatent(torch.zeros(saved), "none"), vae)


def test_the_spread_is_judged_by_the_vaes_own_encoder():
    """This VAE keeps SD's factor in its config, but its own latents are small."""
    latent = torch.randn(1, 4, 8, 8)
    with pytest.warns(UserWarning, match=r"taken as not scaled \(--scaling none\)"):
        assert torch.equal(for_vae(SavedLatent(latent), small_vae()), latent)


@pytest.mark.parametrize(
    ("factor", "spread"), [(1.5305, 0.6), (1.5305, 4), (0.3611, 0.3), (0.3611, 2)]
)
def test_a_factor_near_one_leaves_the_scaling_to_the_user(factor, spread):
    vae = small_vae(latent_channels=16, scaling_factor=factor, shift_factor=0.1)
    with pytest.raises(ValueError, match=r"give --scaling config if .* or --scaling none if"):
        for_vae(SavedLatent(torch.randn(1, 16, 8, 8) * spread), vae)


def test_a_vae_without_a_scaling_takes_any_latent_in_silence(recwarn):
    latent = torch.randn(1, 4, 2, 2)
    for vae in (
        small_vae(scaling_factor=1.0),
        small_vae(kind="AutoencoderKLFlux2", latent_channels=4),
    ):
        assert torch.equal(for_vae(SavedLatent(latent), vae), latent)
    assert not recwarn


def test_ltxs_scaling_is_read_from_its_weights():
    with torch.device("meta"):
        vae = diffusers.AutoencoderKLLTXVideo()
    vae.latents_mean, vae.latents_std = torch.randn(128), torch.rand(128)
    latent = torch.randn(1, 128, 2, 2, 2)
    expected = latent * vae.latents_std.view(-1, 1, 1, 1) + vae.latents_mean.view(-1, 1, 1, 1)
    torch.testing.assert_close(for_vae(SavedLatent(latent), vae, scaling="config"), expected)


def test_taesd_takes_a_scaled_latent_and_refuses_one_that_is_not():
    vae, latent = diffusers.AutoencoderTiny(), torch.randn(1, 4, 4, 4)
    assert torch.equal(for_vae(SavedLatent(latent, "sd"), vae), latent)
    for saved in (SavedLatent(latent, "none"), SavedLatent(latent * 5)):
        with pytest.raises(ValueError, match="TAESD takes scaled latents"):
            for_vae(saved, vae)


def test_a_latent_that_may_be_plain_or_packed_goes_by_its_size():
    vae, saved = small_vae(latent_channels=16), SavedLatent(torch.randn(16, 6, 64), "none")
    with pytest.raises(ValueError, match=r"16 packed pictures or a plain one.* 128x12 if it is"):
        for_vae(saved, vae)
    assert torch.equal(for_vae(saved, vae, size=(128, 12)), saved.values[None])
    assert for_vae(saved, vae, size=(12, 8)).shape == (16, 16, 4, 6)


@pytest.mark.parametrize("frames", [3, 16])
def test_a_cogvideox_pipelines_latent_has_its_frames_first(frames):
    with torch.device("meta"):
        vae = diffusers.AutoencoderKLCogVideoX()
    raw = torch.randn(1, 16, frames, 2, 2)
    returned = (raw * vae.config.scaling_factor).transpose(1, 2)
    torch.testing.assert_close(for_vae(SavedLatent(returned), vae, scaling="config"), raw)
    torch.testing.assert_close(for_vae(SavedLatent(raw), vae, scaling="none"), raw)
