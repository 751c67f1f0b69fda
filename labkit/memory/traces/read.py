"""The allocation trace that a name or a path stands for."""

import os
from pathlib import Path

from labkit import package_data, text_files
from labkit.errors import InputError
from labkit.memory.traces.gpgmm import read_gpgmm
from labkit.memory.traces.minimalloc import read_minimalloc
from labkit.memory.traces.trace import Trace
from labkit.profiles.formats import trace_events


def find_trace(name: text_files.PathLike) -> Path:
    shipped = package_data.traces()
    path = shipped.get(str(name)) or text_files.as_path(name)
    if not os.path.exists(path):
        raise InputError(f"there is no file {path}; the shipped traces are {', '.join(shipped)}")
    return path


def read_trace(name: text_files.PathLike) -> Trace:
    path = find_trace(name)
    with text_files.reading(path, trace_events.MAX_BYTES) as text:
        if trace_events.is_json(text.head):
            events = trace_events.Events(text.stream)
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
