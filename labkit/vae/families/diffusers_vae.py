"""A diffusers VAE around its layers: where it computes, its own tiles, and its own call."""

import math
from typing import Any

import torch
from torch import Tensor

from labkit import devices
from labkit.ops.transforms import is_transformed
from labkit.vae.direction import DECODE, Direction
from labkit.vae.families import ltx, offload
from labkit.vae.families.host import Interface
from labkit.vae.families.lookup import Lowered, host_of, lowering
from labkit.vae.families.stock import (
    Unsupported,
    is_offloaded,
    is_own,
    loaded,
    no_global_hooks,
    require,
    runs_own,
)
from labkit.vae.graph.network import Graph


def graph_of(vae: Any, direction: Direction = DECODE) -> Graph:
    return _graph(vae, direction, vars(vae).get(direction.method), **usual_options(vae, direction))


def usual_options(vae: Any, direction: Direction) -> dict[str, Any]:
    """What its method cannot do without, beside the input."""
    return {"temb": ltx.USUAL_TIMESTEP} if direction == DECODE and ltx.takes_timestep(vae) else {}


def interface(vae: Any) -> Interface | None:
    """None for a VAE of no known family."""
    return (host := host_of(vae, "diffusers")) and host.CLASSES[type(vae).__name__]


def lower(vae: Any, direction: Direction, method: object, **options: Any) -> Lowered:
    """With where the VAE would compute now, and in what. `method` is the instance's, or None."""
    graph = _graph(vae, direction, method, **options)
    if offloaded := is_offloaded(vae):
        vae._hf_hook.pre_forward(vae)  # as its own method does: this is what evicts the denoiser
    device = offload.execution_device(vae, getattr(vae, direction.network))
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
    return (known := interface(vae)) is not None and known.takes_only_images


def own_tile(vae: Any, direction: Direction) -> tuple[float, float, float] | None:
    """The input's frames, height and width past which the VAE would blend tiles, if that is on."""
    frames, sides = math.inf, (math.inf, math.inf)
    if getattr(vae, "use_framewise_decoding", False):  # LTX's encoder goes by this switch too
        frames = getattr(vae, "tile_sample_min_num_frames", frames)
        frames //= getattr(vae, "temporal_compression_ratio", 1) if direction == DECODE else 1
    if getattr(vae, "use_tiling", False):
        sides = _own_sides(vae, direction)
    return (frames, *sides) if min(frames, *sides) < math.inf else None


def _own_sides(vae: Any, direction: Direction) -> tuple[float, float]:
    prefix = f"tile_{'latent' if direction == DECODE else 'sample'}_min"
    if not hasattr(vae, "tile_sample_min_height"):
        return (getattr(vae, f"{prefix}_size", None) or math.inf,) * 2
    if not hasattr(vae, f"{prefix}_height"):
        ratio = getattr(vae, "spatial_compression_ratio", 1)
        return vae.tile_sample_min_height // ratio, vae.tile_sample_min_width // ratio
    known = interface(vae)
    patch = (vae.config.get("patch_size") or 1) if known and known.tiles_patches else 1
    return getattr(vae, f"{prefix}_height") * patch, getattr(vae, f"{prefix}_width") * patch


def call(vae: Any, direction: Direction, x: Tensor, **options: Any) -> Any:
    """The VAE's own result. What the engine takes, this takes too."""
    if x.ndim == 5 and x.numel() and takes_only_images(vae):
        frames = [call(vae, direction, frame) for frame in x.unbind(2)]
        return result(vae, direction, torch.stack([numbers(frame) for frame in frames], 2))
    weight = next(getattr(vae, direction.network, vae).parameters(), None)
    if weight is not None and weight.is_floating_point() and weight.element_size() > 1:
        offloaded = weight.is_meta or hasattr(vae, "_hf_hook")  # its hook moves the input
        x = x.to(x.device if offloaded else weight.device, weight.dtype)
    if "temb" in options:
        options["temb"] = torch.as_tensor(options["temb"]).to(x).flatten().expand(len(x))
    wants_gradient = x.requires_grad or is_transformed()  # vmap hides `requires_grad`
    with torch.set_grad_enabled(torch.is_grad_enabled() and wants_gradient):
        output = getattr(vae, direction.method)(x, **options)
    if direction == DECODE:
        return getattr(output, "sample", output)
    return output[0] if hasattr(output, "to_tuple") else output


def result(vae: Any, direction: Direction, output: Tensor) -> Any:
    """From a graph's output. A distribution is of diffusers' own class, so it samples as ever."""
    if direction == DECODE or not host_of(vae, "diffusers").GIVES_MOMENTS:
        return output
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

    return DiagonalGaussianDistribution(output)


def numbers(result: Any) -> Tensor:
    """An image or a latent itself, or a distribution's moments."""
    return result if isinstance(result, Tensor) else result.parameters


def _graph(vae: Any, direction: Direction, method: object, **options: Any) -> Graph:
    build, name = lowering(vae, "diffusers", direction), direction.method
    is_plain = is_own(vae, name, method) and runs_own(vae, f"_{name}")
    require(is_plain, f"the VAE's {name} has been replaced")
    no_global_hooks()
    return build(**options)
