"""The allocation trace that a name or a path stands for."""

import os
from pathlib import Path

from labkit import _shipped, _text
from labkit._errors import InputError
from labkit.memory._gpgmm import read_gpgmm
from labkit.memory._minimalloc import read_minimalloc
from labkit.memory._trace import Trace
from labkit.profiles import _events


def find_trace(name: _text.PathLike) -> Path:
    shipped = _shipped.traces()
    path = shipped.get(str(name)) or _text.as_path(name)
    if not os.path.exists(path):
        raise InputError(f"there is no file {path}; the shipped traces are {', '.join(shipped)}")
    return path


def read_trace(name: _text.PathLike) -> Trace:
    path = find_trace(name)
    with _text.reading(path, _events.MAX_BYTES) as text:
        if _events.is_json(text.head):
            events = _events.Events(text.stream)
            trace = read_gpgmm(events)
            if text.cut_off or events.cut_off:
                trace.warnings.append("The file is cut off. What came before the cut is used.")
        elif text.cut_off:  # its last number may have lost digits
            raise InputError("it is cut off")
        else:
            trace = read_minimalloc(text.stream)
        if not trace.buffers:
            raise InputError("it holds no allocations")
    return trace
