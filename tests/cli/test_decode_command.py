"""`labkit decode`. Most cases run in this process, since starting one takes seconds."""

import errno
import signal
import subprocess
import sys
import time

import av
import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import LABKIT, clip_latent, run, small_causal_vae, small_vae
from PIL import Image
from safetensors.torch import save_file

from labkit.cli import app
from labkit.cli.handlers import media_files
from labkit.vae.families import diffusers_vae
from labkit.vae.run import clips


@pytest.fixture
def decode(tmp_path, monkeypatch, capsys):
    """Saves the VAE and the latent, and gives the status and the output."""
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")

    def call(vae, latent, *arguments, scaling="none"):
        vae.save_pretrained(tmp_path / "vae")
        torch.save(latent, tmp_path / "z.pt")
        sources = [str(tmp_path / "z.pt"), "--vae", str(tmp_path / "vae")]
        sources += ["--scaling", scaling] if scaling else []
        monkeypatch.setattr(sys, "argv", ["labkit", "decode", *sources, *arguments])
        with pytest.raises(SystemExit) as ended:
            app.main()
        return ended.value.code or 0, "".join(capsys.readouterr())

    return call


def written(tmp_path):
    return sorted(path.name for path in (tmp_path / "out").iterdir())


@torch.no_grad()
def levels(vae, latent):
    """[pictures, height, width, colours]"""
    image = (vae.decode(latent).sample.clamp(-1, 1) + 1) * 127.5
    return image.movedim(1, -1).flatten(0, -4).numpy()


def assert_pictures(paths, expected):
    assert abs(np.stack([Image.open(path) for path in paths]) - expected).max() < 0.51


def test_from_a_shell_with_a_single_file(tmp_path):
    vae, latent = small_vae((32, 32), norm_num_groups=16), torch.randn(1, 4, 3, 5)
    save_file(vae.state_dict(), tmp_path / "vae.safetensors")
    save_file({"latent_tensor": latent * 0.18215}, tmp_path / "z.latent")
    (tmp_path / "vae.json").write_text('{"norm_num_groups": 16}')
    vae_flags = "--vae", "vae.safetensors", "--config", "vae.json"
    done = run("decode", "z.latent", *vae_flags, "-o", "new/z.PNG", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "Wrote new/z.PNG\n", "")
    assert_pictures([tmp_path / "new/z.PNG"], levels(vae, latent))


@pytest.mark.parametrize("is_clip", [False, True])
def test_several_pictures_are_numbered(decode, tmp_path, is_clip):
    vae = small_causal_vae() if is_clip else small_vae(out_channels=4)
    latent = clip_latent(vae, 2, 2, 2, items=2) if is_clip else torch.randn(10, 4, 2, 2)
    assert decode(vae, latent, "-o", "z.png") == (0, "Wrote z-0001.png to z-0010.png\n")
    assert_pictures(written(tmp_path), levels(vae, latent))


def frames_of(path):
    with av.open(str(path)) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
        return np.stack(frames), video.streams.video[0].average_rate


@pytest.mark.parametrize(("family", "rate"), [("Wan 2.1", 16), ("Wan 2.2", 24)])
def test_each_clip_becomes_a_video(decode, tmp_path, family, rate):
    vae = small_causal_vae(family)
    latent = clip_latent(vae, 3, 2, 3, items=2)
    assert decode(vae, latent, "-o", "take:1.mp4")[0] == 0
    assert written(tmp_path) == ["take:1-0001.mp4", "take:1-0002.mp4"]
    frames, fps = frames_of(tmp_path / "out/take:1-0002.mp4")
    expected = levels(vae, latent[1:])
    assert frames.shape == expected.shape and fps == rate
    # The picture is noise, whose colours H.264 blurs. Each frame is still nearest to its own.
    luma = np.array([0.2126, 0.7152, 0.0722])
    distances = abs((frames @ luma)[:, None] - expected @ luma).mean((2, 3))
    assert distances.argmin(1).tolist() == list(range(9)) and distances.diagonal().max() < 5


@pytest.mark.parametrize("side", [16, 15])
def test_a_videos_colours_come_back(tmp_path, side):
    colours = np.array([[200, 30, 40], [20, 220, 90], [0, 0, 0], [255, 255, 255]], np.uint8)
    frames = np.broadcast_to(colours[:, None, None], (4, side, side, 3))
    media_files.write_mp4(tmp_path / "v.mp4", frames, 29.97)
    back, fps = frames_of(tmp_path / "v.mp4")
    assert abs(back.astype(int) - frames).max() <= 3 and float(fps) == pytest.approx(29.97)


def test_frames_are_encoded_as_they_come(decode, monkeypatch):
    events, execute = [], clips.execute
    monkeypatch.setattr(
        clips, "execute", lambda *a, **k: events.append("chunk") or execute(*a, **k)
    )
    monkeypatch.setattr(
        "labkit.cli.handlers.decode.write_mp4",
        lambda path, frames, fps: [path.touch() or events.append("frame") for _ in frames],
    )
    vae = small_causal_vae()
    assert decode(vae, clip_latent(vae, 9, 1, 1), "-o", "z.mp4")[0] == 0
    assert events == ["chunk", "frame", *(["chunk"] + ["frame"] * 16) * 2]


@pytest.mark.filterwarnings("ignore:labkit is using")
@pytest.mark.parametrize("name", ["z.png", "z.mp4"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), MemoryError()])
def test_a_failure_midway_leaves_nothing_and_replaces_nothing(
    decode, tmp_path, monkeypatch, name, error
):
    vae, calls, execute = small_causal_vae(), [], clips.execute

    def failing(*arguments, **options):
        calls.append(None)
        if len(calls) > 2:
            raise error
        return execute(*arguments, **options)

    monkeypatch.setattr(clips, "execute", failing)
    monkeypatch.setattr(diffusers_vae, "call", failing)  # which would otherwise finish the clip
    for old in ("z-0001.png", "z.mp4"):
        (tmp_path / "out" / old).write_text("mine")
    status, text = decode(vae, clip_latent(vae, 9, 2, 2), "-o", name, "--force")
    assert status == 2 and ("No space left" in text or "not enough memory" in text)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"] * 2


def test_files_that_exist_stay_unless_forced(decode, tmp_path):
    vae, latent = small_vae(), torch.randn(3, 4, 2, 2)
    (tmp_path / "out/z-0002.png").write_text("mine")
    status, text = decode(vae, latent, "-o", "z.png")
    assert status == 2 and "z-0002.png exists" in text and written(tmp_path) == ["z-0002.png"]
    assert decode(vae, latent, "-o", "z.png", "--force")[0] == 0
    assert_pictures(written(tmp_path), levels(vae, latent))


def test_a_terminated_decode_leaves_nothing(tmp_path):
    vae = small_causal_vae()
    save_file(vae.state_dict(), tmp_path / "vae.safetensors")
    torch.save(clip_latent(vae, 5000, 4, 4), tmp_path / "z.pt")
    arguments = ["decode", "z.pt", "--vae", "vae.safetensors", "-o", "out/z.mp4"]
    arguments += "--scaling", "none"
    with subprocess.Popen([*LABKIT, *arguments], cwd=tmp_path) as process:
        while process.poll() is None and not list(tmp_path.glob("out/.*")):
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM and not written(tmp_path)


def test_what_the_engine_cannot_run_is_decoded_by_diffusers(decode, tmp_path):
    vae, latent = diffusers.AutoencoderTiny(act_fn="gelu"), torch.randn(1, 4, 2, 2)
    status, text = decode(vae, latent, "-o", "z.png", scaling=None)
    assert status == 0 and text.count("no lowering for the layer GELU") == 1
    assert_pictures(["z.png"], levels(vae, latent))


@pytest.mark.parametrize(
    ("shape", "arguments", "cause"),
    [
        ((1, 16, 2, 2), [], "this latent has 16 channels, like SD3, Flux or Wan; this VAE takes 4"),
        ((0, 4, 2, 2), [], "this latent is empty"),
        ((1, 4, 2, 2), ["-o", "z.jpg"], "a .png or an .mp4 file, not z.jpg"),
        ((1, 4, 2, 2), ["-o", "../z.pt/z.png"], "cannot write"),
        ((1, 4, 2, 2), ["-o", "z" * 300 + ".png"], "cannot write"),
        ((1, 4, 2, 2), ["--fps", "nan"], "--fps is from"),
        ((1, 4, 2, 2), ["--scaling", "0.2"], "--scaling must be one of none, config, sd, sdxl"),
        ((1, 4, 2, 2), ["--scaling", "flux"], "is for latents of 16 channels, not 4"),
        ((1, 4, 2, 2), ["--size", "big"], "--size is a width and a height"),
        ((1, 4, 2, 2), ["--size", "4x4"], "--size is for a packed latent"),
        ((1, 4, 2, 2), ["--precision", "half"], "precision must be one of"),
        ((1, 4, 2, 2), ["--memory-budget", "1kB"], "budget is too small"),
        ((1, 4, 2, 2), ["--device", "tpu"], "is not a device"),
        ((1, 4, 2, 2), ["--vae", "../z.pt"], "like a latent, and not a VAE"),
    ],
)
def test_bad_input_gets_one_line(decode, tmp_path, shape, arguments, cause):
    status, text = decode(small_vae(), torch.zeros(shape), "-o", "z.png", *arguments)
    assert status == 2 and cause in text and text.count("\n") == 1 and not written(tmp_path)


@pytest.mark.parametrize(
    ("channels", "name"), [(12, "z.png"), (12, "z.mp4"), (2, "z.png"), (2, "z.mp4"), (4, "z.mp4")]
)
def test_channels_that_the_format_cannot_hold_get_one_line(decode, tmp_path, channels, name):
    vae = small_causal_vae(out_channels=channels)
    status, text = decode(vae, clip_latent(vae, 1, 2, 2), "-o", name)
    assert status == 2 and text.startswith(f"labkit: this VAE gives {channels} channels")
    assert text.count("\n") == 1 and not written(tmp_path)


FLUX = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}


def by_channel(vae, name):
    return torch.tensor(vae.config[name]).view(-1, *[1] * (3 if "z_dim" in vae.config else 2))


def unscaled_by_statistics(vae, latent):
    """As SDXL's and Wan's pipelines do it."""
    factor = vae.config.get("scaling_factor", 1)
    return latent * by_channel(vae, "latents_std") / factor + by_channel(vae, "latents_mean")


def as_tokens(latent):
    """[batch, channels, height, width] as [batch, patches row by row, channels × 2 × 2]."""
    return F.unfold(latent, 2, stride=2).transpose(1, 2)


def test_a_factor_and_a_shift_are_undone(decode):
    vae, latent = small_vae(**FLUX), torch.randn(1, 16, 2, 3)
    assert decode(vae, latent, "-o", "z.png", scaling="config") == (0, "Wrote z.png\n")
    assert_pictures(["z.png"], levels(vae, latent / 0.3611 + 0.1159))


def test_sdxls_means_and_deviations_are_undone(decode):
    statistics = {"latents_mean": [-1.6, 1.4, -0.1, 2.5], "latents_std": [8.5, 5.9, 6.5, 5.2]}
    vae, latent = small_vae(scaling_factor=0.5, **statistics), torch.randn(1, 4, 2, 3) / 2
    assert decode(vae, latent, "-o", "z.png", scaling="config")[0] == 0
    assert_pictures(["z.png"], levels(vae, unscaled_by_statistics(vae, latent)))


def test_wans_single_file_names_the_flag_that_undoes_its_scaling(decode, tmp_path):
    vae = small_causal_vae()
    save_file(vae.state_dict(), tmp_path / "wan.safetensors")
    latent, arguments = clip_latent(vae, 2, 2, 2), ["--vae", "../wan.safetensors", "-o", "z.png"]
    for scaling in (None, "config"):
        status, text = decode(vae, latent, *arguments, scaling=scaling)
        assert status == 2 and "give --scaling wan if" in text and text.count("\n") == 1
    assert decode(vae, latent, *arguments, scaling="wan")[0] == 0
    assert_pictures(written(tmp_path), levels(vae, unscaled_by_statistics(vae, latent)))


@pytest.mark.parametrize("has_batch", [True, False])
def test_fluxs_packed_latent_gives_its_picture(decode, has_batch):
    vae, latent = small_vae(**FLUX), torch.randn(1, 16, 4, 16)
    tokens = as_tokens(latent) if has_batch else as_tokens(latent)[0]
    status, text = decode(vae, tokens, "-o", "z.png", "--size", "32x8", scaling=None)
    assert status == 0 and "taken as scaled" in text
    assert_pictures(["z.png"], levels(vae, latent / 0.3611 + 0.1159))


def test_qwen_images_packed_latent_gives_its_pictures(decode, tmp_path):
    vae, latent = small_causal_vae("Qwen-Image"), torch.randn(2, 16, 4, 2)
    assert decode(vae, as_tokens(latent), "-o", "z.png", "--size", "16x32", scaling=None)[0] == 0
    assert_pictures(written(tmp_path), levels(vae, unscaled_by_statistics(vae, latent[:, :, None])))


def test_flux_2s_packed_latent_gives_its_picture(decode):
    vae, latent = small_vae(kind="AutoencoderKLFlux2"), torch.randn(1, 32, 2, 4)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(2, 4)
    tokens = vae.bn(as_tokens(latent).transpose(1, 2)[..., None])[..., 0].transpose(1, 2)
    assert decode(vae, tokens, "-o", "z.png", "--size", "8x4", scaling=None)[0] == 0
    assert_pictures(["z.png"], levels(vae, latent))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give --size WIDTHxHEIGHT, such as 16x16 or 32x8 or 8x32"),
        (["--size", "32x16"], "takes 32 tokens, and this latent has 16"),
    ],
)
def test_a_square_number_of_tokens_is_not_taken_for_a_square(decode, tmp_path, arguments, cause):
    status, text = decode(small_vae(**FLUX), torch.randn(1, 16, 64), "-o", "z.png", *arguments)
    assert status == 2 and cause in text and text.count("\n") == 1 and not written(tmp_path)


def test_broken_weights_give_no_black_picture(decode, tmp_path):
    vae = small_vae()
    vae.decoder.conv_in.bias[0] = torch.nan
    status, text = decode(vae, torch.randn(1, 4, 2, 2), "-o", "z.png")
    assert status == 2 and "check the VAE's weights" in text and not written(tmp_path)
