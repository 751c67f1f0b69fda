"""Options that the shipped suites share, as notebooks and command lines give them."""

import os
import re
from collections.abc import Sequence

import torch

from labkit import devices, package_data, text_files, units
from labkit.errors import InputError, require_choice
from labkit.memory.traces.read import read_trace
from labkit.results.cases import Case, case_id, parse
from labkit.timing.timer import Settings

Shapes = str | Sequence[str | Sequence[int]]
Traces = text_files.PathLike | Sequence[text_files.PathLike]

_BETWEEN_BUDGETS = re.compile(r"(?<!\d),|,(?!\d)|;|\s(?=\d)")  # "1,5GiB" is not two
_QUICK_TRACE = "mobilenetv2"
_QUICK_TIME_S = 0.2


def cases_from(shapes: Shapes, like: Case) -> list[Case]:
    """From "64x64 128x96", or from a list of such strings or of sizes."""
    cases = [parse(str(shape), like) for shape in listed(shapes)]
    return list({case_id(case): case for case in cases}.values())


def listed(shapes: Shapes) -> Sequence[str | Sequence[int]]:
    """One item for each shape."""
    if isinstance(shapes, str):
        return _split(shapes)
    if not isinstance(shapes, Sequence):
        raise InputError(f'shapes are a list, or a string like "64x64 128x96", not {shapes!r}')
    return shapes


def _split(text: str) -> list[str]:
    joined = "x".join(part.strip() for part in text.lower().replace("×", "x").split("x"))
    return joined.replace(",", " ").replace(";", " ").split()


def budgets(given: object) -> list[int]:
    if isinstance(given, str):
        given = [part for part in _BETWEEN_BUDGETS.split(given) if part.strip()]
    elif isinstance(given, int | float):
        given = [given]
    if not isinstance(given, Sequence):
        raise InputError(f'budgets are a list, or text such as "2GiB, 768MiB", not {given!r}')
    return [units.parse_size("a budget", budget) for budget in given]


def trace_names(traces: Traces | None, *, quick: bool) -> list[str]:
    """Each is read, so that a wrong one is refused before the others are timed."""
    if traces is None:
        return [_QUICK_TRACE] if quick else list(package_data.traces())
    if isinstance(traces, str | os.PathLike):
        traces = [traces]
    if not isinstance(traces, Sequence) or not traces:
        raise InputError(f"traces are a name, a path, or a list of them, not {traces!r}")
    for name in traces:
        read_trace(name)
    return list(dict.fromkeys(os.fspath(name) for name in traces))


def dtype_name(dtype: str | None, device: torch.device) -> str:
    name = devices.fast_dtype(device) if dtype is None else dtype
    torch_dtype(name)
    return name


def torch_dtype(name: str) -> torch.dtype:
    require_choice("dtype", name, devices.DTYPES)
    return devices.DTYPES[name]


def max_time_s(quick: bool) -> float:
    return _QUICK_TIME_S if quick else Settings.max_time_s
