"""A diffusers VAE from a single file, whose shapes say what it is unless a config does."""

import contextlib
import inspect
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from labkit import text_files
from labkit.errors import InputError, one_line
from labkit.vae.files import keys, tensor_file
from labkit.vae.files.tensor_file import Entry

_Entries = dict[str, Entry]

_FIRST_LAYER = re.compile(r"(|.*\.)decoder\.(?:conv_in|conv1)\.weight")
_USUAL_PREFIXES = ("", "first_stage_model.", "vae.")
_ADAPTER = re.compile(r"(?:^|[._])(?:lora|lokr|hada)[._]", re.IGNORECASE)
ENCODING = ("encoder.", "quant_conv.")
# What a decode does not depend on: leftovers of training, and a full checkpoint's other models.
_UNUSED = (
    "loss.", "model_ema.", "bn.num_batches_tracked",
    "model.", "cond_stage_model.", "conditioner.", "text_encoders.",
)  # fmt: skip
# No shape tells a norm's groups or the activation. These VAEs all have 32 groups and SiLU.
# Each is its widths, latent channels and whether it has a post_quant_conv.
_PUBLISHED = {
    ((128, 256, 512, 512), 4, True),  # SD and SDXL
    ((128, 256, 512), 4, True),  # SD's x4 upscaler
    ((128, 256, 512, 512), 16, False),  # SD3 and Flux.1
    ((128, 256, 512, 512), 32, True),  # Flux.2
    ((96, 192, 384, 384), 32, True),  # Flux.2's small decoder
}
_PUBLISHED_BLOCKS, _PUBLISHED_GROUPS = 2, 32
_WAN_22 = True, 48, 12  # residual, with so many latent and output channels
_SAME_DECODER = {"AutoencoderKLQwenImage": "AutoencoderKLWan"}
# Without this, the classes' defaults, which are SD's and Wan 2.1's, would pass for the file's.
_NO_SCALING = dict.fromkeys(("scaling_factor", "latents_mean", "latents_std"))
_MAX_REPEATS = 16  # of levels, and of blocks in a level
_MAX_WEIGHTS = 2**31  # three times Wan 2.2's. A pickle can claim any shape in a few bytes
_UNKNOWN = "its VAE is not of the SD, Flux or Wan families"
_USE_FOLDER = "give its diffusers folder instead"
# diffusers passes a config's values on unchecked, so a bad one may raise any of these.
BAD_SETTINGS = (
    ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError,
    ValueError,
)  # fmt: skip


class _Reading(NamedTuple):
    """What the shapes say."""

    kind: str  # a class of diffusers
    settings: dict[str, Any]
    untold: dict[str, Any]  # settings that they leave open, with diffusers' defaults


def read_vae(path: Path, config: Mapping[str, Any]) -> Any:
    """In fp32. Its `encoder` is None unless the file has all of that.

    `config` is all or part of a diffusers config, and overrides what the shapes suggest.
    """
    with tensor_file.opened(path) as entries:
        entries = _of_the_vae(entries)
        if any(name.endswith(".gamma") for name in entries):
            entries = _renamed(entries, keys.of_clips(entries))
            reading = _for_clips(entries)
        else:
            entries = _renamed(entries, keys.of_images(entries))
            reading = _for_images(entries)
        # A config that diffusers wrote means the class's default wherever it says nothing.
        given = {**(reading.untold if "_class_name" in config else _NO_SCALING), **config}
        vae = _without_weights(reading, given, is_configured=bool(config))
        if problem := _mismatch(vae, entries, of_encoder=False):
            raise InputError(problem)
        if _mismatch(vae, entries, of_encoder=True):
            vae = _with_other_encoder(reading, given, entries) or drop_encoder(vae)
        if sum(weight.numel() for weight in vae.parameters()) > _MAX_WEIGHTS:
            raise InputError(f"its VAE has more than the limit of {_MAX_WEIGHTS:,} weights")
        if not reading.untold.keys() <= given.keys():
            raise InputError(
                f"it fits no published VAE, and no shape tells its {', '.join(reading.untold)}; "
                "give --config (config= in Python) its diffusers config.json, or a JSON file of "
                f"its settings, such as {json.dumps(reading.untold)}"
            )
        return _filled(vae, entries)


def drop_encoder(vae: Any) -> Any:
    """For a VAE that came without those weights, where random ones would pass for them."""
    vae.encoder = None
    if hasattr(vae, "quant_conv"):
        vae.quant_conv = None
    return vae


def _of_the_vae(entries: _Entries) -> _Entries:
    prefixes = [match[1] for name in entries if (match := _FIRST_LAYER.fullmatch(name))]
    prefixes = [prefix for prefix in _USUAL_PREFIXES if prefix in prefixes] or prefixes
    if not prefixes:
        raise InputError(_what_else(entries))
    if len(prefixes) > 1:
        named = " and ".join(text_files.quoted(f"{prefix}decoder") for prefix in prefixes[:2])
        raise InputError(f"it holds more than one VAE, such as {named}")
    (prefix,) = prefixes
    return {
        name.removeprefix(prefix): entry
        for name, entry in entries.items()
        if name.startswith(prefix) and not name.removeprefix(prefix).startswith(_UNUSED)
    }


def _what_else(entries: _Entries) -> str:
    if any(map(_ADAPTER.search, entries)):
        return "it is a LoRA, not a VAE"
    if "latent_tensor" in entries or len(entries) == 1:
        return "it holds a single tensor, like a latent, and not a VAE"
    if any("decoder." in name and "text" not in name for name in entries):
        return f"{_UNKNOWN}; {_USE_FOLDER}"
    such_as = f", such as {text_files.quoted(min(entries))}" if entries else ""
    return f"it holds no VAE's decoder among its {len(entries)} tensors{such_as}"


def _renamed(entries: _Entries, names: dict[str, str]) -> _Entries:
    renamed = {names[name]: entry for name, entry in entries.items()}
    if len(renamed) < len(entries):
        raise InputError("it holds some weights twice, in different layouts")
    return renamed


def _for_images(entries: _Entries) -> _Reading:
    _, channels, *_ = _shape(entries, "decoder.conv_in.weight", 4)
    widths, blocks = _levels(entries, 4)
    colours = _shape(entries, "decoder.conv_out.weight", 4)[0]
    has_post_quant = _has(entries, "post_quant_conv.")
    has_attention = _has(entries, "decoder.mid_block.attentions.")
    is_published = (
        (tuple(widths), channels, has_post_quant) in _PUBLISHED
        and blocks == _PUBLISHED_BLOCKS
        and has_attention
    )
    settings = {
        "in_channels": colours,
        "out_channels": colours,
        "latent_channels": channels,
        "block_out_channels": widths,
        "layers_per_block": blocks,
        # One group suits any width, so the weights can be checked before the count is asked for.
        "norm_num_groups": _PUBLISHED_GROUPS if is_published else 1,
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        # The two come as a pair, so an encoder without its own is not whole.
        "use_quant_conv": has_post_quant or _has(entries, "quant_conv."),
        "use_post_quant_conv": has_post_quant,
        "mid_block_add_attention": has_attention,
        "sample_size": 1024,
    }
    kind = "AutoencoderKLFlux2" if "bn.running_mean" in entries else "AutoencoderKL"
    return _Reading(kind, settings, {} if is_published else {"norm_num_groups": _PUBLISHED_GROUPS})


def _for_clips(entries: _Entries) -> _Reading:
    _, channels, *_ = _shape(entries, "decoder.conv_in.weight", 5)
    widths, blocks = _levels(entries, 5)
    is_residual = _has(entries, "decoder.up_blocks.0.upsampler.")
    stretched = keys.indices(entries, r"decoder\.up_blocks\.(\d{1,4})\..*time_conv\.")
    outputs = _shape(entries, "decoder.conv_out.weight", 5)[0]
    patch = 2 if (is_residual, channels, outputs) == _WAN_22 else None
    settings = {
        "z_dim": channels,
        "base_dim": math.gcd(*widths),
        "dim_mult": [width // math.gcd(*widths) for width in widths],
        "num_res_blocks": blocks,
        "temperal_downsample": [level in stretched for level in reversed(range(len(widths) - 1))],
        "is_residual": is_residual,
        "in_channels": outputs,
        "out_channels": outputs,
        "patch_size": patch,
        "scale_factor_spatial": 2 ** (len(widths) - 1) * (patch or 1),
    }
    # Four outputs or more may be that many colours, or fewer colours in patches.
    is_told = patch is not None or outputs < 4
    return _Reading("AutoencoderKLWan", settings, {} if is_told else {"patch_size": None})


def _levels(entries: _Entries, ndim: int) -> tuple[list[int], int]:
    """The widths from the finest level on, and diffusers' count of blocks, which leaves one out."""
    levels = keys.indices(entries, r"decoder\.up_blocks\.(\d{1,4})\.")
    blocks = keys.indices(entries, r"decoder\.up_blocks\.\d+\.resnets\.(\d{1,4})\.")
    if not levels or not blocks or max(*levels, *blocks) >= _MAX_REPEATS:
        raise InputError(f"{_UNKNOWN}; {_USE_FOLDER}")
    names = (
        f"decoder.up_blocks.{level}.resnets.0.conv1.weight" for level in range(max(levels) + 1)
    )
    return [_shape(entries, name, ndim)[0] for name in names][::-1], max(blocks)


def _shape(entries: _Entries, name: str, ndim: int) -> tuple[int, ...]:
    if name not in entries:
        raise InputError(f"it lacks the weight {name}, or {_UNKNOWN}; {_USE_FOLDER}")
    if len(shape := entries[name].shape) != ndim or not all(shape):
        raise InputError(f"{_UNKNOWN}: {name} is {list(shape)}; {_USE_FOLDER}")
    return shape


def _has(entries: _Entries, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in entries)


def _without_weights(reading: _Reading, config: Mapping[str, Any], *, is_configured: bool) -> Any:
    import diffusers

    named = str(config.get("_class_name", reading.kind))
    if _SAME_DECODER.get(named, named) != reading.kind:
        raise InputError(
            f"its config is for {text_files.quoted(named)}, but it holds {reading.kind}"
        )
    kind = getattr(diffusers, reading.kind)
    takes = inspect.signature(kind.__init__).parameters
    settings = {**reading.settings, **config}
    try:
        with torch.device("meta"):
            return kind(**{name: value for name, value in settings.items() if name in takes})
    except BAD_SETTINGS as error:
        if is_configured:
            raise InputError(f"its config does not suit it ({one_line(error)})") from None
        raise InputError(f"{_UNKNOWN}; {_USE_FOLDER}") from None


def _with_other_encoder(reading: _Reading, config: Mapping[str, Any], entries: _Entries) -> Any:
    """Wan 2.2 and Flux.2's small decoder have an encoder of other widths. None if none fits."""
    with contextlib.suppress(InputError, ZeroDivisionError):
        settings = reading.settings | _encoder_settings(reading.settings, entries)
        vae = _without_weights(reading._replace(settings=settings), config, is_configured=False)
        if not any(_mismatch(vae, entries, of_encoder=side) for side in (False, True)):
            return vae
    return None


def _encoder_settings(of_decoder: dict[str, Any], entries: _Entries) -> dict[str, Any]:
    if widths := of_decoder.get("block_out_channels"):
        names = (f"encoder.down_blocks.{n}.resnets.0.conv1.weight" for n in range(len(widths)))
        return {
            "in_channels": _shape(entries, "encoder.conv_in.weight", 4)[1],
            "block_out_channels": [_shape(entries, name, 4)[0] for name in names],
            "decoder_block_out_channels": widths,
        }
    # Wan's two halves have the same multipliers, each of its own base width.
    widths = [of_decoder["base_dim"] * multiplier for multiplier in of_decoder["dim_mult"]]
    base, inputs, *_ = _shape(entries, "encoder.conv_in.weight", 5)
    decoder_base = widths[-1] * base // _shape(entries, "encoder.conv_out.weight", 5)[1]
    return {
        "in_channels": inputs,
        "base_dim": base,
        "decoder_base_dim": decoder_base,
        "dim_mult": [width // decoder_base for width in widths],
    }


def _weight_shapes(vae: Any) -> dict[str, tuple[int, ...]]:
    weights = vae.state_dict().items()
    return {name: tuple(empty.shape) for name, empty in weights if not name.startswith(_UNUSED)}


def _filled(vae: Any, entries: _Entries) -> Any:
    shapes = _weight_shapes(vae)
    weights = {name: entries[name].floats(name).view(shape) for name, shape in shapes.items()}
    if hasattr(vae, "bn"):
        weights["bn.num_batches_tracked"] = torch.tensor(0)
    vae.load_state_dict(weights, assign=True)
    return vae.eval().requires_grad_(False)


def _mismatch(vae: Any, entries: _Entries, *, of_encoder: bool) -> str | None:
    shapes = _weight_shapes(vae)
    wanted, given = (
        [name for name in names if name.startswith(ENCODING) == of_encoder]
        for names in (shapes, entries)
    )
    # Leaving a tensor out, such as a codebook or SVD's layers in time, would give another picture.
    if extra := [name for name in given if name not in shapes]:
        return f"{_UNKNOWN}, or is quantized: it has {text_files.quoted(extra[0])}; {_USE_FOLDER}"
    if missing := [name for name in wanted if name not in entries]:
        return f"it lacks {len(missing)} of the VAE's weights, such as {missing[0]}"
    for name in wanted:
        # The original's attention has 1×1 convolutions for diffusers' linear layers.
        if (shape := entries[name].shape) not in (shapes[name], (*shapes[name], 1, 1)):
            return f"{name} is {list(shape)}, but the other weights call for {list(shapes[name])}"
    return None
