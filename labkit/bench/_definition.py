"""What a suite is made of, checked when it is written rather than when it runs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd
import torch

from labkit import _device
from labkit._errors import InputError, require_choice
from labkit.results._cases import Case, case_id, checked
from labkit.timing._timer import Settings

Work = tuple[float, float, torch.dtype]  # FLOP, bytes that must move, and the dtype of the FLOP


class NotApplicable(Exception):
    """A variant is not meant for this case. Its row is skipped, not failed."""


class Origin(NamedTuple):
    """The call to a function of `labkit.suites` that made a suite, and what it had then."""

    function: str
    options: dict[str, object]
    cases: list[Case]
    variants: dict[str, Callable[..., Any]]


class Definition:
    def __init__(
        self,
        name: str,
        cases: Iterable[Mapping[str, Any]],
        inputs: Callable[..., Any],
        variants: Mapping[str, Callable[..., Any]],
        baseline: str | None = None,
        *,
        reference: Callable[..., Any] | None = None,
        tolerance: float | Callable[..., float] | None = None,
        work: Callable[..., Work] | None = None,
        metric: str = "device",
        note: str = "",
        device: _device.DeviceLike = None,
        filler: str = Settings.filler,
        cache: str = Settings.cache,
        max_time_s: float = Settings.max_time_s,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(f"a suite's name is a string that is not empty, not {name!r}")
        if not isinstance(variants, Mapping) or not variants:
            raise InputError("variants must map at least one name to a function")
        if not all(isinstance(key, str) and key for key in variants):
            raise InputError(f"variants are named by strings, not {list(variants)}")
        optional = {"reference": reference, "work": work}
        for what, fn in [
            ("inputs", inputs),
            *((f"the variant {key!r}", fn) for key, fn in variants.items()),
            *((key, fn) for key, fn in optional.items() if fn is not None),
        ]:
            if not callable(fn):
                raise InputError(f"{what} must be a function, not {type(fn).__name__}")
        if not (tolerance is None or callable(tolerance) or _is_tolerance(tolerance)):
            raise InputError(f"tolerance is a number from 0 up or a function, not {tolerance!r}")
        require_choice("metric", metric, ("device", "wall"))

        self.name = name
        self.cases = _checked_cases(cases)
        self.inputs = inputs
        self.variants = dict(variants)
        self.baseline = next(iter(variants)) if baseline is None else baseline
        require_choice("baseline", self.baseline, self.variants)
        self._reference = reference
        self._tolerance = tolerance
        self._work = work
        self._metric = metric
        self._note = str(note)
        self._device = _device.resolve(device)
        self._settings = Settings(filler, cache, max_time_s)
        self._like = self.cases[0]  # what a typed shape leaves unsaid
        self._inexact: frozenset[str] = frozenset()  # variants that are timed whatever their error
        self._origin: Origin | None = None
        # For a scorecard's targets. Each takes the techniques as keywords.
        self._figures: dict[str, Callable[..., float]] = {}

    def _extended(self, table: pd.DataFrame) -> pd.DataFrame:
        """Results, with any columns that follow from them in this suite. They are not stored."""
        return table


def _is_tolerance(value: object) -> bool:
    return isinstance(value, int | float) and value >= 0


def _checked_cases(cases: object) -> list[Case]:
    if isinstance(cases, Mapping | str) or not isinstance(cases, Iterable):
        raise InputError(f"cases must be a list of dicts, not {type(cases).__name__}")
    by_id: dict[str, Case] = {}
    for case in map(checked, cases):
        if by_id.setdefault(case_id(case), case) is not case:
            raise InputError(f"the case {case_id(case)} is listed twice")
    if not by_id:
        raise InputError("a suite needs at least one case")
    return list(by_id.values())
