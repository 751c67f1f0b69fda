"""Lower a diffusers VAE to steps, if it is known to compute exactly what they do.

This runs on every call, so it touches no weights.
"""

from typing import Any

import torch

from labkit import devices
from labkit.decode import _lower_kl, _lower_wan, _offload
from labkit.decode._steps import Lowered, Steps, flatten
from labkit.decode._stock import (
    Unsupported,
    is_offloaded,
    is_own,
    is_stock,
    loaded,
    no_global_hooks,
    require,
    runs_own,
)


def lower(vae: Any) -> Steps:
    return _lower(vae, vars(vae).get("decode"))


def for_call(vae: Any, decode: object) -> Lowered:
    """With where the VAE would compute now, and in what. `decode` is the instance's, or None."""
    steps = _lower(vae, decode)
    if offloaded := is_offloaded(vae):
        vae._hf_hook.pre_forward(vae)  # as `decode` does: this is what evicts the denoiser
    device = _offload.execution_device(vae)
    stays = device is None and not offloaded
    structure, tensors = flatten(steps)
    loaded(tensors)
    dtype = tensors[0].dtype
    if device is None:
        device = tensors[0].device
        is_together = all(tensor.device == device for tensor in tensors)
        require(is_together, "the VAE's weights are not all on one device")
    require(dtype in devices.DTYPES.values(), f"the VAE's weights are {dtype}")
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    elif any(tensor.dtype != dtype for tensor in tensors):
        raise Unsupported("the VAE's weights have several dtypes")
    return Lowered(steps, structure, tensors, device, dtype, stays)


def family(vae: Any) -> Any:
    for each in (_lower_kl, _lower_wan):
        if is_stock(vae, *each.CLASSES):
            return each
    raise Unsupported(f"labkit has no lowering for {type(vae).__name__}")


def takes_only_images(vae: Any) -> bool:
    return is_stock(vae, *_lower_kl.CLASSES, "AutoencoderTiny")


def own_tile(vae: Any) -> tuple[int, int] | None:
    """The latent height and width past which the VAE would blend tiles, if that is on."""
    if not getattr(vae, "use_tiling", False):
        return None
    if is_stock(vae, *_lower_wan.CLASSES):
        ratio = vae.spatial_compression_ratio
        return vae.tile_sample_min_height // ratio, vae.tile_sample_min_width // ratio
    side = getattr(vae, "tile_latent_min_size", None)
    return (side, side) if side else None


def _lower(vae: Any, decode: object) -> Steps:
    lowering = family(vae)
    is_plain = is_own(vae, "decode", decode) and runs_own(vae, "_decode")
    require(is_plain, "the VAE's decode has been replaced")
    no_global_hooks()
    return tuple(lowering.steps(vae))
