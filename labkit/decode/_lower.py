"""Lower a host's VAE to steps, if it is known to compute exactly what they do.

This runs on every call, so it touches no weights.
"""

from typing import Any

from torch import nn

from labkit.decode import _lower_kl, _lower_wan
from labkit.decode._steps import Steps
from labkit.decode._stock import Unsupported, is_stock, require


def lower(vae: Any) -> Steps:
    family = next((each for each in (_lower_kl, _lower_wan) if is_stock(vae, *each.CLASSES)), None)
    if family is None:
        raise Unsupported(f"labkit has no lowering for {type(vae).__name__}")
    require(not hasattr(vae, "_hf_hook"), "the VAE has an offload hook")
    require(not {"decode", "_decode"} & vars(vae).keys(), "the VAE's decode has been replaced")
    hooks = nn.modules.module
    require(
        not (hooks._global_forward_hooks or hooks._global_forward_pre_hooks),
        "a global forward hook is registered",
    )
    return tuple(family.steps(vae))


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
