"""labkit's VAE Decode node against ComfyUI's: `comfyui_nodes.py COMFYUI_DIR [ITS FLAGS]`.

From a latent to an IMAGE on the host. The VAEs have their real widths and seeded weights.
"""

# ruff: noqa: E402  (ComfyUI chooses PyTorch's allocator, so it is imported first)

import functools
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/hosts"))
import comfyui_setup

FOLDER, *FLAGS = sys.argv[1:]
ON_GPU = "--cpu" not in FLAGS
SIZES = {
    True: [
        ("SD", 512, 512, 1),
        ("SD", 1024, 1024, 1),
        ("SD, unloaded", 1024, 1024, 1),
        ("Wan 2.1", 832, 480, 81),
    ],
    False: [("SD", 192, 192, 1), ("SD, unloaded", 192, 192, 1), ("Wan 2.1", 64, 64, 9)],
}
comfyui_setup.load(FOLDER, FLAGS)

import comfy.ldm.wan.vae
import comfy.model_management
import comfy.sd
import nodes
import torch

import labkit
from labkit.cli.handlers.result_table import print_rows
from labkit.hosts.comfyui._nodes import NODE_CLASS_MAPPINGS
from labkit.hosts.comfyui.memory import runner_of
from labkit.suites.vae.image_models import tolerance


@functools.lru_cache(maxsize=1)
@torch.inference_mode()
def vaes(family: str) -> tuple[Any, Any]:
    """As ComfyUI loads it, and in fp32."""
    if family == "SD":
        weights = comfyui_setup.sd_weights(width=128)
    else:
        model = comfy.ldm.wan.vae.WanVAE(96, 16, temperal_downsample=[False, True, True])
        weights = comfyui_setup.randomized(model)
    return comfy.sd.VAE(sd=dict(weights)), comfy.sd.VAE(sd=dict(weights), dtype=torch.float32)


def inputs(vae: str, width: int, height: int, frames: int) -> tuple[Any, torch.Tensor, bool]:
    family, _, unloaded = vae.partition(", ")
    sides = [4] if family == "SD" else [16, (frames + 3) // 4]
    return vaes(family), torch.randn(1, *sides, height // 8, width // 8), bool(unloaded)


@torch.inference_mode()
def by(node: Any, pair: Any, latent: torch.Tensor, unloads: bool, which: int = 0) -> torch.Tensor:
    if unloads:  # as when the denoiser needs all the memory between two decodes
        comfy.model_management.unload_all_models()
    return node().decode(vae=pair[which], samples={"samples": latent})[0]


def by_labkit(pair: Any, latent: torch.Tensor, unloads: bool) -> torch.Tensor:
    image = by(NODE_CLASS_MAPPINGS["LabkitVAEDecode"], pair, latent, unloads)
    assert runner_of(pair[0]).monitor.fallback is None
    return image


suite = labkit.Suite(
    "ComfyUI nodes",
    [dict(zip(("vae", "width", "height", "frames"), size, strict=True)) for size in SIZES[ON_GPU]],
    inputs,
    {"stock": functools.partial(by, nodes.VAEDecode), "labkit": by_labkit},
    reference=functools.partial(by, nodes.VAEDecode, which=1),
    tolerance=tolerance("bf16" if ON_GPU else "fp32", torch.device("cpu")),
    metric="wall",
    note=f"Seeded weights, in {' '.join(['ComfyUI', *FLAGS])}. Errors are against its fp32.",
    max_time_s=4 if ON_GPU else 30,
)
print_rows(suite.run().to_dict("records"))
