"""Checks that a host's module does what its class is known to do.

Classes are matched exactly, since a subclass or an adapter may do anything.
"""

from typing import Any

from torch import Tensor, nn

from labkit.vae.families import offload

Home = str | tuple[str, ...]  # how the names of the modules that may define a class begin

_LAYERS = ("diffusers.models.", "torch.nn.modules.", "comfy.ops")
_LIBRARIES = ("diffusers.", "torch.", "comfy.")
# ComfyUI applies these to a layer's weights on every call.
_PATCHES = {f"{name}_{how}function" for name in ("weight", "bias") for how in ("", "lowvram_")}


class Unsupported(Exception):
    """labkit's engine cannot stand in for the host. The message says why."""


class StandIn:
    """Has replaced some of a VAE's methods by ones that give the same."""

    _earlier: dict[str, Any]  # by name: the instance's method, or None for the class's own


def silu(layer: Any) -> None:
    plain(layer, "SiLU")


def no_dropout(layer: Any) -> None:
    require(not (plain(layer, "Dropout").training and layer.p), "dropout is active")


def weights(layer: Any) -> tuple[Tensor, Tensor | None]:
    """The weight, and any bias."""
    attributes = vars(layer)
    require(not any(map(attributes.get, _PATCHES)), "a layer's weights are patched on every call")
    return parameter(layer, "weight"), None if layer.bias is None else parameter(layer, "bias")


def parameters(layer: Any) -> tuple[Tensor, Tensor]:
    """Of a layer that must have a bias."""
    return weights(layer)[0], parameter(layer, "bias")


def parameter(layer: Any, name: str) -> Tensor:
    tensor = getattr(layer, name)
    require(tensor is not None, "a layer has no weight or no bias")
    if tensor.is_meta:
        tensor = offload.stored(layer, name, tensor)
    require(type(tensor) in (nn.Parameter, Tensor), "a layer's weights are quantized or wrapped")
    return tensor


def loaded(tensors: list[Tensor]) -> None:
    """For a call. Studies of the shapes lower a VAE that has no weights."""
    require(not any(tensor.is_meta for tensor in tensors), "the VAE's weights are not loaded")


def plain(module: Any, expected: str, home: Home = _LAYERS) -> Any:
    """`module`, if it is of the stock class and nothing has been attached to it."""
    if not is_stock(module, expected, home=home):
        kind = type(module)
        raise Unsupported(f"a {expected} has been replaced by {kind.__module__}.{kind.__name__}")
    if module._forward_hooks or module._forward_pre_hooks:
        raise Unsupported(f"a {expected} has a forward hook")
    forward = vars(module).get("forward")
    if forward is not None and is_offloaded(module):
        forward = module._old_forward
    if not (is_own(module, "forward", forward) and runs_own(module, "_conv_forward")):
        if "_diffusers_hook" in vars(module):
            raise Unsupported(f"a {expected} has a diffusers hook, such as group offloading")
        raise Unsupported(f"a {expected}'s forward has been replaced")
    return module


def has_only(module: Any, layers: str) -> Any:
    """`module`, unless a newer host has given it a layer beyond these."""
    for name, layer in module._modules.items():
        if layer is not None and name not in layers.split():
            raise Unsupported(f"a {type(module).__name__} has the unknown layer {name}")
    return module


def is_offloaded(module: Any) -> bool:
    hooks = offload.hooks(module)
    require(all(map(offload.only_moves, hooks)), "the VAE has a hook that is not for offloading")
    return bool(hooks)


def runs_own(thing: object, name: str) -> bool:
    return is_own(thing, name, vars(thing).get(name))


def is_own(thing: object, name: str, attached: Any) -> bool:
    """Whether the method, if any, is its library's. `attached` is the instance's, or None."""
    function = getattr(type(thing), name, None)
    if attached is not None:
        owner = getattr(attached, "__self__", None)
        if isinstance(owner, StandIn):
            return is_own(thing, name, owner._earlier.get(name))
        if owner is not thing or attached.__func__ is not function:  # a removed hook leaves this
            return False
    if function is None:
        return True
    # functools.wraps copies a function's `__module__`, but not its globals.
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES)


def no_global_hooks() -> None:
    hooks = nn.modules.module
    require(
        not (hooks._global_forward_hooks or hooks._global_forward_pre_hooks),
        "a global forward hook is registered",
    )


def is_stock(thing: object, *names: str, home: Home = _LAYERS) -> bool:
    # By name, so that decoding does not pay for importing the classes that the host never used.
    kind = type(thing)
    return kind.__name__ in names and kind.__module__.startswith(home)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)
