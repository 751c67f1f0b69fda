"""`labkit encode`. All but the Ray cluster run in this process."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import av
import diffusers
import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from helpers import LABKIT, ROOT, relative_error, small_causal_vae, small_vae
from PIL import Image
from safetensors.torch import load_file, save_file

import labkit
from labkit import package_data
from labkit.cli.handlers.encode import video_file, worker
from labkit.vae.files.latent_file import read_latent


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def write_image(path, seed=0, shape=(8, 12)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(levels := noise(*shape, seed=seed)).save(path, "PNG")
    return levels


def write_video(path, frames):
    with av.open(str(path), "w") as output:
        stream = output.add_stream("ffv1", 30)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "bgr0"
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        output.mux(stream.encode())


@torch.no_grad()
def mean_of(vae, levels):
    """Of one image or one clip."""
    return vae.encode(torch.from_numpy(levels).movedim(-1, 0)[None] / 127.5 - 1).latent_dist.mode()


def assert_holds(path, expected):
    saved = load_file(path)
    assert saved.keys() == {"latent_tensor", "latent_format_version_0"}  # as ComfyUI saves it
    assert relative_error(saved["latent_tensor"], expected) < 1e-4


def files_in(folder):
    return sorted(
        str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()
    )


@pytest.fixture
def vae(tmp_path):
    (module := small_vae((8, 8))).save_pretrained(tmp_path / "vae")
    return module


@pytest.fixture
def encode(command, vae):
    return lambda line, *more: command(f"encode --vae vae {line}", *more)


def test_a_photographs_round_trip_needs_no_flag(command):
    with Image.open(package_data.PHOTOGRAPH) as photograph:
        (crop := photograph.crop((260, 260, 359, 330))).save("photo.png")
    vae = "--vae", ROOT / "data/demo-vae"
    note = "labkit: photo.png: cropped from 99x70 to 96x64\n"
    assert command("encode photo.png -o z.latent", *vae) == (0, "Wrote z.latent\n", note)
    assert command("decode z.latent -o back.png", *vae) == (0, "Wrote back.png\n", "")
    assert abs(np.array(Image.open("back.png"), int) - np.array(crop)[3:67, 1:97]).mean() < 12


@pytest.mark.parametrize(("family", "side_px"), [("Wan 2.1", 24), ("Wan 2.2", 16)])
def test_a_video_vaes_single_file_encodes_clips_and_images(command, family, side_px):
    save_file((vae := small_causal_vae(family)).state_dict(), "vae.safetensors")
    still = write_image("in/still.png", shape=(16, 16))
    write_video("in/clip.MKV", frames := noise(11, 16, 24))
    status, _, errors = command("encode in --vae vae.safetensors -o out")
    assert status == 0 and "only 9 of its 11 frames are encoded" in errors
    left = (24 - side_px) // 2
    assert_holds("out/clip.latent", mean_of(vae, frames[:9, :, left : left + side_px]))
    assert_holds("out/still.latent", mean_of(vae, still[None]))
    assert read_latent(Path("out/clip.latent")).fps == 30
    assert command("decode out/clip.latent --vae vae.safetensors -o back.mp4")[0] == 0


def test_an_image_vae_makes_a_batch_of_a_video(encode, vae):
    write_video("clip.mkv", frames := noise(3, 8, 8))
    assert encode("clip.mkv -o out") == (0, "Wrote out/clip.latent\n", "")
    assert_holds("out/clip.latent", torch.cat([mean_of(vae, frame) for frame in frames]))


def test_flux_2s_latent_is_in_normalised_patches_as_in_comfyui(command):
    vae = small_vae(kind="AutoencoderKLFlux2", latent_channels=4)
    mean, variance = vae.bn.running_mean.normal_(), vae.bn.running_var.uniform_(0.5, 2)
    vae.save_pretrained("vae")
    latent = mean_of(vae, write_image("a.png", shape=(8, 10))[:, 1:9])
    assert command("encode a.png --vae vae -o z.latent")[0] == 0
    patches = F.pixel_unshuffle(latent, 2)
    assert_holds(
        "z.latent", (patches - mean[:, None, None]) / (variance[:, None, None] + 1e-4) ** 0.5
    )
    assert command("decode z.latent --vae vae -o back.png")[0] == 0
    expected = (vae.decode(latent).sample[0].movedim(0, -1).clamp(-1, 1) + 1) * 127.5
    assert abs(np.array(Image.open("back.png")) - expected.numpy()).max() < 0.6


def test_taesds_scaled_latent_is_not_passed_off_as_comfyuis(command):
    blocks = {"num_encoder_blocks": (1,) * 4, "num_decoder_blocks": (1,) * 4}
    diffusers.AutoencoderTiny(**blocks).save_pretrained("vae")
    write_image("a.png", shape=(16, 16))
    status, _, errors = command("encode a.png --vae vae -o z.latent")
    assert status == 0 and "ComfyUI" in errors and load_file("z.latent").keys() == {"latents"}
    assert command("decode z.latent --vae vae -o back.png")[0] == 0


def test_a_long_video_is_read_as_it_is_encoded(command, monkeypatch):
    small_causal_vae().save_pretrained("vae")
    write_video("long.mkv", noise(401, 8, 8))
    read, ahead, upright, stream = [], [], video_file._upright, labkit.Encoder.stream

    def first_piece(self, pieces):
        for result in stream(self, pieces):
            ahead.append(len(read))
            yield result
            break

    monkeypatch.setattr(video_file, "_upright", lambda *a: read.append(1) or upright(*a))
    monkeypatch.setattr(labkit.Encoder, "stream", first_piece)
    assert command("encode long.mkv --vae vae -o out")[0] == 0 and ahead[0] < 200


def test_a_video_that_is_cut_off_gets_no_latent(command):
    small_causal_vae().save_pretrained("vae")
    write_video(path := Path("cut.mkv"), noise(90, 8, 8))
    path.write_bytes(path.read_bytes()[:3000])
    status, _, errors = command("encode cut.mkv --vae vae -o z.latent")
    assert status == 2 and errors.startswith("labkit: cannot encode cut.mkv: it is cut off")
    assert errors.count("\n") == 1 and not os.path.exists("z.latent")


def test_a_folder_is_mirrored_and_its_bad_files_are_named(encode, vae):
    awkward = "sub/é [red]\x1b[2J\n"
    latents = {
        "a.PNG": "a.latent", "b.jpg": "b.jpg.latent", "b.png": "b.png.latent",
        "b.png.webp": "b.png.webp.latent", f"{awkward}.png": f"{awkward}.latent",
    }  # fmt: skip
    levels = {name: write_image(f"in/{name}", seed) for seed, name in enumerate(latents)}
    for name in ("a.txt", "._a.png", ".cache/c.png", "a-broken.png", "a-broken.mp4"):
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_text("a caption")
    Path("in/sub/up").symlink_to("..")
    Path("in/gone.png").symlink_to("nowhere")
    status, out, errors = encode("in -o out")
    assert (status, out) == (1, "Wrote 5 latents in out\n")
    assert files_in("out") == sorted(latents.values())
    for name, latent in latents.items():
        assert_holds(f"out/{latent}", mean_of(vae, levels[name]))
    assert "in/a-broken.png: it is not an image" in errors and "no file in/gone.png" in errors
    assert "in/a-broken.mp4: it is not a video" in errors and "1 other file (.txt)" in errors
    assert "[8/8] sub/é [red]\\x1b[2J\\n.png\n" in errors
    assert errors.endswith("labkit: 3 files could not be encoded\n")


def test_resuming_encodes_only_what_is_missing_or_out_of_date(encode, vae):
    for seed, name in enumerate("abcde"):
        write_image(f"in/{name}.png", seed)
    assert encode("in -o out")[1] == "Wrote 5 latents in out\n"
    os.unlink("out/a.latent")
    os.truncate("out/b.latent", os.path.getsize("out/b.latent") - 1)
    before = os.stat("in/c.png")
    edited = write_image("in/c.png", 9)
    os.utime("in/c.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert encode("in -o out")[1] == "Wrote 3 latents in out, and kept 2 up to date\n"
    assert_holds("out/c.latent", mean_of(vae, edited))

    shutil.copytree("in", "copy")
    assert "kept 5" in encode("copy -o out --memory-budget 1GiB")[1]
    assert "Wrote 5" in encode("in -o out --no-resume")[1]
    assert "Wrote 5" in encode("in -o out --precision fp32")[1]
    vae.encoder.conv_in.bias += 1
    vae.save_pretrained("vae")
    assert "Wrote 5" in encode("in -o out --precision fp32")[1]


def test_a_source_that_no_longer_encodes_loses_its_outdated_latent(encode):
    write_image("a.png")
    encode("a.png -o z.latent")
    assert encode("a.png -o z.latent") == (0, "z.latent is up to date\n", "")
    Path("a.png").write_text("")
    status, _, errors = encode("a.png -o z.latent")
    assert status == 2 and "latent is deleted" in errors and not os.path.exists("z.latent")


def test_a_latent_keeps_its_name_when_a_source_with_its_stem_comes_or_goes(encode):
    write_image("in/a.png")
    encode("in -o in")
    write_image("in/a.jpg", 1)
    assert encode("in -o in")[:2] == (0, "Wrote 1 latent in in, and kept 1 up to date\n")
    os.unlink("in/a.png")
    assert encode("in -o in")[:2] == (0, "Wrote 0 latents in in, and kept 1 up to date\n")
    assert files_in("in") == ["a.jpg", "a.jpg.latent", "a.latent"]


def test_only_force_replaces_what_is_not_the_sources_own_latent(encode, vae):
    write_image("train/a.png")
    encode("train -o out")
    save_file({"latent_tensor": torch.ones(1)}, "out/b.latent")
    before = [path.read_bytes() for path in sorted(Path("out").iterdir())]
    levels = [write_image(f"test/{name}.png", seed) for seed, name in enumerate("ab", 1)]
    status, _, errors = encode("test -o out")
    assert (
        status == 1
        and "a.latent is the latent of another" in errors
        and "b.latent exists" in errors
    )
    assert [path.read_bytes() for path in sorted(Path("out").iterdir())] == before
    assert encode("test -o out --force")[0] == 0
    assert_holds("out/b.latent", mean_of(vae, levels[1]))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.png -o z.latent", "there is no file or folder absent.png"),
        ("vae -o out", "vae holds no image or video"),
        ("in/a.png -o in/a.png --force", "the output is a .latent"),
        ("in -o z.latent", "the output of a folder is a folder"),
        ("in -o in/a.png/out", "cannot write in in/a.png"),
        ("in/a.png -o vae/diffusion_pytorch_model.safetensors --force", "which is an input"),
        ("vae/config.json -o z.latent", "it is not an image"),
        ("in -o out --precision fp8", "precision must be one of"),
        ("in -o out --memory-budget lots", "number of bytes"),
        ("in/a.png -o z.latent --memory-budget 0", "budget is too small"),
        ("in -o out --ray head", "HOST:PORT"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(encode, line, cause):
    write_image("in/a.png")
    before = files_in(".")
    status, out, errors = encode(line)
    assert (status, out, errors.count("\n")) == (2, "", 1) and cause in errors
    assert files_in(".") == before


def test_a_vae_without_an_encoder_is_refused(command):
    weights = small_causal_vae().state_dict()
    save_file({k: w for k, w in weights.items() if "encoder" not in k}, "vae.safetensors")
    write_image("in/a.png")
    status, _, errors = command("encode in --vae vae.safetensors -o out")
    assert (status, errors.count("\n")) == (2, 1) and "lacks all or part of its encoder" in errors


def full_disk(descriptor):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("cause", ["NaN", "No space left", "limit of 9 numbers"])
def test_a_latent_that_cannot_be_whole_is_not_written(encode, vae, monkeypatch, cause):
    if cause == "NaN":
        vae.encoder.conv_out.bias[0] = torch.nan
        vae.save_pretrained("vae")
    elif cause == "No space left":
        monkeypatch.setattr(os, "fsync", full_disk)
    else:
        monkeypatch.setattr(worker, "MAX_ELEMENTS", 9)
    write_image("in/a.png")
    status, _, errors = encode("in -o out")
    assert status == 1 and cause in errors and files_in("out") == []


def test_a_folder_on_a_ray_cluster_that_loses_a_worker_has_every_latent(tmp_path, encode, vae):
    pytest.importorskip("ray")
    levels = [write_image(f"in/{seed:02}.png", seed) for seed in range(60)]
    arguments = "encode", "in", "--vae", "vae", "-o", "out", "--ray", "local", "--device", "cpu"
    with subprocess.Popen([*LABKIT, *arguments], stderr=subprocess.PIPE, text=True) as driver:
        try:
            next(line for line in driver.stderr if line.startswith("[2/60]"))
            (process := psutil.Process(driver.pid)).suspend()  # or it might finish meanwhile
            done = len(files_in("out"))
            for child in process.children(recursive=True):
                if child.name().startswith("ray::_Actor"):
                    child.kill()
        finally:
            psutil.Process(driver.pid).resume()
        errors = driver.stderr.read()
    assert driver.returncode == 0 and done < 60 and "Lost a worker" in errors, errors
    assert files_in("out") == [f"{seed:02}.latent" for seed in range(60)]
    for seed, each in enumerate(levels):
        assert_holds(f"out/{seed:02}.latent", mean_of(vae, each))
    assert "kept 60" in encode("in -o out")[1]
