"""labkit's nodes against ComfyUI's: `comfyui_nodes.py COMFYUI_DIR [ITS FLAGS]`.

VAE Decode and VAE Encode, between a latent and an IMAGE that are both on the host. The VAEs have
their real widths and seeded weights.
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
from labkit.vae.direction import DECODE, ENCODE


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


def inputs(node: str, vae: str, width: int, height: int, frames: int) -> tuple[Any, ...]:
    family, _, unloaded = vae.partition(", ")
    if node == "Encode":
        x = torch.rand(frames, height, width, 3)
    else:
        sides = [4] if family == "SD" else [16, (frames + 3) // 4]
        x = torch.randn(1, *sides, height // 8, width // 8)
    return node, vaes(family), x, bool(unloaded)


@torch.inference_mode()
def by(prefix: str, node: str, pair: Any, x: torch.Tensor, unloads: bool, which: int = 0) -> Any:
    if unloads:  # as when the denoiser needs all the memory between two calls
        comfy.model_management.unload_all_models()
    made = (NODE_CLASS_MAPPINGS if prefix else nodes.NODE_CLASS_MAPPINGS)[f"{prefix}VAE{node}"]()
    if node == "Encode":
        return made.encode(vae=pair[which], pixels=x)[0]["samples"]
    return made.decode(vae=pair[which], samples={"samples": x})[0]


def by_labkit(node: str, pair: Any, x: torch.Tensor, unloads: bool) -> Any:
    result = by("Labkit", node, pair, x, unloads)
    assert runner_of(pair[0], ENCODE if node == "Encode" else DECODE).monitor.fallback is None
    return result


suite = labkit.Suite(
    "ComfyUI nodes",
    [
        dict(zip(("node", "vae", "width", "height", "frames"), (node, *size), strict=True))
        for node in ("Decode", "Encode")
        for size in SIZES[ON_GPU]
    ],
    inputs,
    {"stock": functools.partial(by, ""), "labkit": by_labkit},
    reference=functools.partial(by, "", which=1),
    tolerance=tolerance("bf16" if ON_GPU else "fp32", torch.device("cpu")),
    metric="wall",
    note=f"Seeded weights, in {' '.join(['ComfyUI', *FLAGS])}. Errors are against its fp32.",
    max_time_s=4 if ON_GPU else 30,
)
print_rows(suite.run().to_dict("records"))
