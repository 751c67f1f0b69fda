"""Writes an encoder's latent as ComfyUI's .latent, with metadata that says how it was made."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit.vae.files import latent_layout, latent_scaling
from labkit.vae.files.latent_file import COMFY_MARKER, COMFY_NAME

# ComfyUI scales the latents of some other families in ways of its own.
_KNOWN_IN_COMFY = (
    "AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderKLWan", "AutoencoderKLQwenImage",
    "AutoencoderKLQwenImage21", "AutoencoderKLLTXVideo", "AutoencoderKLLTX2Video",
    "AutoencoderKLHunyuanVideo15",
)  # fmt: skip


def comfy_warning(vae: Any) -> str | None:
    if (kind := type(vae).__name__) in _KNOWN_IN_COMFY:
        return None
    return f"ComfyUI may scale the latents of {kind} in another way, so it will not load these"


def patch_side(vae: Any) -> int:
    """ComfyUI holds Flux.2's latent as its denoiser sees it, with each patch of 2×2 as channels."""
    return 2 if hasattr(vae, "bn") else 1


def as_saved(mean: Tensor, vae: Any) -> Tensor:
    """All or part of a latent, as it is in the file: in fp32, and in CPU memory of its own."""
    mean = mean.float()
    if (side := patch_side(vae)) > 1:
        statistics = vae.bn.running_mean, vae.bn.running_var
        mean = F.batch_norm(F.pixel_unshuffle(mean, side), *statistics, eps=vae.bn.eps)
    mean = mean.to("cpu", copy=True)
    if latent_layout.is_ltx(vae):
        return latent_scaling.of_ltx_in_comfy(vae).apply(mean)
    return mean[:, :, 0] if latent_layout.takes_one_frame(vae) else mean


def file_content(latent: Tensor, vae: Any, metadata: dict[str, str]) -> bytes:
    """Under another name than ComfyUI's, a latent that it might misread fails to load there."""
    import safetensors.torch

    tensors = {"latents" if comfy_warning(vae) else COMFY_NAME: latent.contiguous()}
    if not latent_layout.is_taesd(vae):  # the marker means not scaled, and TAESD's is
        tensors[COMFY_MARKER] = torch.tensor([])
    return safetensors.torch.save(tensors, metadata)


def write(path: Path, content: bytes) -> None:
    """Through to the disk, so that a name given to it afterwards survives a power cut."""
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
