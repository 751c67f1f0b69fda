"""Lower a `comfy.sd.VAE`, which wraps the module and says where it computes, and in what."""

from collections.abc import Callable
from typing import Any

import torch

from labkit import devices
from labkit.hosts.comfyui import memory
from labkit.vae.calls import check_device
from labkit.vae.direction import Direction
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
    model, method = vae.first_stage_model, direction.method
    is_plain = all(runs_own(vae, name) for name in (method, f"{method}_tiled"))
    require(is_plain and runs_own(model, method), f"the VAE's {method} has been replaced")
    # Pieces go through it one by one, and a clip's come clamped already.
    is_pointwise = getattr(vae.process_output, "__module__", None) == "comfy.sd"
    require(is_pointwise, "the VAE's process_output has been replaced")
    no_global_hooks()
    graph = family(vae, direction)()
    structure, tensors = graph.flattened()
    loaded(tensors)
    for dtype in {vae.vae_dtype, *(tensor.dtype for tensor in tensors)}:
        require(dtype in devices.DTYPES.values(), f"the VAE's weights are {dtype}")
    # Short of memory, ComfyUI leaves weights on the host, and casts them for each call.
    device = devices.resolve(vae.device)
    has_room = memory.is_dynamic(vae) or all(tensor.device == device for tensor in tensors)
    # The node's image is fp32, so a precision of the user's choice is not rounded on its way.
    dtype = vae.vae_dtype if in_own_dtype else torch.float32
    return Lowered(graph, structure, tensors, device, dtype, stays=has_room)
