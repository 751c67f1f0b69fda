"""The nodes. Saved workflows hold their ids, and the names and order of their inputs.

Every installed copy of the loader imports the two mappings from here.
"""

import json
import time
from typing import Any, ClassVar

import nodes
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from labkit.hosts.comfyui.call import Call
from labkit.hosts.comfyui.decode import DecodeCall
from labkit.hosts.comfyui.encode import EncodeCall
from labkit.vae.precision import NAMES

_CATEGORY = "latent/labkit"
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
_UNUSED = "labkit's tiles are exact, so this counts only for a VAE that ComfyUI itself runs."

_STATS_BY_RESULT = WeakTensorKeyDictionary()
_LAST_STATS: dict[str, Any] = {}


def _tile_inputs(size_step: int) -> dict[str, Any]:
    table = {  # default, least, step, and what it does
        "tile_size": (512, 64, size_step, "labkit takes about the memory of a tile of this size."),
        "overlap": (64, 0, 32, _UNUSED),
        "temporal_size": (64, 8, 4, "For video: the frames in that tile."),
        "temporal_overlap": (8, 4, 4, _UNUSED),
    }
    return {
        name: ("INT", {"default": usual, "min": least, "max": 4096, "step": step, "tooltip": tip})
        for name, (usual, least, step, tip) in table.items()
    }


class _Node:
    CATEGORY = _CATEGORY
    _STOCK_ID: str
    _SOURCE: tuple[str, str]  # the first input's name and type
    _TILES: ClassVar[dict[str, Any]] = {}

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        name, kind = cls._SOURCE
        return {
            "required": {name: (kind,), "vae": ("VAE",), **cls._TILES},
            "optional": dict(_OPTIONS),
        }

    def _run(
        self,
        call: Call,
        x: Tensor,
        source: Any,
        precision: str = "auto",
        memory_budget: Any = "auto",
        **tiles: int,
    ) -> Any:
        """`source` is the stock node's first input, which is or holds `x`."""
        if isinstance(memory_budget, str) and memory_budget.strip().lower() in ("", "auto"):
            memory_budget = None
        tiles = {name: spec["default"] for name, (_, spec) in self._TILES.items()} | tiles
        tile = (tiles["temporal_size"], tiles["tile_size"], tiles["tile_size"]) if tiles else None
        runner = call.runner
        runner.configure(precision, memory_budget, graphs=True)

        def ours() -> Any:
            result = call.run(x, tile, in_own_dtype=precision == "auto")
            return ({"samples": result} if isinstance(call, EncodeCall) else result,)

        def own() -> Any:
            node = nodes.NODE_CLASS_MAPPINGS[self._STOCK_ID]()
            return getattr(node, node.FUNCTION)(vae=call.vae, **{self._SOURCE[0]: source}, **tiles)

        start_s = time.perf_counter()
        outputs = runner.attempt(ours, own)
        time_s = time.perf_counter() - start_s
        stats = {"direction": call.DIRECTION.method, "time_s": time_s, **runner.stats()}
        _LAST_STATS.update(stats)
        if isinstance(outputs, tuple) and (result := _tensor_in(outputs[0])) is not None:
            _STATS_BY_RESULT[result] = stats
        return outputs


class Decode(_Node):
    DESCRIPTION = "A faster VAE Decode, with the same pixels in any memory."
    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "decode"
    _STOCK_ID = "VAEDecode"
    _SOURCE = "samples", "LATENT"

    def decode(self, vae: Any, samples: dict[str, Any], **options: Any) -> Any:
        latent = samples["samples"]
        if getattr(latent, "is_nested", False):
            latent = latent.unbind()[0]  # the video; then comes its audio
        return self._run(DecodeCall(vae), latent, samples | {"samples": latent}, **options)


class DecodeTiled(Decode):
    DESCRIPTION = "A faster VAE Decode (Tiled), with no seams, colour shift or flicker."
    _STOCK_ID = "VAEDecodeTiled"
    _TILES = _tile_inputs(32)


class Encode(_Node):
    DESCRIPTION = "A faster VAE Encode, with the same latent in any memory."
    RETURN_TYPES = ("LATENT",)
    FUNCTION = "encode"
    _STOCK_ID = "VAEEncode"
    _SOURCE = "pixels", "IMAGE"

    def encode(self, vae: Any, pixels: Tensor, **options: Any) -> Any:
        return self._run(EncodeCall(vae), pixels, pixels, **options)


class EncodeTiled(Encode):
    DESCRIPTION = "A faster VAE Encode (Tiled), whose latent is that of the whole image."
    _STOCK_ID = "VAEEncodeTiled"
    _TILES = _tile_inputs(64)


class Stats:
    DESCRIPTION = "The time and plan of a labkit decode or encode, or why ComfyUI did it instead."
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("stats",)
    FUNCTION = "report"
    CATEGORY = _CATEGORY
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tip = "From a labkit {}, so that this node runs after it. With no input: the last call."
        optional = {
            "images": ("IMAGE", {"tooltip": tip.format("decode")}),
            "latent": ("LATENT", {"tooltip": tip.format("encode")}),
        }
        return {"required": {}, "optional": optional}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:
        return float("nan")  # which equals nothing, so ComfyUI never reuses an earlier answer

    def report(self, images: Tensor | None = None, latent: Any = None) -> dict[str, Any]:
        result = _tensor_in(latent if images is None else images)
        stats = None if result is None else _STATS_BY_RESULT.get(result)
        text = json.dumps(stats or _LAST_STATS or {"calls": 0}, indent=2, ensure_ascii=False)
        return {"ui": {"text": [text]}, "result": (text,)}


def _tensor_in(output: Any) -> Tensor | None:
    """Of an IMAGE or a LATENT."""
    found = output.get("samples") if isinstance(output, dict) else output
    return found if isinstance(found, Tensor) else None


NODE_CLASS_MAPPINGS = {
    "LabkitVAEDecode": Decode,
    "LabkitVAEDecodeTiled": DecodeTiled,
    "LabkitVAEEncode": Encode,
    "LabkitVAEEncodeTiled": EncodeTiled,
    "LabkitDecodeStats": Stats,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "LabkitVAEDecode": "VAE Decode (labkit)",
    "LabkitVAEDecodeTiled": "VAE Decode (Tiled, labkit)",
    "LabkitVAEEncode": "VAE Encode (labkit)",
    "LabkitVAEEncodeTiled": "VAE Encode (Tiled, labkit)",
    "LabkitDecodeStats": "VAE Statistics (labkit)",
}
