"""labkit's nodes against ComfyUI's.

`comfyui_nodes.py COMFYUI_DIR [--case NAME]... [--quick] [ITS FLAGS]`

VAE Decode and VAE Encode, between a latent and an IMAGE that are both on the host. The VAEs have
their real widths and seeded weights. Without --case, all cases run. --quick takes a few
rounds, records nothing, and gives the distance from the stock node in place of an error.
"""

# ruff: noqa: E402  (ComfyUI chooses PyTorch's allocator, so it is imported first)

import argparse
import functools
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/hosts"))
import comfyui_setup

ON_GPU = "--cpu" not in sys.argv
SIZES = {
    True: {
        "sd-512": ("SD", 512, 512, 1),
        "sd-1024": ("SD", 1024, 1024, 1),
        "sd-unloaded": ("SD, unloaded", 1024, 1024, 1),
        "wan": ("Wan 2.1", 832, 480, 81),
        "wan2.2": ("Wan 2.2", 1280, 704, 61),
        "qwen": ("Qwen-Image", 1024, 1024, 1),
        "ltx": ("LTX-Video", 1216, 704, 121),
        "ltx2": ("LTX-2", 1280, 704, 121),
        "hunyuan1.5": ("HunyuanVideo 1.5", 848, 480, 33),
        "taesd": ("TAESD", 1024, 1024, 1),
    },
    False: {
        "sd-192": ("SD", 192, 192, 1),
        "sd-unloaded": ("SD, unloaded", 192, 192, 1),
        "wan": ("Wan 2.1", 64, 64, 9),
    },
}
CASES = {
    f"{node.lower()}-{name}": dict(
        zip(("node", "vae", "width", "height", "frames"), (node, *size), strict=True)
    )
    for node in ("Decode", "Encode")
    for name, size in SIZES[ON_GPU].items()
}
parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("folder", metavar="COMFYUI_DIR")
parser.add_argument("--case", action="append", choices=CASES)
parser.add_argument("--quick", action="store_true")
ARGUMENTS, FLAGS = parser.parse_known_args()
comfyui_setup.load(ARGUMENTS.folder, FLAGS)

import comfy.model_management
import comfy.sd
import nodes
import torch
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.wan import vae as wan
from comfy.ldm.wan import vae2_2
from comfy.taesd.taesd import TAESD

import labkit
from labkit.cli.handlers.result_table import print_rows
from labkit.hosts.comfyui._nodes import NODE_CLASS_MAPPINGS
from labkit.hosts.comfyui.memory import runner_of
from labkit.suites.vae.image_models import tolerance
from labkit.vae.direction import DECODE, ENCODE


def ltx2_config() -> dict[str, Any]:
    encoder = [["res_x", 4]]
    for axes, count in (("space", 6), ("time", 6), ("all", 2), ("all", 2)):
        encoder += [[f"compress_{axes}_res", {"multiplier": 2}], ["res_x", count]]
    decoder = [["res_x", 5], *[comfyui_setup.NARROWING, ["res_x", 5]] * 3]
    return comfyui_setup.ltx_config({"encoder_blocks": encoder, "decoder_blocks": decoder})


def seeded(family: str) -> dict[str, torch.Tensor]:
    in_time = {"temperal_downsample": [False, True, True]}
    match family:
        case "SD":
            return comfyui_setup.sd_weights(width=128)
        case "HunyuanVideo 1.5":
            widths = [128, 256, 512, 1024, 1024]
            return comfyui_setup.hunyuan_weights(block_out_channels=widths, num_res_blocks=2)
        case "Wan 2.2":
            model = vae2_2.WanVAE(z_dim=48, **in_time)
        case "LTX-Video" | "LTX-2":
            model = VideoVAE(config=ltx2_config() if family == "LTX-2" else None)
        case "TAESD":
            model = TAESD()
        case _:
            model = wan.WanVAE(96, 16, **in_time)
    return comfyui_setup.randomized(model)


@functools.lru_cache(maxsize=1)
@torch.inference_mode()
def vaes(family: str) -> list[Any]:
    """As ComfyUI loads it, and in fp32 for the reference."""
    weights = seeded(family)
    metadata = {"config": json.dumps({"vae": ltx2_config()})} if family == "LTX-2" else None
    dtypes = [None] if ARGUMENTS.quick else [None, torch.float32]
    return [comfy.sd.VAE(sd=dict(weights), dtype=dtype, metadata=metadata) for dtype in dtypes]


def inputs(node: str, vae: str, width: int, height: int, frames: int) -> tuple[Any, ...]:
    family, _, unloaded = vae.partition(", ")
    if node == "Encode":
        x = torch.rand(frames, height, width, 3)
    else:
        loaded = vaes(family)[0]
        scale = loaded.spacial_compression_decode()
        latent_frames = [loaded.downscale_ratio[0](frames)] if loaded.latent_dim == 3 else []
        x = torch.randn(1, loaded.latent_channels, *latent_frames, height // scale, width // scale)
    # By name, since ComfyUI changes a VAE as it loads it, and a suite checks its arguments.
    return node, family, x, bool(unloaded)


@torch.inference_mode()
def by(prefix: str, node: str, family: str, x: torch.Tensor, unloads: bool, which: int = 0) -> Any:
    vae = vaes(family)[which]
    if unloads:  # as when the denoiser needs all the memory between two calls
        comfy.model_management.unload_all_models()
    made = (NODE_CLASS_MAPPINGS if prefix else nodes.NODE_CLASS_MAPPINGS)[f"{prefix}VAE{node}"]()
    if node == "Encode":
        return made.encode(vae=vae, pixels=x)[0]["samples"]
    return made.decode(vae=vae, samples={"samples": x})[0]


def by_labkit(node: str, family: str, x: torch.Tensor, unloads: bool) -> Any:
    result = by("Labkit", node, family, x, unloads)
    runner = runner_of(vaes(family)[0], ENCODE if node == "Encode" else DECODE)
    assert runner.monitor.fallback is None
    return result


def print_quickly(suite: labkit.Suite) -> None:
    """The suite calls each node a dozen times or more, which for a clip takes a minute."""
    for case in suite.cases:
        arguments = inputs(**case)
        theirs, ours = (node(*arguments) for node in suite.variants.values())  # which warms them
        distance = float((ours - theirs).norm() / theirs.norm())
        del theirs, ours
        times_ms: dict[str, list[float]] = {name: [] for name in suite.variants}
        while len(times_ms["stock"]) < 3 or sum(times_ms["stock"]) < 1500:
            for name, node in suite.variants.items():
                start_s = time.perf_counter()
                node(*arguments)  # whose result is on the host, so the GPU has finished
                times_ms[name].append(1e3 * (time.perf_counter() - start_s))
        stock_ms, labkit_ms = map(statistics.median, times_ms.values())
        print("{node} {vae}, {width}×{height}×{frames}:".format(**case), end=" ")
        for name, times in times_ms.items():
            print(
                f"{name} {statistics.median(times):.1f} ms ({min(times):.1f}–{max(times):.1f}),",
                end=" ",
            )
        print(f"{stock_ms / labkit_ms:.2f}× in {len(times)} rounds, distance {distance:.2g}")


suite = labkit.Suite(
    "ComfyUI nodes",
    [CASES[name] for name in dict.fromkeys(ARGUMENTS.case or CASES)],
    inputs,
    {"stock": functools.partial(by, ""), "labkit": by_labkit},
    reference=functools.partial(by, "", which=1),
    tolerance=tolerance("bf16" if ON_GPU else "fp32", torch.device("cpu")),
    metric="wall",
    note=f"Seeded weights, in {' '.join(['ComfyUI', *FLAGS])}. Errors are against its fp32.",
    max_time_s=4 if ON_GPU else 30,
)
if ARGUMENTS.quick:
    print_quickly(suite)
else:
    print_rows(suite.run().to_dict("records"))
