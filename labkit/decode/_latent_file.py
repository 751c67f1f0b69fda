"""Saved latents: ComfyUI's .latent, .safetensors, .npy and .pt."""

import math
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from labkit import _text
from labkit._errors import InputError
from labkit.decode import _latents, _tensor_file

_COMFY_NAME, _COMFY_MARKER = "latent_tensor", "latent_format_version_0"
_NAMES = (_COMFY_NAME, "samples", "latents", "latent")
_SD_SCALE = 0.18215  # ComfyUI's first files still had it applied
_MAX_ELEMENTS = 2**30  # over half an hour of Wan 2.1 at 480p
_MAX_SHOWN = 3


def read_latent(path: Path) -> Tensor:
    """In fp32, as the VAE takes it, except for its shape: see `for_vae`."""
    with _tensor_file.opened(path) as entries:
        name = _choose([name for name in entries if name != _COMFY_MARKER])
        if math.prod(entries[name].shape) > _MAX_ELEMENTS:
            raise InputError(f"it has more than the limit of {_MAX_ELEMENTS:,} numbers")
        latent = entries[name].floats("the latent")
        if latent.numel() and not all(map(math.isfinite, latent.aminmax())):
            raise InputError("the latent holds NaN or infinity, so its picture would be black")
    if name != _COMFY_NAME or _COMFY_MARKER in entries:
        return latent
    if path.suffix.lower() == ".latent":
        return latent.div_(_SD_SCALE)
    warnings.warn(
        f"{path} is taken as it is. If an old ComfyUI saved it, name it .latent, to have its scale "
        "undone",
        stacklevel=1,
    )
    return latent


def for_vae(latent: Tensor, vae: Any) -> Tensor:
    """With the axes that people leave out, and checked."""
    channels = vae.config.get("latent_channels") or vae.config.get("z_dim")
    is_causal = any(isinstance(module, nn.Conv3d) for module in vae.modules())
    if latent.ndim == 3:
        latent = latent[None, :, None] if is_causal else latent[None]
    elif latent.ndim == 4 and is_causal:
        items, second, *_ = shape = list(latent.shape)
        if items == second == channels:
            raise InputError(
                f"a latent of {shape} could be {items} images or one clip; save it as "
                "[batch, channels, frames, height, width]"
            )
        latent = latent[None] if items == channels else latent[:, :, None]
    bn = getattr(vae, "bn", None)
    if (
        bn is not None
        and latent.ndim == 4
        and latent.shape[1] == bn.num_features
        and latent.numel()
    ):
        latent = _latents.unpacked(latent, bn)
    if channels is not None:
        _latents.check_sides(latent, channels, is_causal=is_causal)
    return latent


def _choose(names: list[str]) -> str:
    if not names:
        raise InputError("it holds no tensor")
    known = [name for name in names if name.lower() in _NAMES]
    if len(known or names) == 1:
        return (known or names)[0]
    if not known and any(name.endswith(".weight") for name in names):
        raise InputError("it holds a model's weights, not a latent")
    shown = ", ".join(map(_text.quoted, sorted(known or names)[:_MAX_SHOWN]))
    raise InputError(
        f"it holds {len(names)} tensors, such as {shown}; save the latent alone, or call it samples"
    )
