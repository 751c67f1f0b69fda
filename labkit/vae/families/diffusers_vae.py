"""A diffusers VAE around its layers: where it computes, its own tiles, and its own call."""

from typing import Any

import torch
from torch import Tensor

from labkit import devices
from labkit.ops.transforms import is_transformed
from labkit.vae.direction import DECODE, Direction
from labkit.vae.families import kl, offload
from labkit.vae.families.lookup import Lowered, lowering
from labkit.vae.families.stock import (
    Unsupported,
    is_offloaded,
    is_own,
    is_stock,
    loaded,
    no_global_hooks,
    require,
    runs_own,
)
from labkit.vae.graph.network import Graph


def graph_of(vae: Any, direction: Direction = DECODE) -> Graph:
    return _graph(vae, direction, vars(vae).get(direction.method))


def lower(vae: Any, direction: Direction, method: object) -> Lowered:
    """With where the VAE would compute now, and in what. `method` is the instance's, or None."""
    graph = _graph(vae, direction, method)
    if offloaded := is_offloaded(vae):
        vae._hf_hook.pre_forward(vae)  # as its own method does: this is what evicts the denoiser
    device = offload.execution_device(vae, getattr(vae, direction.network).conv_in)
    stays = device is None and not offloaded
    structure, tensors = graph.flattened()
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
    return Lowered(graph, structure, tensors, device, dtype, stays)


def takes_only_images(vae: Any) -> bool:
    return kl.HOSTS["diffusers"].knows(vae) or is_stock(vae, "AutoencoderTiny")


def own_tile(vae: Any, direction: Direction) -> tuple[int, int] | None:
    """The input's height and width past which the VAE would blend tiles, if that is on."""
    if not getattr(vae, "use_tiling", False):
        return None
    if takes_only_images(vae) or not hasattr(vae, "tile_sample_min_height"):
        side = getattr(vae, f"tile_{'latent' if direction == DECODE else 'sample'}_min_size", None)
        return (side, side) if side else None
    sides = vae.tile_sample_min_height, vae.tile_sample_min_width
    if direction == DECODE:
        ratio = getattr(vae, "spatial_compression_ratio", 1)
        return sides[0] // ratio, sides[1] // ratio
    patch = vae.config.get("patch_size") or 1  # it compares the sides of the patched clip
    return sides[0] * patch, sides[1] * patch


def call(vae: Any, direction: Direction, x: Tensor) -> Any:
    """The VAE's own result. What the engine takes, this takes too."""
    if x.ndim == 5 and x.numel() and takes_only_images(vae):
        frames = [call(vae, direction, frame) for frame in x.unbind(2)]
        stacked = torch.stack([numbers(frame) for frame in frames], 2)
        return stacked if isinstance(frames[0], Tensor) else distribution(stacked)
    weight = next(getattr(vae, direction.network, vae).parameters(), None)
    if weight is not None and weight.is_floating_point() and weight.element_size() > 1:
        offloaded = weight.is_meta or hasattr(vae, "_hf_hook")  # its hook moves the input
        x = x.to(x.device if offloaded else weight.device, weight.dtype)
    wants_gradient = x.requires_grad or is_transformed()  # vmap hides `requires_grad`
    with torch.set_grad_enabled(torch.is_grad_enabled() and wants_gradient):
        result = getattr(vae, direction.method)(x)
    if direction == DECODE:
        return getattr(result, "sample", result)
    return result[0] if hasattr(result, "to_tuple") else result


def distribution(moments: Tensor) -> Any:
    """diffusers' own class, so that it samples as ever. `moments` are means and log-variances."""
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

    return DiagonalGaussianDistribution(moments)


def numbers(result: Any) -> Tensor:
    """An image itself, or a distribution's moments."""
    return result if isinstance(result, Tensor) else result.parameters


def _graph(vae: Any, direction: Direction, method: object) -> Graph:
    build, name = lowering(vae, "diffusers", direction), direction.method
    is_plain = is_own(vae, name, method) and runs_own(vae, f"_{name}")
    require(is_plain, f"the VAE's {name} has been replaced")
    no_global_hooks()
    return build()
