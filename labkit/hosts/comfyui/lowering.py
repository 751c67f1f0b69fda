"""Lower a `comfy.sd.VAE`, which wraps the module and says where it computes, and in what."""

from collections.abc import Callable
from typing import Any

import torch

from labkit import devices
from labkit.hosts.comfyui import memory
from labkit.vae.calls import check_device
from labkit.vae.direction import DECODE, Direction
from labkit.vae.families import lookup
from labkit.vae.families.lookup import Lowered
from labkit.vae.families.stock import (
    Unsupported,
    is_stock,
    loaded,
    no_global_hooks,
    require,
    runs_own,
)
from labkit.vae.graph.network import Graph


def family(vae: Any, direction: Direction) -> Callable[[], Graph]:
    """What can be told before ComfyUI has loaded the VAE."""
    if not is_stock(vae, "VAE", home="comfy.sd"):
        raise Unsupported(f"labkit has no lowering for {type(vae).__name__}")
    model = vae.first_stage_model
    kind = type(getattr(model, "decoder", model))
    kind = type(model) if kind.__module__.startswith("torch.") else kind
    found = lookup.lowering(model, "comfyui", direction, f"{kind.__module__}.{kind.__name__}")
    check_device(torch.device(vae.device))
    return found


def lower(vae: Any, direction: Direction, *, in_own_dtype: bool) -> Lowered:
    """After loading, which is when ComfyUI applies patches."""
    _check_methods(vae, direction)
    no_global_hooks()
    graph = family(vae, direction)()
    require(graph.has_time == (vae.latent_dim == 3), "the VAE's latents have other axes than usual")
    structure, tensors = graph.flattened()
    loaded(tensors)
    for dtype in {vae.vae_dtype, *(tensor.dtype for tensor in tensors)}:
        require(dtype in devices.DTYPES.values(), f"the VAE's weights are {dtype}")
    # Short of memory, ComfyUI leaves weights on the host, and casts them for each call.
    device = devices.resolve(vae.device)
    has_room = memory.is_dynamic(vae) or all(tensor.device == device for tensor in tensors)
    # The node's result is fp32, so a precision of the user's choice is not rounded on its way.
    dtype = vae.vae_dtype if in_own_dtype else torch.float32
    return Lowered(graph, structure, tensors, device, dtype, stays=has_room)


def _check_methods(vae: Any, direction: Direction) -> None:
    method, process = direction.method, "process_output" if direction == DECODE else "process_input"
    is_plain = runs_own(vae, method) and runs_own(vae, f"{method}_tiled")
    is_plain &= runs_own(vae.first_stage_model, method)
    require(is_plain, f"the VAE's {method} has been replaced")
    # ComfyUI's own are pointwise. Pieces go through it one by one, and a decoded clip's clamped.
    home = getattr(getattr(vae, process), "__globals__", {}).get("__name__")
    require(home == "comfy.sd", f"the VAE's {process} has been replaced")
    if direction != DECODE:
        require(runs_own(vae, "vae_encode_crop_pixels"), "the VAE's crop has been replaced")
        require(getattr(vae, "format_encoded", None) is None, "the VAE has a format_encoded")
