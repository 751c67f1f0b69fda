"""`labkit decode` and `labkit encode` with LTX, HunyuanVideo 1.5, Qwen-Image 2.1 and DC-AE."""

from pathlib import Path

import av
import numpy as np
import pytest
import torch
from helpers import relative_error, small_family
from PIL import Image
from safetensors.torch import load_file, save_file

FLAGS = "--vae vae.safetensors --config vae.json"


@pytest.fixture
def family(command):
    """Saves a small VAE as a single file, which `FLAGS` name."""

    def saved(name, **settings):
        vae = small_family(name, **settings)
        if name.startswith("LTX"):
            vae.latents_mean.normal_()
            vae.latents_std.uniform_(0.2, 1)
        save_file(vae.state_dict(), "vae.safetensors")
        Path("vae.json").write_text('{"decoder_act_fns": "silu"}' if name == "DC-AE" else "{}")
        return vae

    return saved


def assert_pictures(vae, latent, *arguments):
    image = (vae.decode(latent, *arguments).sample.clamp(-1, 1) + 1) * 127.5
    pictures = np.stack([Image.open(path) for path in sorted(Path().glob("back*.png"))])
    assert abs(pictures - image.movedim(1, -1).flatten(0, -4).numpy()).max() < 0.6


def unscaled(latent, mean, std):
    return (latent.movedim(1, -1) * std + mean).movedim(-1, 1)


def write_clip(frames, height, width, colours=3):
    """A lossless animation. Gives it as a VAE takes it."""
    levels = torch.randint(256, (frames, height, width, colours), dtype=torch.uint8)
    first, *others = map(Image.fromarray, levels.numpy())
    first.save("a.png", save_all=True, append_images=others)
    return levels.movedim(-1, 0)[None] / 127.5 - 1


@pytest.mark.parametrize(
    ("name", "frames", "taken"), [("LTX-Video", 11, 9), ("LTX-2", 9, 9), ("HunyuanVideo 1.5", 7, 5)]
)
def test_a_clips_round_trip(command, family, name, frames, taken):
    vae, clip = family(name), write_clip(frames, 64, 66)
    status, _, notes = command(f"encode a.png {FLAGS} -o z.latent")
    assert status == 0 and "cropped from 66x64 to 64x64" in notes
    assert (f"only {taken} of its {frames} frames" in notes) == (taken < frames)
    saved = mean = vae.encode(clip[:, :, :taken, :, 1:65]).latent_dist.mode()
    if name.startswith("LTX"):  # as in ComfyUI
        saved = ((mean.movedim(1, -1) - vae.latents_mean) / vae.latents_std).movedim(-1, 1)
    assert relative_error(load_file("z.latent")["latent_tensor"], saved) < 1e-4
    assert command(f"decode z.latent {FLAGS} -o back.png")[0] == 0
    assert_pictures(vae, mean)


def test_qwen_image_21s_round_trip_keeps_transparency(command, family):
    vae, frames = family("Qwen-Image 2.1"), write_clip(2, 16, 32, colours=4).transpose(0, 2)
    assert command(f"encode a.png {FLAGS} -o z.latent")[0] == 0
    mean = vae.encode(frames).latent_dist.mode()
    assert relative_error(load_file("z.latent")["latent_tensor"], mean[:, :, 0]) < 1e-4
    assert command(f"decode z.latent {FLAGS} -o back.png")[0] == 0
    assert_pictures(vae, mean)


def test_dc_aes_round_trip_is_not_passed_off_as_comfyuis(command, family):
    vae, image = family("DC-AE"), write_clip(1, 16, 24)[:, :, 0]
    status, _, notes = command(f"encode a.png {FLAGS} -o z.latent")
    assert status == 0 and "ComfyUI" in notes
    latent = vae.encode(image).latent
    assert relative_error(load_file("z.latent")["latents"], latent) < 1e-4
    assert command(f"decode z.latent {FLAGS} -o back.png")[0] == 0
    assert_pictures(vae, latent)


def test_ltx_videos_packed_latent_gives_its_frames(command, family):
    vae, scaled = family("LTX-Video", latent_channels=16), torch.randn(1, 16, 2, 1, 2)
    torch.save(scaled.flatten(2).transpose(1, 2), "z.pt")
    status, _, error = command(f"decode z.pt {FLAGS} -o back.png --size 96x32")
    assert status == 2 and "takes 3 tokens for each frame, and this latent has 4" in error
    assert command(f"decode z.pt {FLAGS} -o back.png --size 64x32")[0] == 0
    assert_pictures(vae, unscaled(scaled, vae.latents_mean, vae.latents_std))


def test_ltx_2s_pipelines_return_a_latent_that_is_not_scaled(command, family):
    vae, latent = family("LTX-2"), torch.randn(1, 8, 1, 2, 2)
    torch.save(latent, "z.pt")
    status, _, error = command(f"decode z.pt {FLAGS} -o back.png")
    assert status == 2 and "--scaling none if the latent is as vae.decode takes it and LTX" in error
    assert command(f"decode z.pt {FLAGS} -o back.png --scaling none")[0] == 0
    assert_pictures(vae, latent)


def test_qwen_image_21s_packed_latent_gives_its_picture(command, family):
    vae, scaled = family("Qwen-Image 2.1", z_dim=64), torch.randn(1, 64, 1, 2, 4)
    torch.save(scaled.flatten(2).transpose(1, 2), "z.pt")
    line = f"decode z.pt {FLAGS} -o back.png --size 80x32"  # which its pipeline rounds to 64x32
    status, _, error = command(line)
    assert status == 2 and "give --scaling qwen2.1 if" in error
    assert command(f"{line} --scaling qwen2.1")[0] == 0
    mean, std = (torch.tensor(vae.config[f"latents_{name}"]) for name in ("mean", "std"))
    assert_pictures(vae, unscaled(scaled, mean, std))


@pytest.mark.parametrize(
    ("name", "scaling", "factor", "shape"),
    [("HunyuanVideo 1.5", "hunyuan1.5", 1.03682, (2, 1, 2)), ("DC-AE", "sana", 0.41407, (2, 3))],
)
def test_a_single_file_names_its_familys_scaling(command, family, name, scaling, factor, shape):
    vae, scaled = family(name, latent_channels=32), torch.randn(1, 32, *shape)
    torch.save(scaled, "z.pt")
    status, _, error = command(f"decode z.pt {FLAGS} -o back.png")
    assert status == 2 and f"give --scaling {scaling} if" in error
    assert command(f"decode z.pt {FLAGS} -o back.png --scaling {scaling}")[0] == 0
    assert_pictures(vae, scaled / factor)


@pytest.mark.parametrize(("name", "rate"), [("LTX-Video", 25), ("HunyuanVideo 1.5", 24)])
def test_a_video_has_its_familys_rate(command, family, name, rate):
    torch.save(torch.randn(1, family(name).config.latent_channels, 2, 1, 1), "z.pt")
    assert command(f"decode z.pt {FLAGS} -o back.mp4 --scaling none")[0] == 0
    with av.open("back.mp4") as video:
        assert video.streams.video[0].average_rate == rate


@pytest.mark.parametrize(("flag", "timestep"), [("", 0.05), ("--timestep 0", 0.0)])
def test_a_timestep_reaches_the_vae_that_takes_one(command, family, flag, timestep):
    vae, latent = family("LTX-Video 0.9.5"), torch.randn(1, 8, 2, 1, 2)
    torch.save(latent, "z.pt")
    assert command(f"decode z.pt {FLAGS} -o back.png --scaling none {flag}")[0] == 0
    assert_pictures(vae, latent, torch.tensor([timestep]))


@pytest.mark.parametrize(
    ("timestep", "cause"),
    [("0.1", "and this VAE does not"), ("50", "is from 0 to 1"), ("nan", "is from 0 to 1")],
)
def test_a_bad_timestep_gets_one_line(command, family, timestep, cause):
    family("LTX-Video")
    torch.save(torch.randn(1, 8, 1, 1, 1), "z.pt")
    status, _, error = command(f"decode z.pt {FLAGS} -o z.png --scaling none --timestep {timestep}")
    assert status == 2 and cause in error and error.count("\n") == 1
