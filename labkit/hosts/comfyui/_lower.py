"""Lower a `comfy.sd.VAE`, which wraps the module and says where it computes, and in what."""

from typing import Any

import torch

from labkit import devices
from labkit.decode._calls import check_device
from labkit.decode._steps import Lowered, flatten
from labkit.decode._stock import Unsupported, is_stock, loaded, no_global_hooks, require, runs_own
from labkit.hosts.comfyui import _lower_sd, _lower_wan, memory


def family(vae: Any) -> Any:
    """What can be told before ComfyUI has loaded the VAE."""
    if not is_stock(vae, "VAE", home="comfy.sd"):
        raise Unsupported(f"labkit has no lowering for {type(vae).__name__}")
    model = vae.first_stage_model
    found = next((each for each in (_lower_sd, _lower_wan) if each.knows(model)), None)
    if found is None:
        kind = type(getattr(model, "decoder", model))
        kind = type(model) if kind.__module__.startswith("torch.") else kind
        raise Unsupported(f"labkit has no lowering for {kind.__module__}.{kind.__name__}")
    check_device(torch.device(vae.device))
    return found


def lower(vae: Any, *, in_own_dtype: bool) -> Lowered:
    """After loading, which is when ComfyUI applies patches."""
    model = vae.first_stage_model
    is_plain = all(runs_own(vae, name) for name in ("decode", "decode_tiled"))
    require(is_plain and runs_own(model, "decode"), "the VAE's decode has been replaced")
    # Pieces go through it one by one, and a clip's come clamped already.
    is_pointwise = getattr(vae.process_output, "__module__", None) == "comfy.sd"
    require(is_pointwise, "the VAE's process_output has been replaced")
    no_global_hooks()
    steps = tuple(family(vae).steps(model))
    structure, tensors = flatten(steps)
    loaded(tensors)
    for dtype in {vae.vae_dtype, *(tensor.dtype for tensor in tensors)}:
        require(dtype in devices.DTYPES.values(), f"the VAE's weights are {dtype}")
    # Short of memory, ComfyUI leaves weights on the host, and casts them for each call.
    device = devices.resolve(vae.device)
    has_room = memory.is_dynamic(vae) or all(tensor.device == device for tensor in tensors)
    # The node's image is fp32, so a precision of the user's choice is not rounded on its way.
    dtype = vae.vae_dtype if in_own_dtype else torch.float32
    return Lowered(steps, structure, tensors, device, dtype, stays=has_room)
