"""Checks that a host's module does what its class is known to do.

Classes are matched exactly, since a subclass or an adapter may do anything.
"""

from typing import Any

from torch import Tensor, nn


class Unsupported(Exception):
    """labkit's engine cannot stand in for the host's decode. The message says why."""


def silu(layer: Any) -> None:
    plain(layer, "SiLU")


def no_dropout(layer: Any) -> None:
    require(not (plain(layer, "Dropout").training and layer.p), "dropout is active")


def parameters(layer: Any) -> tuple[Tensor, Tensor]:
    weight, bias = layer.weight, layer.bias
    require(weight is not None and bias is not None, "a layer has no weight or no bias")
    return unwrapped(weight), unwrapped(bias)


def unwrapped(tensor: Any) -> Tensor:
    require(type(tensor) in (nn.Parameter, Tensor), "a layer's weights are quantized or wrapped")
    return tensor


def plain(module: Any, expected: str) -> Any:
    """`module`, if it is of the stock class and nothing has been attached to it."""
    if not is_stock(module, expected):
        kind = type(module)
        raise Unsupported(f"a {expected} has been replaced by {kind.__module__}.{kind.__name__}")
    if module._forward_hooks or module._forward_pre_hooks:
        raise Unsupported(f"a {expected} has a forward hook")
    if "forward" in vars(module) or "_conv_forward" in vars(module):
        raise Unsupported(f"a {expected}'s forward has been replaced")
    return module


def is_stock(thing: object, *names: str) -> bool:
    # By name, so that decoding does not pay for importing the classes that the host never used.
    kind = type(thing)
    return kind.__name__ in names and kind.__module__.startswith(
        ("diffusers.models.", "torch.nn.modules.")
    )


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)
