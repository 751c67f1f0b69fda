"""How far an output is from the reference's: ‖output − reference‖ / ‖reference‖, in float64."""

import copy
import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Leaves = dict[str, Any]  # by where they are in the output, such as "[0]['sample']"

# Roomy for another order of summation; far too tight for a wrong index or a missing term.
_TOLERANCES = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 5e-3,
    torch.bfloat16: 2e-2,
}
_CHUNK_ELEMENTS = 2**24  # bounds the float64 copies


class Mismatch(Exception):
    """The outputs differ in a way that no number describes."""


def snapshot(output: object) -> Leaves:
    """A copy, since the function may reuse its output's memory."""
    return {
        path: leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)
        for path, leaf in _leaves(output)
    }


def worst_error(output: object, expected: Leaves, tolerance: float | None) -> tuple[float, float]:
    """The error, and the error allowed, of the part of the output that does worst."""
    leaves = dict(_leaves(output))
    if leaves.keys() != expected.keys():
        raise Mismatch("its output has other parts than the reference's")
    results = [(0.0, 0.0)]
    for path, leaf in leaves.items():
        wanted = expected[path]
        if isinstance(leaf, Tensor) and isinstance(wanted, Tensor):
            # By the reference's dtype: computing coarsely must not earn a variant more room.
            allowed = _TOLERANCES.get(wanted.dtype, 0.0) if tolerance is None else tolerance
            results.append((_relative_error(leaf, wanted, f"its output{path}"), allowed))
        elif leaf is not wanted and type(wanted).__eq__ is object.__eq__ and wanted is not None:
            kind = type(wanted).__name__
            raise Mismatch(f"a {kind} cannot be compared: return tensors, arrays or numbers")
        elif isinstance(leaf, Tensor) or isinstance(wanted, Tensor) or not np.all(leaf == wanted):
            raise Mismatch(f"its output{path} differs from the reference's")
    return max(results, key=lambda result: (result[0] > result[1], result[0]))


def _relative_error(actual: Tensor, wanted: Tensor, what: str) -> float:
    if actual.shape != wanted.shape:
        raise Mismatch(f"{what} has the shape {list(actual.shape)}, not {list(wanted.shape)}")
    if not any(t.is_floating_point() or t.is_complex() for t in (actual, wanted)):
        # float64 would hide a difference between large integers.
        least = 0.0 if bool((actual.to(wanted.device) == wanted).all()) else math.ulp(1.0)
    else:
        least = 0.0
    wide = torch.complex128 if actual.is_complex() or wanted.is_complex() else torch.float64
    distance = size = 0.0
    for chunks in zip(*(t.flatten().split(_CHUNK_ELEMENTS) for t in (actual, wanted)), strict=True):
        got, want = (chunk.to(wanted.device, wide) for chunk in chunks)
        finite = got.isfinite() & want.isfinite()
        if not (finite | (got == want) | (got.isnan() & want.isnan())).all():
            raise Mismatch(f"{what} and the reference's differ in where they are NaN or infinite")
        distance = math.hypot(distance, (got - want).where(finite, 0).norm().item())
        size = math.hypot(size, want.where(finite, 0).norm().item())
    return max(least, distance / size if size else distance)


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, tuple | list) and not _is_numeric_list(value):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[{index}]")
    elif isinstance(value, Tensor):
        yield path, value.detach().to_dense()
    elif isinstance(value, numbers.Number | np.ndarray | np.generic | tuple | list):
        array = np.array(value, order="C")
        yield path, torch.from_numpy(array) if array.dtype.kind in "biufc" else array
    else:
        yield path, value


def _is_numeric_list(items: tuple[Any, ...] | list[Any]) -> bool:
    """A long list of numbers is compared as one array, not as that many."""
    return bool(items) and all(type(item) in (int, float) for item in items)
