"""Which values are a user's own, and which are plain settings."""

import argparse
import dataclasses
import enum
import sys
from collections.abc import Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from labkit import package_data

_LIBRARIES = ("labkit", "torch", "triton", "numpy")  # even where they are built from source
_PLAIN = (
    bool, int, float, complex, str, bytes, type(None), range, slice, enum.Enum, PurePath,
    torch.dtype, torch.device, torch.memory_format, torch.layout, np.dtype, np.generic,
)  # fmt: skip


def is_plain_value(value: object) -> bool:
    """Whether its `repr` says all about it. Triton is optional, so its dtypes go by name."""
    kind = type(value)
    is_tritons = kind.__name__ == "dtype" and kind.__module__.startswith("triton.")
    return is_tritons or isinstance(value, _PLAIN)


def is_record(value: object) -> bool:
    """An object that is made of its attributes: a dataclass, a namespace or one of a user's."""
    if isinstance(value, type | torch.Tensor | enum.Enum):
        return False
    is_known = isinstance(value, SimpleNamespace | argparse.Namespace)
    is_known = is_known or dataclasses.is_dataclass(value) or is_users_class(type(value))
    return is_known and hasattr(value, "__dict__")


def is_users_class(kind: type) -> bool:
    name = str(kind.__module__)
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    return module is None or is_users(vars(module))  # a file that was run is no module


def is_users(namespace: Mapping[str, Any]) -> bool:
    """A notebook, or a file that is not installed. A library is covered by its version."""
    if str(namespace.get("__name__")).partition(".")[0] in _LIBRARIES:
        return False
    path = namespace.get("__file__")
    if path is None:
        return namespace.get("__spec__") is None  # or it is built in
    return not package_data.is_library_file(str(path))
