"""A diffusers model's `to(dtype)`, in a fraction of the host's time.

SDXL's pipelines cast their VAE twice for each image. diffusers and PyTorch then visit each of its
250 modules several times, which together takes half as long as labkit's decode, or more.
"""

from typing import Any

import torch
from torch import Tensor, nn

from labkit import devices
from labkit.vae.families.stock import is_own

_GROUP_TENSORS = 16  # a GPU converts a group in one launch, and holds it in both dtypes meanwhile


def only_dtype(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    """Of a call of `to` that names nothing else."""
    dtype, *others = *args, *kwargs.values(), None
    is_cast = len(others) == 1 and kwargs.keys() <= {"dtype"} and isinstance(dtype, torch.dtype)
    return dtype if is_cast and dtype in devices.DTYPES.values() else None


def cast(model: nn.Module, dtype: torch.dtype) -> bool:
    """Whether it was done. If anything could make `to` do more, the model is left untouched."""
    future = torch.__future__
    if (
        future.get_swap_module_params_on_conversion()
        or future.get_overwrite_module_params_on_conversion()
        or not is_own(model, "to", None)
        or getattr(model, "is_quantized", False)
        or getattr(model, "_keep_in_fp32_modules", None)
    ):
        return False
    modules, parameters = [model], list[nn.Parameter]()
    for module in modules:  # which grows
        is_replaced = module is not model and "_apply" in vars(module)
        if is_replaced or type(module)._apply is not nn.Module._apply:
            return False
        modules += [child for child in module._modules.values() if child is not None]
        parameters += [each for each in module._parameters.values() if each is not None]
    if not all(map(_is_plain, parameters)):
        return False
    changing = [each for each in parameters if each.dtype != dtype]
    for start in range(0, len(changing), _GROUP_TENSORS):
        _convert(changing[start : start + _GROUP_TENSORS], dtype)
    for module in modules:
        for name, buffer in module._buffers.items():
            if buffer is not None and (buffer.is_floating_point() or buffer.is_complex()):
                module._buffers[name] = buffer.to(dtype)
    return True


@torch.no_grad()
def _convert(parameters: list[nn.Parameter], dtype: torch.dtype) -> None:
    converted = [torch.empty_like(each, dtype=dtype) for each in parameters]
    torch._foreach_copy_(converted, list[Tensor](parameters))
    for parameter, data in zip(parameters, converted, strict=True):
        parameter.data = data


def _is_plain(tensor: nn.Parameter) -> bool:
    return type(tensor) is nn.Parameter and tensor.grad is None and tensor.is_floating_point()
