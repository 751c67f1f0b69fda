"""The VAE families by name, and diffusers modules for them: loaded, or seeded."""

import contextlib
import importlib
import logging
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from labkit import text_files
from labkit.errors import InputError, one_line
from labkit.vae.files.checkpoint.read import read_vae
from labkit.vae.files.checkpoint.weights import BAD_SETTINGS, ENCODING, drop_encoder

_ENDINGS = (".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin")
_DIFFUSERS_WEIGHTS = re.compile(r"diffusion_pytorch_model(?:\.(\w+))?\.(safetensors|bin)")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DECODING = ("decoder.", "post_quant_conv.", "quantize.")
_SD_WIDTHS = (128, 256, 512, 512)
_SANA_BLOCKS = ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3
# Each as it is published, but for what is its class's default.
FAMILIES: dict[str, dict[str, Any]] = {
    "Wan 2.1": {"kind": "AutoencoderKLWan"},
    "Wan 2.2": {
        "kind": "AutoencoderKLWan", "base_dim": 160, "decoder_base_dim": 256, "z_dim": 48,
        "is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2,
        "scale_factor_spatial": 16,
    },
    "Qwen-Image": {"kind": "AutoencoderKLQwenImage"},
    "Qwen-Image 2.1": {"kind": "AutoencoderKLQwenImage21"},
    "LTX-Video": {"kind": "AutoencoderKLLTXVideo"},
    "LTX-2": {
        "kind": "AutoencoderKLLTX2Video", "decoder_causal": False,
        "spatial_compression_ratio": 32, "temporal_compression_ratio": 8,
    },
    "HunyuanVideo 1.5": {"kind": "AutoencoderKLHunyuanVideo15"},
    "DC-AE": {
        "kind": "AutoencoderDC", "encoder_block_types": _SANA_BLOCKS,
        "decoder_block_types": _SANA_BLOCKS, "upsample_block_type": "interpolate",
        "downsample_block_type": "Conv",
    },
    "TAESD": {"kind": "AutoencoderTiny"},
}  # fmt: skip

Config = Mapping[str, Any] | str | os.PathLike[str]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """labkit itself reports what matters of all that these libraries say while they load."""
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as restore:
        for name in ("diffusers", "huggingface_hub"):
            importlib.import_module(name)  # which sets its logger's level
            logger = logging.getLogger(name)
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


@_quietly()
def load_vae(source: str | os.PathLike[str], *, config: Config | None = None) -> Any:
    """From a single file, or a diffusers folder or hub repository: a VAE's own, or a pipeline's.

    `config` says what a single file's shapes cannot. It is a diffusers config or some of its
    settings: a dict, a JSON file, or a folder or hub id that has one.
    """
    path = text_files.as_path(source)
    is_file = not os.path.isdir(path) and (os.path.lexists(path) or path.suffix.lower() in _ENDINGS)
    if config is not None:
        if not is_file:
            raise InputError(f"a config goes with a VAE's single file, which {source} is not")
        return read_vae(path, config if isinstance(config, Mapping) else _config(config)[0])
    if not is_file:
        return _from_diffusers(source, _only_variant(path))
    match = _DIFFUSERS_WEIGHTS.fullmatch(path.name)
    if match and os.path.isfile(path) and _has_diffusers_config(path.parent):
        # That says what no shape does, and serves families that labkit does not know.
        return _from_diffusers(path.parent, match[1], match[2] == "safetensors")
    return read_vae(path, {})


def _name(source: str | os.PathLike[str]) -> str:
    """For diffusers, which would look for any path that does not exist on the hub."""
    if os.path.exists(path := text_files.as_path(source)):
        return os.fspath(path)
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or path.suffix == ".json":
        raise InputError(f"there is no folder or file {path}")
    return source


def _config(source: str | os.PathLike[str]) -> tuple[dict[str, Any], str | None]:
    """With the subfolder that it is in, if `source` is a pipeline."""
    import diffusers

    name = _name(source)
    try:
        try:
            subfolder, config = None, diffusers.AutoencoderKL.load_config(name)
        except OSError:
            subfolder, config = "vae", diffusers.AutoencoderKL.load_config(name, subfolder="vae")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load a VAE's config from {name}: {one_line(error)}") from error
    if not isinstance(config, dict):
        raise InputError(f"the config of {name} is not a JSON object")
    return config, subfolder


def _has_diffusers_config(folder: Path) -> bool:
    """Tencent publishes its own layout under diffusers' file names, with a class of its own."""
    import diffusers

    if not os.path.isfile(folder / "config.json"):
        return False
    class_name = _config(folder)[0].get("_class_name")
    return not class_name or hasattr(diffusers, str(class_name))


def _only_variant(folder: Path) -> str | None:
    """Such as "fp16", where that is all that was downloaded."""
    folder = folder if os.path.isfile(folder / "config.json") else folder / "vae"
    names = (file.name for file in folder.glob("diffusion_pytorch_model.*"))
    variants = {match[1] for match in map(_DIFFUSERS_WEIGHTS.fullmatch, names) if match}
    return variants.pop() if len(variants) == 1 else None


def _from_diffusers(
    source: str | os.PathLike[str], variant: str | None = None, is_safe: bool | None = None
) -> Any:
    import diffusers

    name, (config, subfolder) = _name(source), _config(source)
    if not (class_name := config.get("_class_name")):
        raise InputError(f"{name} is not a VAE of diffusers: its config has no _class_name")
    try:
        kind = getattr(diffusers, str(class_name), None)
        if not hasattr(kind, "decode"):
            advice = "" if kind else " of diffusers; try the file of its weights"
            raise InputError(
                f"{name} holds {text_files.quoted(class_name)}, which is not a VAE{advice}"
            )
        vae, report = kind.from_pretrained(  # type: ignore[union-attr]
            name,
            subfolder=subfolder,
            variant=variant,
            use_safetensors=is_safe,
            output_loading_info=True,
        )
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot load a VAE from {name}: {one_line(error)}") from error
    except BAD_SETTINGS as error:
        cause = f"a value in its config.json does not suit that class ({one_line(error)})"
        raise InputError(f"cannot load a VAE from {name}: {cause}") from error
    # diffusers would leave such weights random, with no more than a log line.
    if missing := [key for key in report["missing_keys"] if not key.startswith(ENCODING)]:
        raise InputError(f"{name} lacks {len(missing)} of the VAE's weights, such as {missing[0]}")
    if extra := [key for key in report["unexpected_keys"] if key.startswith(_DECODING)]:
        raise InputError(
            f"{name} has {text_files.quoted(extra[0])}, which its config has no place for"
        )
    is_unused = any(key.startswith(ENCODING) for key in report["unexpected_keys"])
    return _decoder_alone(vae) if report["missing_keys"] or is_unused else vae


def _decoder_alone(vae: Any) -> Any:
    import diffusers

    if not isinstance(vae, diffusers.AutoencoderKLQwenImage):
        return drop_encoder(vae)
    # That class's decode walks its encoder. Wan's has the same decoder, and does not.
    colours = vae.config.get("input_channels", 3)
    with torch.device("meta"):
        wan = diffusers.AutoencoderKLWan.from_config(
            {k: v for k, v in vae.config.items() if k != "input_channels"}, out_channels=colours
        )
    drop_encoder(wan).load_state_dict(drop_encoder(vae).state_dict(), assign=True)
    return wan.eval()


def seeded_vae(
    widths: tuple[int, ...] = _SD_WIDTHS, kind: str = "AutoencoderKL", **config: Any
) -> Any:
    """The SD architecture, or a variation, with the same random weights every time."""
    blocks = {
        "down_block_types": ("DownEncoderBlock2D",) * len(widths),
        "up_block_types": ("UpDecoderBlock2D",) * len(widths),
        "block_out_channels": widths,
    }
    return _seeded(kind, **{**blocks, "layers_per_block": 2, "sample_size": 1024, **config})


def seeded_family(family: str, **config: Any) -> Any:
    """The same for one of FAMILIES."""
    return _seeded(**FAMILIES[family] | config)


def _seeded(kind: str, **config: Any) -> Any:
    import diffusers

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        vae = getattr(diffusers, kind)(**config)
        # A fresh norm has weight 1 and bias 0, which would hide a decoder that ignores them.
        for module in vae.modules():
            if hasattr(module, "gamma"):
                module.gamma.uniform_(0.5, 1.5)
            elif "Norm" in type(module).__name__ and getattr(module, "weight", None) is not None:
                module.weight.uniform_(0.5, 1.5)
                module.bias.normal_(0, 0.2)
    return vae.eval().requires_grad_(False)
