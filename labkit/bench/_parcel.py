"""A suite, packed for another process of labkit's own, with the torch settings it runs under."""

import contextlib
import functools
import io
import linecache
import operator
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle
import torch

from labkit._errors import InputError, one_line
from labkit.bench._definition import Definition

# In this order: PyTorch refuses to read its older switches once only the newer ones were set.
_BACKEND_SWITCHES = (
    "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32",
    "cuda.matmul.allow_tf32", "cudnn.conv.fp32_precision", "cuda.matmul.fp32_precision",
    "mkldnn.enabled", "mkldnn.conv.fp32_precision", "mkldnn.matmul.fp32_precision",
)  # fmt: skip
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def packed(suite: Definition) -> bytes:
    """A suite from a file is built again from it, which works for what no pickle can hold."""
    settings = {}
    for name, (read, _) in _switches().items():
        with contextlib.suppress(RuntimeError, AttributeError):
            settings[name] = read()
    file = io.BytesIO()
    try:
        _Pickler(file).dump((settings, suite._recipe or suite))
    except Exception as error:
        raise InputError(
            f"cannot send the suite {suite.name!r} to an isolated process ({one_line(error)}): "
            "put it in a .py file, and give that file's path to Lab or to labkit run"
        ) from error
    return file.getvalue()


def unpacked(parcel: bytes) -> Definition:
    settings, suite = pickle.loads(parcel)
    for name, value in settings.items():
        read, write = _switches()[name]
        with contextlib.suppress(RuntimeError):
            if read() != value:
                write(value)
    return suite if isinstance(suite, Definition) else suite()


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


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """A Triton kernel holds locks and device code, and is compiled from its source text."""
        kind = type(thing)
        if kind.__module__.startswith("triton.") and kind.__name__.endswith("Function"):
            fn = thing.fn
            options = getattr(thing, "kwargs", None) or {n: getattr(thing, n) for n in _JIT_OPTIONS}
            return _kernel, (kind, fn, linecache.getlines(fn.__code__.co_filename), options)
        return super().reducer_override(thing)


def _kernel(kind: type, fn: FunctionType, lines: list[str], options: dict[str, Any]) -> Any:
    filename = fn.__code__.co_filename
    # Without a modification time, as IPython enters a cell, so that no file is looked for.
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    return kind(fn, **options)
