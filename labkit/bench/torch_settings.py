"""PyTorch's global settings, such as its thread count and TF32: to read them, and to set them."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

# In this order: PyTorch refuses to read its older switches once only the newer ones were set.
_BACKEND_SWITCHES = (
    "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32",
    "cuda.matmul.allow_tf32", "cudnn.conv.fp32_precision", "cuda.matmul.fp32_precision",
    "mkldnn.enabled", "mkldnn.conv.fp32_precision", "mkldnn.matmul.fp32_precision",
)  # fmt: skip


def read_torch_settings() -> dict[str, Any]:
    values = {}
    for name, (read, _) in _switches().items():
        with contextlib.suppress(RuntimeError, AttributeError):
            values[name] = read()
    return values


def set_torch_settings(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        read, write = _switches()[name]
        with contextlib.suppress(RuntimeError):
            if read() != value:
                write(value)


@functools.cache
def _switches() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    switches: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (torch.get_default_device, torch.set_default_device),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled,
            torch.use_deterministic_algorithms,
        ),
    }
    for path in _BACKEND_SWITCHES:
        owner, _, name = path.rpartition(".")
        at = operator.attrgetter(owner)(torch.backends), name
        switches[path] = functools.partial(getattr, *at), functools.partial(setattr, *at)
    return switches
