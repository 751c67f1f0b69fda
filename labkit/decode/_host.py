"""The host's own decode, for what the engine cannot reproduce."""

from typing import Any

import torch
from torch import Tensor

from labkit.decode._lower import takes_only_images
from labkit.ops.transforms import is_transformed


def decode(vae: Any, latent: Tensor) -> Tensor:
    """What the engine takes, this takes too."""
    if latent.ndim == 5 and latent.numel() and takes_only_images(vae):
        return torch.stack([decode(vae, frame) for frame in latent.unbind(2)], 2)
    weight = next(getattr(vae, "decoder", vae).parameters(), None)
    if weight is not None and weight.is_floating_point() and weight.element_size() > 1:
        offloaded = weight.is_meta or hasattr(vae, "_hf_hook")  # its hook moves the latent
        latent = latent.to(latent.device if offloaded else weight.device, weight.dtype)
    wants_gradient = latent.requires_grad or is_transformed()  # vmap hides `requires_grad`
    with torch.set_grad_enabled(torch.is_grad_enabled() and wants_gradient):
        result = vae.decode(latent)
    return getattr(result, "sample", result)


def frames_at_once(vae: Any, latent: Tensor) -> int:
    """For a stream: one if the frames are known to be independent, and else all."""
    return 1 if takes_only_images(vae) else max(1, *latent.shape[:3])
