"""The installer, and the nodes in the real ComfyUI that COMFYUI_DIR names."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, free_port, relative_error, run
from PIL import Image

import labkit
from labkit.hosts.comfyui.install import install
from labkit.vae.files.models import seeded_vae

HERE = Path(__file__).parent
PYTHON = os.environ.get("COMFYUI_PYTHON", sys.executable)
needs_comfyui = pytest.mark.skipif(
    not os.environ.get("COMFYUI_DIR"), reason="needs a ComfyUI checkout in COMFYUI_DIR"
)


@pytest.mark.parametrize(
    ("made", "given"),
    [("custom_nodes", "."), ("custom_nodes", "custom_nodes"), ("ComfyUI/custom_nodes", ".")],
)
def test_installing_twice(tmp_path, made, given):
    (tmp_path / made).mkdir(parents=True)
    for _ in range(2):
        done = run("comfyui", tmp_path / given)
        assert done.returncode == 0 and "Restart ComfyUI" in done.stdout
    files = {str(path.relative_to(tmp_path / made)) for path in tmp_path.rglob("*.*")}
    assert files == {"labkit_nodes/__init__.py", "labkit_nodes/requirements.txt"}


def test_a_wrong_folder_or_anothers_nodes_are_left_alone(tmp_path):
    for path, cause in [(tmp_path / "absent", "there is no folder"), (tmp_path, "no custom_nodes")]:
        done = run("comfyui", path)
        assert done.returncode == 2 and cause in done.stderr and not list(tmp_path.iterdir())
    theirs = tmp_path / "custom_nodes/labkit_nodes/__init__.py"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("mine = 1")
    with pytest.raises(ValueError, match="is not labkit's"):
        install(tmp_path)
    assert theirs.read_text() == "mine = 1"


def test_labkits_path_stays_text_in_the_loader(tmp_path, monkeypatch):
    package = tmp_path / """it's "{ü}" \\n""" / "labkit"
    (package / "hosts/comfyui").mkdir(parents=True)
    (package / "__init__.py").touch()
    names = "NODE_CLASS_MAPPINGS = NODE_DISPLAY_NAME_MAPPINGS = print(__file__ == __spec__.origin)"
    (package / "hosts/comfyui/_nodes.py").write_text(names)
    (tmp_path / "custom_nodes").mkdir()
    monkeypatch.setattr(labkit, "__file__", str(package / "__init__.py"))
    # Without site-packages, this Python has no labkit of its own.
    done = run(install(tmp_path) / "__init__.py", command=[sys.executable, "-I", "-S"])
    assert (done.stdout, done.stderr) == ("True\n", "")


def flags_for(folder, *newer):
    """With those of `newer` that this version knows."""
    known = (Path(folder) / "comfy/cli_args.py").read_text()
    flags = ["--fp32-vae", *(flag for flag in newer if flag.partition("=")[0] in known)]
    return flags + ["--cpu"] * (not torch.cuda.is_available())


@needs_comfyui
@pytest.mark.parametrize(
    "flags",
    ["", pytest.param("--disable-dynamic-vram --disable-cuda-malloc", marks=pytest.mark.gpu)],
)
def test_the_nodes_against_the_stock_nodes(flags):
    folder = os.environ["COMFYUI_DIR"]
    arguments = HERE / "comfyui_setup.py", "test", folder, *flags_for(folder, *flags.split())
    done = run(*arguments, command=[PYTHON], cwd=ROOT)
    print(done.stdout, done.stderr)
    assert done.returncode == 0


@contextlib.contextmanager
def comfyui_server(folder):
    """Gives a function that gets or posts JSON."""
    port = free_port()
    flags = ["--listen=127.0.0.1", f"--port={port}"]
    flags += flags_for(folder, "--disable-api-nodes", f"--front-end-root={folder / 'input'}")

    def ask(path, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data)
        with urllib.request.urlopen(request, timeout=60) as reply:
            return json.load(reply)

    with open(folder / "log", "w") as log:
        command = [PYTHON, HERE / "comfyui_setup.py", "serve", folder, *flags]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        for _ in range(1200):
            assert server.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(OSError):
                ask("/queue")
                break
            time.sleep(0.1)
        yield ask
    finally:
        server.kill()
        server.wait(60)


def copy_of_comfyui(folder):
    """Without its user's nodes, models and pictures."""
    source = Path(os.environ["COMFYUI_DIR"])
    own = {"custom_nodes", "models", "input", "output", "user", "temp", "extra_model_paths.yaml"}
    left_out = own | {".git", ".venv", "venv"}
    shutil.copytree(source, folder, ignore=lambda at, _: left_out if Path(at) == source else ())
    for name in ("custom_nodes", "models/vae", "input"):
        (folder / name).mkdir(parents=True)
    return folder


@needs_comfyui
def test_a_workflow_that_decodes_a_saved_latent_and_encodes_the_image(tmp_path):
    folder = copy_of_comfyui(tmp_path / "ComfyUI")
    assert run("comfyui", folder).returncode == 0
    weights = {name: w.half() for name, w in seeded_vae().state_dict().items()}
    safetensors.torch.save_file(weights, folder / "models/vae/sd.safetensors")
    latent = {"latent_tensor": torch.randn(1, 4, 6, 8), "latent_format_version_0": torch.empty(0)}
    safetensors.torch.save_file(latent, folder / "input/saved.latent")

    def node(kind, **inputs):
        return {"class_type": kind, "inputs": inputs}

    sources = {"samples": ["latent", 0], "vae": ["vae", 0]}
    tiles = {"tile_size": 512, "overlap": 64, "temporal_size": 64, "temporal_overlap": 8}
    budget = "256MiB" if torch.cuda.is_available() else "64MiB"  # a GPU's libraries take that alone
    decodes = {
        "stock": node("VAEDecode", **sources),
        "labkit": node("LabkitVAEDecode", **sources),
        "tiled": node("LabkitVAEDecodeTiled", **sources, **tiles, memory_budget=budget),
    }
    sources = {"pixels": ["stock", 0], "vae": ["vae", 0]}
    encodes = {
        "stock_latent": node("VAEEncode", **sources),
        "labkit_latent": node("LabkitVAEEncode", **sources),
        "tiled_latent": node("LabkitVAEEncodeTiled", **sources, **tiles, memory_budget=budget),
    }
    workflow = {
        "latent": node("LoadLatent", latent="saved.latent"),
        "vae": node("VAELoader", vae_name="sd.safetensors"),
        "stats": node("LabkitDecodeStats", images=["labkit", 0]),
        "encode_stats": node("LabkitDecodeStats", latent=["tiled_latent", 0]),
        **decodes,
        **encodes,
        **{f"{n}.latent": node("SaveLatent", samples=[n, 0], filename_prefix=n) for n in encodes},
        **{f"{n}.png": node("SaveImage", images=[n, 0], filename_prefix=n) for n in decodes},
    }
    with comfyui_server(folder) as ask:
        name = ask("/prompt", {"prompt": workflow})["prompt_id"]
        for _ in range(1200):
            if history := ask(f"/history/{name}"):
                break
            time.sleep(0.1)
    assert history[name]["status"]["status_str"] == "success", (folder / "log").read_text()
    for output, direction in [("stats", "decode"), ("encode_stats", "encode")]:
        stats = json.loads(history[name]["outputs"][output]["text"][0])
        assert (stats["direction"], stats["fallback"]) == (direction, None)
        assert stats["plan"]["precision"] == "fp32"
    stock, *others = (
        safetensors.torch.load_file(folder / f"output/{each}_00001_.latent")["latent_tensor"]
        for each in encodes
    )
    assert all(relative_error(latent, stock) < 1e-4 for latent in others)
    stock, *others = (
        np.array(Image.open(folder / f"output/{each}_00001_.png"), int) for each in decodes
    )
    assert stock.shape == (48, 64, 3) and stock.std() > 10
    assert all(abs(pixels - stock).max() <= 1 for pixels in others)
