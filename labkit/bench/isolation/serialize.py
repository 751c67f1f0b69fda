"""A suite, packed for another process of labkit's own, with the torch settings it runs under."""

import io
import linecache
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle

from labkit.bench.definition import Definition
from labkit.bench.torch_settings import read_torch_settings, set_torch_settings
from labkit.errors import InputError, one_line

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def dumps(suite: Definition | Callable[[], Definition]) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump((read_torch_settings(), suite))
    return file.getvalue()


def dumps_suite(suite: Definition) -> bytes:
    """A suite from a file is built again from it, which works for what no pickle can hold."""
    try:
        return dumps(suite._recipe or suite)
    except Exception as error:
        raise InputError(
            f"cannot send the suite {suite.name!r} to an isolated process ({one_line(error)}): "
            "put it in a .py file, and give that file's path to Lab or to labkit run"
        ) from error


def loads(pickled: bytes) -> Definition:
    switches, suite = pickle.loads(pickled)
    set_torch_settings(switches)
    return suite if isinstance(suite, Definition) else suite()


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
