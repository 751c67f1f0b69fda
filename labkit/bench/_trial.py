"""One case: build the inputs, check every variant, and time in turn those that are right."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from labkit import _device, _units
from labkit._errors import is_out_of_memory, one_line
from labkit.bench import _check, _peak
from labkit.bench._arguments import Arguments
from labkit.bench._code_hash import code_hash
from labkit.bench._definition import Definition, NotApplicable
from labkit.profiles._capture import profile
from labkit.profiles._profile import Profile
from labkit.results import _rows
from labkit.results._cases import Case
from labkit.results._rows import Row
from labkit.timing import _roofline, _timer
from labkit.timing._probe import Probe
from labkit.timing._series import Series

# Whose code is about to run: a variant's, by its name, or one of these.
Step = str | int
OWN, INPUTS, REFERENCE = range(3)
_UNUSABLE = (
    "something left the GPU unusable until Python restarts; --isolate or isolate=True finds it"
)


def run_trial(
    suite: Definition,
    case: Case,
    begin: Callable[[Step], None],
    lost: Mapping[Step, str] | None = None,
) -> dict[str, Row]:
    """Each variant's outcome. A failure is an outcome too.

    `begin` is called before each step. Those in `lost` are known to fail, and are not tried.
    """
    lost = lost or {}
    outcomes = {
        name: _rows.blank()
        | {"code_hash": code_hash(fn)}
        | ({"status": "error", "reason": lost[name]} if name in lost else {})
        for name, fn in suite.variants.items()
    }
    try:
        with _timer.exclusive(suite._device) as probe:
            _release_memory(suite._device)
            begin(INPUTS)
            _Trial(suite, case, probe, outcomes).run(begin, lost)
    except Exception as error:
        for outcome in outcomes.values():
            if not outcome["status"]:
                outcome.update(failure(error))
    finally:
        _release_memory(suite._device)
    # After a fault in one kernel every call fails in the same words, whoever makes it.
    if fault := _device.fault(suite._device):
        for outcome in outcomes.values():
            if fault in outcome["reason"]:
                outcome["reason"] = f"{_UNUSABLE} ({fault})"
    return outcomes


def profile_trial(
    suite: Definition, case: Case, names: list[str], begin: Callable[[Step], None]
) -> dict[str, Profile | str]:
    """Each variant's profile, or why it has none."""
    outcomes: dict[str, Profile | str] = {}
    arguments = None
    with _timer.exclusive(suite._device):
        for name in names:
            begin(name)
            try:
                arguments = arguments or Arguments(suite.inputs, case, suite._device)
                arguments.restore()
                outcomes[name] = profile(arguments.bind(suite.variants[name]), suite._device)
            except Exception as error:
                outcomes[name] = one_line(error)
        del arguments
        _release_memory(suite._device)
    return outcomes


class _Trial:
    def __init__(
        self, suite: Definition, case: Case, probe: Probe, outcomes: dict[str, Row]
    ) -> None:
        self._suite, self._case, self._probe, self._outcomes = suite, case, probe, outcomes
        self._arguments = Arguments(suite.inputs, case, suite._device)
        self._expected: _check.Leaves | None = None
        self._no_reference = f"the baseline {suite.baseline!r} failed"

    def run(self, begin: Callable[[Step], None], lost: Mapping[Step, str]) -> None:
        suite = self._suite
        begin(OWN)
        filler = _timer.resolve_filler(self._probe, suite._settings)
        floor_s = math.nan
        if suite._work is not None:
            work = suite._work(**self._case)
            floor_s = _roofline.floor_s(*work, device=suite._device, cache=suite._settings.cache)
        if REFERENCE in lost:
            self._no_reference = f"the reference failed: {lost[REFERENCE]}"
        elif suite._reference is not None:
            begin(REFERENCE)
            self._run_reference(suite._reference)

        names: dict[Series, str] = {}
        for name in sorted(suite.variants, key=lambda name: name != suite.baseline):
            if name in lost:
                continue
            begin(name)
            with self._failing(name):
                if series := self._prepare(name, filler):
                    names[series] = name
            self._arguments.restore()

        begin(OWN)
        timings = _timer.alternate(
            list(names),
            self._probe,
            suite._settings,
            between=lambda series: begin(names[series]),
            on_error=lambda series, error: self._outcomes[names[series]].update(failure(error)),
        )
        for series, timing in timings.items():
            outcome = self._outcomes[names[series]]
            outcome.update(_rows.timed(timing), status="ok", floor_s=floor_s)
            outcome["warnings"] += timing.warnings
            if self._expected is None:
                outcome.update(status="unchecked", reason=self._no_reference)

    def _run_reference(self, reference: Callable[..., Any]) -> None:
        try:
            self._expected = _check.snapshot(self._arguments.bind(reference)())
        except Exception as error:
            self._no_reference = f"the reference failed: {one_line(error)}"
        self._arguments.restore()
        _release_memory(self._suite._device)

    def _prepare(self, name: str, filler: str) -> Series | None:
        """The variant, checked and warm; or None if it is wrong."""
        suite, outcome = self._suite, self._outcomes[name]
        fn = self._arguments.bind(suite.variants[name])
        peak = _peak.Peak(suite._device)
        series = Series(fn, self._probe, wall=suite._metric == "wall")
        if name == suite.baseline and suite._reference is None:
            self._expected = _check.snapshot(series.first_output)
        elif not self._is_right(series.first_output, name):
            return None
        if self._arguments.restore():
            outcome["warnings"].append("It changes its inputs, so later calls see other data.")
        series.warm(filler, suite._settings.cache)

        # Checked again: what is timed may be another path, such as a graph captured meanwhile.
        self._arguments.restore()
        output, outcome["peak_bytes"] = peak.call(fn)
        return series if self._is_right(output, name) else None

    def _is_right(self, output: object, name: str) -> bool:
        if self._expected is None:
            return True
        outcome = self._outcomes[name]
        tolerance = math.inf if name in self._suite._inexact else self._suite._tolerance
        if callable(tolerance):
            tolerance = tolerance(**self._case)
        try:
            error, allowed = _check.worst_error(output, self._expected, tolerance)
        except _check.Mismatch as mismatch:
            outcome.update(status="wrong", reason=str(mismatch))
            return False
        outcome["error"] = max(error, outcome["error"]) if _units.known(outcome["error"]) else error
        if error > allowed:
            reason = f"its relative error is {error:.2g}, and {allowed:.2g} is allowed"
            outcome.update(status="wrong", reason=reason)
        return error <= allowed

    @contextlib.contextmanager
    def _failing(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._outcomes[name].update(failure(error))


def failure(error: Exception) -> Row:
    if isinstance(error, NotApplicable):
        return {"status": "skipped"}
    return {"status": "oom" if is_out_of_memory(error) else "error", "reason": one_line(error)}


def _release_memory(device: torch.device) -> None:
    """So that one case's leftovers neither starve the next, nor are collected while it is timed."""
    gc.collect()
    if device.type == "cuda":
        with contextlib.suppress(RuntimeError), _device.current(device):  # a variant broke the GPU
            torch.cuda.empty_cache()
