"""Saved latents: ComfyUI's .latent, .safetensors, .npy and .pt."""

import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from labkit import text_files
from labkit.errors import InputError
from labkit.notices import LabkitWarning
from labkit.vae import inputs
from labkit.vae.files import latent_layout, latent_scaling, latent_tokens, tensor_file
from labkit.vae.files.latent_tokens import Size

COMFY_NAME, COMFY_MARKER = "latent_tensor", "latent_format_version_0"
_NAMES = (COMFY_NAME, "samples", "latents", "latent")
MAX_ELEMENTS = 2**30  # over half an hour of Wan 2.1 at 480p
FPS_RANGE = 0.1, 1000
_MAX_SHOWN = 3


class SavedLatent(NamedTuple):
    values: Tensor  # in fp32
    scaling: str | None = None  # one of `latent_scaling.CHOICES`, if the file's format tells
    fps: float | None = None  # of the video that `labkit encode` made it from
    is_comfys: bool = False  # of its second version, whose latents are not scaled, except LTX's


def read_latent(path: Path) -> SavedLatent:
    with tensor_file.opened(path) as entries:
        name = _choose([name for name in entries if name != COMFY_MARKER])
        if math.prod(entries[name].shape) > MAX_ELEMENTS:
            raise InputError(f"it has more than the limit of {MAX_ELEMENTS:,} numbers")
        latent = entries[name].floats("the latent")
        if latent.numel() and not all(map(math.isfinite, latent.aminmax())):
            raise InputError("the latent holds NaN or infinity, so its picture would be black")
    if COMFY_MARKER in entries:
        return SavedLatent(latent, "none", _fps(path), is_comfys=name == COMFY_NAME)
    # ComfyUI's first files had no marker, and were all SD's, with its scaling still applied.
    if name == COMFY_NAME and path.suffix.lower() == ".latent" and latent.shape[-3:-2] == (4,):
        return SavedLatent(latent, "sd")
    return SavedLatent(latent)


def for_vae(
    saved: SavedLatent, vae: Any, *, scaling: str | None = None, size: Size | None = None
) -> Tensor:
    """As `vae.decode` takes it. A scaling that labkit had to work out is named in a warning."""
    latent = saved.values
    # CogVideoX's pipelines, unlike its VAE, have the frames before the channels.
    is_of_pipeline = type(vae).__name__ == "AutoencoderKLCogVideoX" and scaling != "none"
    if is_of_pipeline and latent.ndim == 5 and latent.shape[2] == vae.config.latent_channels:
        latent = latent.transpose(1, 2)
    latent, is_packed = _shaped(latent, vae, size)
    channels = latent.shape[1]
    if latent_layout.is_taesd(vae):
        return _for_taesd(latent, saved.scaling, vae, scaling)
    if scaling is None and saved.is_comfys and latent_layout.is_ltx(vae):
        return latent_scaling.of_ltx_in_comfy(vae).undo(latent)
    if choice := scaling or saved.scaling:
        return latent_scaling.named(choice, vae, channels).undo(latent)
    own = latent_scaling.of_vae(vae, channels)
    if own is not None and own.changes_nothing:
        return latent
    if is_packed:  # only a denoiser works on tokens, and it works on scaled ones
        own = latent_scaling.named("config", vae, channels)
        text = "the latent is packed, so it is taken as scaled (--scaling config)"
        warnings.warn(text, LabkitWarning, stacklevel=1)
        return own.undo(latent)
    is_scaled = latent_scaling.is_scaled(latent, vae, own)
    spread = f"the latent's spread of {latent_scaling.spread(latent):.2f}"
    if is_scaled is None:
        raise InputError(
            f"{spread} does not tell its scaling; {latent_scaling.flags(vae, channels)}"
        )
    choice, reading = ("config", "scaled") if is_scaled else ("none", "not scaled")
    text = f"by {spread}, it is taken as {reading} (--scaling {choice})"
    warnings.warn(text, LabkitWarning, stacklevel=1)
    return latent_scaling.named(choice, vae, channels).undo(latent)


def _for_taesd(latent: Tensor, saved_scaling: str | None, vae: Any, scaling: str | None) -> Tensor:
    """TAESD alone decodes the scaled latent, and only ComfyUI's file of it gives that scaling."""
    if scaling is not None:
        latent_scaling.named(scaling, vae, latent.shape[1])  # which refuses another family's
        return latent
    if saved_scaling == "none" and (known := latent_scaling.of_taesd_in_comfy(vae)):
        return known.apply(latent)
    if saved_scaling == "none" or latent_scaling.is_scaled(latent, vae, None) is False:
        raise InputError(
            "TAESD takes scaled latents, and this one is not scaled; give the full VAE, or "
            "--scaling none to decode it as it is"
        )
    return latent


def _shaped(latent: Tensor, vae: Any, size: Size | None) -> tuple[Tensor, bool]:
    """With the axes that the VAE takes, and checked. Also says whether it was packed."""
    channels, is_causal = latent_layout.channels(vae), latent_layout.is_for_video(vae)
    bn = getattr(vae, "bn", None)  # Flux.2's scaling, which applies to patches
    is_packed = channels is not None and latent_tokens.is_packed(latent, vae, channels, size)
    if is_packed:
        latent = latent_tokens.unpacked(latent, vae, size)
    elif latent.ndim == 3:
        latent = latent[None, :, None] if is_causal else latent[None]
    elif latent.ndim == 4 and is_causal:
        items, second, *_ = shape = list(latent.shape)
        if items == second == channels:
            raise InputError(
                f"a latent of {shape} could be {items} images or one clip; save it as "
                "[batch, channels, frames, height, width]"
            )
        latent = latent[None] if items == channels else latent[:, :, None]
    if (
        bn is not None
        and latent.ndim == 4
        and latent.shape[1] == bn.num_features
        and latent.numel()
    ):
        latent = inputs.unpacked(latent, bn)
    if channels is None:
        channels = latent.shape[1] if latent.ndim > 1 else 0
    inputs.check_sides(latent, channels, is_causal=is_causal)
    if latent_layout.takes_one_frame(vae):
        images = latent.transpose(1, 2).flatten(0, 1) if latent.ndim == 5 else latent
        latent = images[:, :, None]
    return latent, is_packed


def _fps(path: Path) -> float | None:
    try:
        fps = float(tensor_file.metadata(path)["fps"])
    except (KeyError, ValueError):
        return None
    return fps if FPS_RANGE[0] <= fps <= FPS_RANGE[1] else None


def _choose(names: list[str]) -> str:
    if not names:
        raise InputError("it holds no tensor")
    known = [name for name in names if name.lower() in _NAMES]
    if len(known or names) == 1:
        return (known or names)[0]
    if not known and any(name.endswith(".weight") for name in names):
        raise InputError("it holds a model's weights, not a latent")
    shown = ", ".join(map(text_files.quoted, sorted(known or names)[:_MAX_SHOWN]))
    raise InputError(
        f"it holds {len(names)} tensors, such as {shown}; save the latent alone, or call it samples"
    )
