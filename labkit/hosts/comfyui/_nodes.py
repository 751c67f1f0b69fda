"""The nodes. Saved workflows hold their ids, and the names and order of their inputs.

Every installed copy of the loader imports the two mappings from here.
"""

import json
import time
from typing import Any

import nodes
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from labkit.hosts.comfyui import decode, memory
from labkit.vae.precision import NAMES

_CATEGORY = "latent/labkit"
_SOURCES = {"samples": ("LATENT",), "vae": ("VAE",)}
_OPTIONS = {
    "precision": (
        list(NAMES),
        {"default": "auto", "tooltip": "What to compute in. auto is the VAE's own dtype."},
    ),
    "memory_budget": (
        "STRING",
        {
            "default": "auto",
            "tooltip": "The most working memory, such as 2GiB. auto is what is free.",
        },
    ),
}
_UNUSED = "labkit's tiles are exact, so this counts only for a VAE that ComfyUI itself decodes."
_TILES = {  # default, least, step, and what it does
    "tile_size": (512, 64, 32, "labkit takes about the memory that a tile of this size would."),
    "overlap": (64, 0, 32, _UNUSED),
    "temporal_size": (64, 8, 4, "For video: the frames in that tile."),
    "temporal_overlap": (8, 4, 4, _UNUSED),
}

_STATS_BY_IMAGE = WeakTensorKeyDictionary()
_LAST_STATS: dict[str, Any] = {}


class Decode:
    DESCRIPTION = "A faster VAE Decode, with the same pixels in any memory."
    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "decode"
    CATEGORY = _CATEGORY

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": dict(_SOURCES), "optional": dict(_OPTIONS)}

    def decode(
        self,
        vae: Any,
        samples: dict[str, Any],
        precision: str = "auto",
        memory_budget: Any = "auto",
    ) -> Any:
        return _run("VAEDecode", vae, samples, precision, memory_budget, {})


class DecodeTiled:
    DESCRIPTION = "A faster VAE Decode (Tiled), with no seams, colour shift or flicker."
    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "decode"
    CATEGORY = _CATEGORY

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tiles = {
            name: (
                "INT",
                {"default": usual, "min": least, "max": 4096, "step": step, "tooltip": tip},
            )
            for name, (usual, least, step, tip) in _TILES.items()
        }
        return {"required": _SOURCES | tiles, "optional": dict(_OPTIONS)}

    def decode(
        self,
        vae: Any,
        samples: dict[str, Any],
        tile_size: int = 512,
        overlap: int = 64,
        temporal_size: int = 64,
        temporal_overlap: int = 8,
        precision: str = "auto",
        memory_budget: Any = "auto",
    ) -> Any:
        tiles = dict(
            zip(_TILES, (tile_size, overlap, temporal_size, temporal_overlap), strict=True)
        )
        return _run("VAEDecodeTiled", vae, samples, precision, memory_budget, tiles)


class Stats:
    DESCRIPTION = "The time and plan of a labkit decode, or why ComfyUI decoded instead."
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("stats",)
    FUNCTION = "report"
    CATEGORY = _CATEGORY
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tip = "From a labkit decode, so that this node runs after it. Without it: the last decode."
        return {"required": {}, "optional": {"images": ("IMAGE", {"tooltip": tip})}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:
        return float("nan")  # which equals nothing, so ComfyUI never reuses an earlier answer

    def report(self, images: Tensor | None = None) -> dict[str, Any]:
        stats = _STATS_BY_IMAGE.get(images) if isinstance(images, Tensor) else None
        text = json.dumps(stats or _LAST_STATS or {"calls": 0}, indent=2, ensure_ascii=False)
        return {"ui": {"text": [text]}, "result": (text,)}


def _run(
    stock_id: str,
    vae: Any,
    samples: dict[str, Any],
    precision: str,
    memory_budget: Any,
    tiles: dict[str, int],
) -> Any:
    latent = samples["samples"]
    if getattr(latent, "is_nested", False):
        latent = latent.unbind()[0]  # the video; then comes its audio
    if isinstance(memory_budget, str) and memory_budget.strip().lower() in ("", "auto"):
        memory_budget = None
    runner = memory.runner_of(vae)
    # A graph would keep gigabytes between decodes, which ComfyUI could not count.
    runner.configure(precision, memory_budget, graphs=False)

    def ours() -> Any:
        tile = (tiles["temporal_size"], tiles["tile_size"], tiles["tile_size"]) if tiles else None
        return (decode.decode(runner, vae, latent, tile, in_own_dtype=precision == "auto"),)

    def own() -> Any:
        node = nodes.NODE_CLASS_MAPPINGS[stock_id]()
        return getattr(node, node.FUNCTION)(vae=vae, samples=samples | {"samples": latent}, **tiles)

    start_s = time.perf_counter()
    result = runner.attempt(ours, own)
    stats = {"time_s": time.perf_counter() - start_s, **runner.stats()}
    _LAST_STATS.update(stats)
    if isinstance(result, tuple) and isinstance(result[0], Tensor):
        _STATS_BY_IMAGE[result[0]] = stats
    return result


NODE_CLASS_MAPPINGS = {
    "LabkitVAEDecode": Decode,
    "LabkitVAEDecodeTiled": DecodeTiled,
    "LabkitDecodeStats": Stats,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "LabkitVAEDecode": "VAE Decode (labkit)",
    "LabkitVAEDecodeTiled": "VAE Decode (Tiled, labkit)",
    "LabkitDecodeStats": "Decode Statistics (labkit)",
}
