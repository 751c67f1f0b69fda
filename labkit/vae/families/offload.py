"""What the `accelerate` library's offloading hooks say of a module. Its other hooks are unknown."""

from typing import Any

import torch
from torch import Tensor

_MOVERS = ("CpuOffload", "AlignDevicesHook")


def hooks(module: Any) -> list[Any]:
    first = vars(module).get("_hf_hook")
    return [] if first is None else _unchained(first)


def only_moves(hook: object) -> bool:
    return _is_accelerates(hook, *_MOVERS)


def execution_device(vae: Any, network: Any) -> torch.device | None:
    """Model offload names it in the VAE's hook, and sequential offload only in its layers'."""
    layer = next(each for each in network.modules() if hasattr(each, "weight"))
    for hook in hooks(vae) + hooks(layer):
        if hook.execution_device is not None:
            return torch.empty(0, device=hook.execution_device).device  # "cuda" gets its index
    return None


def stored(layer: Any, name: str, placeholder: Tensor) -> Tensor:
    """Sequential offload leaves only a shape and a dtype in the layer."""
    for hook in hooks(layer):
        if getattr(hook, "offload", False):
            return hook.weights_map[name].to(placeholder.dtype)
    return placeholder


def _unchained(hook: Any) -> list[Any]:
    if _is_accelerates(hook, "SequentialHook"):
        return [each for link in hook.hooks for each in _unchained(link)]
    return [hook]


def _is_accelerates(hook: object, *names: str) -> bool:
    return type(hook).__module__ == "accelerate.hooks" and type(hook).__name__ in names
