"""What a suite is made of, checked when it is written rather than when it runs."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from labkit import devices, text_files
from labkit.bench.case_file import read_cases
from labkit.bench.source.locations import Sources, callers_namespace
from labkit.bench.variants.variant import Variant, VariantLike, as_variant
from labkit.errors import InputError, require_choice, switch
from labkit.results.cases import Case, case_id, checked, grid, is_axis
from labkit.timing import roofline
from labkit.timing.timer import Settings

# FLOP, bytes that must move, and the dtype of the FLOP.
Work = tuple[float, float, torch.dtype] | roofline.Work
# Whose code is about to run: a variant's, by its name and any index of a setting, or one of these.
Step = str | tuple[str, int] | int
OWN, INPUTS, REFERENCE = range(3)
_TIMEOUT_S = 600.0  # a first call may compile and tune for minutes
_serials = itertools.count()


class NotApplicable(Exception):
    """A variant is not meant for this case. Its row is skipped, not failed."""


class NoSuite(InputError):
    """A file runs, and assigns no suite."""


class Mixed(NamedTuple):
    """What `inputs` gives where variants take both kinds of argument.

    An op's arguments that have their defaults are apart, and only for functions that ask for them.
    """

    positional: tuple[Any, ...]
    keywords: dict[str, Any]
    trailing: dict[str, Any] = {}  # noqa: RUF012  # those that would follow `positional`
    optional: dict[str, Any] = {}  # noqa: RUF012  # those that are keyword-only
    data_at: int = 0  # the place of the tensor that a setup must hand on
    has_output: bool = True  # if not, only what a call changes is its result


class Origin(NamedTuple):
    """The call to a function of `labkit.suites` that made a suite, and what it had then."""

    function: str
    options: dict[str, object]
    cases: list[Case]
    variants: dict[str, VariantLike]


class Definition:
    def __init__(
        self,
        name: str,
        cases: Iterable[Mapping[str, Any]] | Mapping[str, Any] | text_files.PathLike,
        inputs: Callable[..., Any],
        variants: Mapping[str, VariantLike],
        baseline: str | None = None,
        *,
        reference: Callable[..., Any] | None = None,
        tolerance: float | Callable[..., float] | None = None,
        check: bool | Callable[[Any, Any], object] = True,
        backward: bool = False,
        work: Callable[..., Work] | None = None,
        metric: str = "device",
        note: str = "",
        device: devices.DeviceLike = None,
        filler: str = Settings.filler,
        cache: str = Settings.cache,
        max_time_s: float = Settings.max_time_s,
        isolate: bool = False,
        timeout_s: float | None = None,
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
            *(
                (f"the variant {key!r}", fn)
                for key, fn in variants.items()
                if not isinstance(fn, Variant)
            ),
            *((key, fn) for key, fn in optional.items() if fn is not None),
        ]:
            if not callable(fn):
                raise InputError(f"{what} must be a function, not {type(fn).__name__}")
        if not (tolerance is None or callable(tolerance) or _is_tolerance(tolerance)):
            raise InputError(f"tolerance is a number from 0 up or a function, not {tolerance!r}")
        if not (callable(check) or isinstance(check, bool)):
            raise InputError(f"check is True, False or a function, not {check!r}")
        if callable(check) and tolerance is not None:
            raise InputError("a check function decides alone: leave out the tolerance")
        require_choice("metric", metric, ("device", "wall"))

        home = callers_namespace()
        file = (home or {}).get("__file__")
        if isinstance(cases, str | os.PathLike):
            cases = read_cases(_case_file(cases, file), inputs)

        self.name = name
        self.cases = _checked_cases(cases)
        self.inputs = inputs
        self.variants = dict(variants)
        _require_own_names(self.variants, self.cases)
        self.baseline = next(iter(variants)) if baseline is None else baseline
        require_choice("baseline", self.baseline, self.variants)
        self._reference = reference
        self._tolerance = tolerance
        self._check = check
        self._backward = switch("backward", backward)
        self._work = work
        self._metric = metric
        self._note = str(note)
        self._device = devices.resolve(device)
        self._settings = Settings(filler, cache, max_time_s)
        self._like = self.cases[0]  # what a typed shape leaves unsaid
        self._inexact: frozenset[str] = frozenset()  # variants that are timed whatever their error
        self._fresh_seed = 1  # of the data that is checked after timing
        self._origin: Origin | None = None
        # For a scorecard's targets. Each takes the techniques as keywords.
        self._figures: dict[str, Callable[..., float]] = {}
        self._isolate, self._timeout_s = False, _TIMEOUT_S
        self._set_isolation(switch("isolate", isolate), timeout_s)
        self._recipe: Callable[[], Definition] | None = None  # builds it again in another process
        self._sources = Sources(self._functions(), home)
        # Its results record the commit of this folder, or else of the working directory.
        self._folder = Path(file).absolute().parent if file else None
        self._serial = next(_serials)

    def _set_isolation(self, isolate: bool, timeout_s: object) -> None:
        self._isolate |= isolate
        if timeout_s is None:
            return
        if not isinstance(timeout_s, int | float) or not 0 < timeout_s < math.inf:
            raise InputError(f"a timeout is a positive number of seconds, not {timeout_s!r}")
        if not self._isolate:
            raise InputError("a timeout needs isolation: only another process can be stopped")
        self._timeout_s = timeout_s

    def _keep(self, variants: Sequence[str]) -> None:
        """Only these, if any are named, and the baseline that they are judged against."""
        for name in variants:
            require_choice("a variant", name, self.variants)
        if variants:
            kept = {self.baseline, *variants}
            self.variants = {name: fn for name, fn in self.variants.items() if name in kept}

    def _functions(self) -> list[object]:
        others = self.inputs, self._reference, self._tolerance, self._check, self._work
        return [*self.variants.values(), *filter(callable, others)]

    def _extended(self, table: pd.DataFrame) -> pd.DataFrame:
        """Results, with any columns that follow from them in this suite. They are not stored."""
        return table


def _case_file(name: text_files.PathLike, suite_file: str | None) -> Path:
    """In the working directory, or else beside the suite's own file."""
    path = text_files.as_path(name)
    beside = Path(suite_file or "").parent / path
    return beside if not os.path.exists(path) and os.path.exists(beside) else path


def _require_own_names(variants: Mapping[str, VariantLike], cases: list[Case]) -> None:
    """Setup takes both the case and the setting by name."""
    for key, variant in variants.items():
        for name in as_variant(variant).tuned_names():
            if any(name in case for case in cases):
                raise InputError(f"the variant {key!r} tunes {name!r}, which the cases set too")


def _is_tolerance(value: object) -> bool:
    return isinstance(value, int | float) and value >= 0


def _checked_cases(cases: object) -> list[Case]:
    if isinstance(cases, Mapping) and any(map(is_axis, cases.values())):
        cases = grid(cases)
    if isinstance(cases, Mapping | str) or not isinstance(cases, Iterable):
        kinds = "a list of dicts, a dict of lists or the path of a CSV"
        raise InputError(f"cases must be {kinds}, not {type(cases).__name__}")
    by_id: dict[str, Case] = {}
    for case in map(checked, cases):
        if by_id.setdefault(case_id(case), case) is not case:
            raise InputError(f"the case {case_id(case)} is listed twice")
    if not by_id:
        raise InputError("a suite needs at least one case")
    return list(by_id.values())
