"""A diffusers VAE from a single file, whose shapes are all that says what it is."""

import math
import re
from pathlib import Path
from typing import Any

import torch

from labkit import _text
from labkit._errors import InputError
from labkit.decode import _keys, _tensor_file
from labkit.decode._tensor_file import Entry

_Entries = dict[str, Entry]

_FIRST_LAYER = re.compile(r"(|.*\.)decoder\.(?:conv_in|conv1)\.weight")
_USUAL_PREFIXES = ("", "first_stage_model.", "vae.")
_ADAPTER = re.compile(r"(?:^|[._])(?:lora|lokr|hada)[._]", re.IGNORECASE)
_DECODING = ("decoder.", "post_quant_conv.", "bn.running_")
_ENCODING = ("encoder.", "quant_conv.")
_GROUPS = 32  # no shape tells, and every published VAE has so many
_MAX_REPEATS = 16  # of levels, and of blocks in a level
_MAX_WEIGHTS = 2**31  # three times Wan 2.2's. A pickle can claim any shape in a few bytes
_UNKNOWN = "its VAE is not of the SD, Flux or Wan families"
_USE_FOLDER = "give its diffusers folder instead"


def read_vae(path: Path) -> Any:
    """In fp32. It has an encoder only if it is for images, and the file has all of that."""
    with _tensor_file.opened(path) as entries:
        entries = _of_the_vae(entries)
        if not any(name.endswith(".gamma") for name in entries):
            entries = _renamed(entries, _keys.of_images(entries))
            return _filled(*_for_images(entries), entries)
        entries = {name: entry for name, entry in entries.items() if not name.startswith(_ENCODING)}
        entries = _renamed(entries, _keys.of_clips(entries))
        return _filled(*_for_clips(entries), entries)


def _of_the_vae(entries: _Entries) -> _Entries:
    prefixes = [match[1] for name in entries if (match := _FIRST_LAYER.fullmatch(name))]
    prefixes = [prefix for prefix in _USUAL_PREFIXES if prefix in prefixes] or prefixes
    if not prefixes:
        raise InputError(_what_else(entries))
    if len(prefixes) > 1:
        named = " and ".join(_text.quoted(f"{prefix}decoder") for prefix in prefixes[:2])
        raise InputError(f"it holds more than one VAE, such as {named}")
    (prefix,) = prefixes
    return {
        name.removeprefix(prefix): entry
        for name, entry in entries.items()
        if name.startswith(prefix)
    }


def _what_else(entries: _Entries) -> str:
    if any(map(_ADAPTER.search, entries)):
        return "it is a LoRA, not a VAE"
    if "latent_tensor" in entries or len(entries) == 1:
        return "it holds a single tensor, like a latent, and not a VAE"
    if any("decoder." in name and "text" not in name for name in entries):
        return f"{_UNKNOWN}; {_USE_FOLDER}"
    such_as = f", such as {_text.quoted(min(entries))}" if entries else ""
    return f"it holds no VAE's decoder among its {len(entries)} tensors{such_as}"


def _renamed(entries: _Entries, names: dict[str, str]) -> _Entries:
    renamed = {names[name]: entry for name, entry in entries.items()}
    if len(renamed) < len(entries):
        raise InputError("it holds some weights twice, in different layouts")
    return renamed


def _for_images(entries: _Entries) -> tuple[str, dict[str, Any]]:
    _, channels, *_ = _shape(entries, "decoder.conv_in.weight", 4)
    widths, blocks = _levels(entries, 4)
    if any(width % _GROUPS for width in widths):
        raise InputError(
            f"its widths {widths} do not divide into {_GROUPS} groups, and no shape tells how many "
            f"its norms have; {_USE_FOLDER}"
        )
    colours = _shape(entries, "decoder.conv_out.weight", 4)[0]
    return "AutoencoderKLFlux2" if "bn.running_mean" in entries else "AutoencoderKL", {
        "in_channels": colours,
        "out_channels": colours,
        "latent_channels": channels,
        "block_out_channels": widths,
        "layers_per_block": blocks,
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "use_quant_conv": _has(entries, "quant_conv."),
        "use_post_quant_conv": _has(entries, "post_quant_conv."),
        "mid_block_add_attention": _has(entries, "decoder.mid_block.attentions."),
        "sample_size": 1024,
    }


def _for_clips(entries: _Entries) -> tuple[str, dict[str, Any]]:
    _, channels, *_ = _shape(entries, "decoder.conv_in.weight", 5)
    widths, blocks = _levels(entries, 5)
    is_residual = _has(entries, "decoder.up_blocks.0.upsampler.")
    stretched = _keys.indices(entries, r"decoder\.up_blocks\.(\d{1,4})\..*time_conv\.")
    outputs = _shape(entries, "decoder.conv_out.weight", 5)[0]
    patch = 2 if is_residual and outputs > 4 else None
    return "AutoencoderKLWan", {
        "z_dim": channels,
        "base_dim": math.gcd(*widths),
        "dim_mult": [width // math.gcd(*widths) for width in widths],
        "num_res_blocks": blocks,
        "temperal_downsample": [level in stretched for level in reversed(range(len(widths) - 1))],
        "is_residual": is_residual,
        "out_channels": outputs,
        "patch_size": patch,
        "scale_factor_spatial": 2 ** (len(widths) - 1) * (patch or 1),
    }


def _levels(entries: _Entries, ndim: int) -> tuple[list[int], int]:
    """The widths from the finest level on, and diffusers' count of blocks, which leaves one out."""
    levels = _keys.indices(entries, r"decoder\.up_blocks\.(\d{1,4})\.")
    blocks = _keys.indices(entries, r"decoder\.up_blocks\.\d+\.resnets\.(\d{1,4})\.")
    if not levels or not blocks or max(*levels, *blocks) >= _MAX_REPEATS:
        raise InputError(f"{_UNKNOWN}; {_USE_FOLDER}")
    names = (
        f"decoder.up_blocks.{level}.resnets.0.conv1.weight" for level in range(max(levels) + 1)
    )
    return [_shape(entries, name, ndim)[0] for name in names][::-1], max(blocks)


def _shape(entries: _Entries, name: str, ndim: int) -> tuple[int, ...]:
    if name not in entries:
        raise InputError(f"it lacks the weight {name}, or {_UNKNOWN}")
    if len(shape := entries[name].shape) != ndim or not all(shape):
        raise InputError(f"{_UNKNOWN}: {name} is {list(shape)}; {_USE_FOLDER}")
    return shape


def _has(entries: _Entries, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in entries)


def _filled(kind: str, config: dict[str, Any], entries: _Entries) -> Any:
    import diffusers

    try:
        with torch.device("meta"):
            vae = getattr(diffusers, kind)(**config)
    except (AssertionError, RuntimeError, ValueError):
        raise InputError(f"{_UNKNOWN}; {_USE_FOLDER}") from None
    shapes = {name: tuple(tensor.shape) for name, tensor in vae.state_dict().items()}
    if problem := _mismatch(shapes, entries, _DECODING):
        raise InputError(problem)
    if _mismatch(shapes, entries, _ENCODING):
        vae.encoder = vae.quant_conv = None
    wanted = [name for name in vae.state_dict() if name.startswith(_DECODING + _ENCODING)]
    if sum(math.prod(shapes[name]) for name in wanted) > _MAX_WEIGHTS:
        raise InputError(f"its VAE has more than the limit of {_MAX_WEIGHTS:,} weights")
    weights = {name: entries[name].floats(name).view(shapes[name]) for name in wanted}
    if hasattr(vae, "bn"):
        weights["bn.num_batches_tracked"] = torch.tensor(0)
    vae.load_state_dict(weights, assign=True)
    return vae.eval().requires_grad_(False)


def _mismatch(
    shapes: dict[str, tuple[int, ...]], entries: _Entries, part: tuple[str, ...]
) -> str | None:
    wanted, given = ([name for name in each if name.startswith(part)] for each in (shapes, entries))
    # Leaving a layer out, such as SVD's in time, would give another picture.
    if extra := [name for name in given if name not in shapes]:
        return f"{_UNKNOWN}, or is quantized: it has {_text.quoted(extra[0])}; {_USE_FOLDER}"
    if missing := [name for name in wanted if name not in entries]:
        return f"it lacks {len(missing)} of the VAE's weights, such as {missing[0]}"
    for name in wanted:
        # The original's attention has 1×1 convolutions for diffusers' linear layers.
        if (shape := entries[name].shape) not in (shapes[name], (*shapes[name], 1, 1)):
            return f"{name} is {list(shape)}, but the other weights call for {list(shapes[name])}"
    return None
