"""`torch.compile` on a diffusers VAE, as one graph and with static shapes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from labkit.vae.direction import Direction

Call = Callable[[Any, Tensor], Tensor]

_MASK = "prepare_causal_attention_mask"


def whole_call(call: Call, vae: Any) -> Callable[[Tensor], Tensor]:
    return _compile(lambda x: call(vae, x))


def network_alone(call: Call, vae: Any, direction: Direction) -> Callable[[Tensor], Tensor]:
    """For a VAE that takes clips. It compiles the decoder or encoder module, and changes `vae`.

    diffusers calls Wan's for each latent frame, in a loop that torch.compile would unroll.
    """
    network = getattr(vae, direction.network)
    forward = network.forward
    network.apply(_make_traceable)

    def with_cache(*args: Any, **kwargs: Any) -> Tensor:
        with _StringComparisons():
            return forward(*args, **kwargs)

    # Only where it is needed: under a mode, dynamo cannot trace LTX's `unflatten`.
    has_cache = "feat_cache" in inspect.signature(forward).parameters
    network.forward = _compile(with_cache if has_cache else forward)
    return functools.partial(call, vae)


def _make_traceable(module: nn.Module) -> None:
    """HunyuanVideo 1.5 branches on NumPy's booleans, which dynamo takes for tensors."""
    attributes = vars(module)
    attributes |= {name: bool(flag) for name, flag in attributes.items() if type(flag) is np.bool_}
    if hasattr(module, _MASK):
        attributes[_MASK] = _causal_mask


def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # Static shapes are its fastest, at the price of a compilation for each size.
    return torch.compile(function, dynamic=False, fullgraph=True)


def _causal_mask(
    frames: int, pixels: int, dtype: torch.dtype, device: torch.device, batch_size: int
) -> Tensor:
    """HunyuanVideo 1.5's. diffusers fills it row by row, which would unroll to 14,000 ops."""
    frame = torch.arange(frames * pixels, device=device) // pixels
    mask = torch.where(frame[None] > frame[:, None], -torch.inf, 0.0)
    return mask.to(dtype).expand(batch_size, -1, -1)


class _StringComparisons(TorchFunctionMode):
    """diffusers compares cached tensors with "Rep". torch 2.11 would break its graph at each."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) == 2 and isinstance(args[1], str):
            if func in (torch.ne, Tensor.ne, Tensor.__ne__):
                return True
            if func in (torch.eq, Tensor.eq, Tensor.__eq__):
                return False
        return func(*args, **(kwargs or {}))
