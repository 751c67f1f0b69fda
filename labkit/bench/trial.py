"""One case: build the inputs, check every variant, and time in turn those that are right."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping

import torch

from labkit import devices
from labkit.bench import peak_memory
from labkit.bench.check.arguments import Arguments
from labkit.bench.check.checker import Checker
from labkit.bench.check.recheck import Recheck
from labkit.bench.definition import INPUTS, OWN, REFERENCE, Definition, NotApplicable, Step
from labkit.bench.input_reset import InputReset
from labkit.bench.source.code_hash import code_hash, keeping_hashes
from labkit.bench.variants.search import Search, Tunings
from labkit.bench.variants.variant import Setting, as_stored, as_variant
from labkit.errors import FAILURES, is_out_of_memory, one_line
from labkit.profiles.capture import profile
from labkit.profiles.profile import Profile
from labkit.results import result_rows
from labkit.results.cases import Case
from labkit.results.result_rows import Row
from labkit.timing import roofline, timer
from labkit.timing.probe import Probe
from labkit.timing.result import Timing
from labkit.timing.series import Series

_UNUSABLE = (
    "something left the GPU unusable until Python restarts; --isolate or isolate=True finds it"
)
_UNDONE = (
    "Its setup changed an input or a setting of PyTorch's, and that was undone: return a copy."
)


def run_trial(
    suite: Definition,
    case: Case,
    begin: Callable[[Step], None],
    lost: Mapping[Step, str] | None = None,
    tunings: Tunings | None = None,
) -> dict[str, Row]:
    """Each variant's outcome. A failure is an outcome too.

    `begin` is called before each step. Those in `lost` are known to fail, and are not tried.
    The variants in `tunings` keep the settings that were found for this case before.
    """
    lost = lost or {}
    hashes = {name: code_hash(fn) for name, fn in suite.variants.items()}

    def measure(part: Definition, steps: Mapping[str, Step]) -> dict[str, Row]:
        def begin_step(step: Step) -> None:
            begin(steps.get(step, step) if isinstance(step, str) else step)

        return _outcomes(part, case, begin_step, lost)

    with keeping_hashes(suite._functions()):
        outcomes = Search(suite, measure, lost, tunings or {}).outcomes()
    return {name: outcomes[name] | {"code_hash": hashes[name]} for name in hashes}


def _outcomes(
    suite: Definition, case: Case, begin: Callable[[Step], None], lost: Mapping[Step, str]
) -> dict[str, Row]:
    """Of a suite whose variants have one setting each, or none."""
    outcomes = {
        name: result_rows.blank()
        | ({"status": "error", "reason": lost[name]} if name in lost else {})
        for name in suite.variants
    }
    try:
        with timer.exclusive(suite._device) as probe:
            _release_memory(suite._device)
            begin(INPUTS)
            _Trial(suite, case, probe, outcomes, begin).run(lost)
    except FAILURES as error:
        for outcome in outcomes.values():
            if not outcome["status"]:
                outcome.update(failure(error))
    finally:
        _release_memory(suite._device)
    # After a fault in one kernel every call fails in the same words, whoever makes it.
    if fault := devices.fault(suite._device):
        for outcome in outcomes.values():
            if fault in outcome["reason"]:
                outcome["reason"] = f"{_UNUSABLE} ({fault})"
    return outcomes


def profile_trial(
    suite: Definition, case: Case, settings: Mapping[str, Setting], begin: Callable[[Step], None]
) -> dict[str, Profile | str]:
    """The profile of each variant in `settings`, with that setting; or why it has none."""
    outcomes: dict[str, Profile | str] = {}
    arguments = None
    with timer.exclusive(suite._device), keeping_hashes(suite._functions()):
        for name, setting in settings.items():
            begin(name)
            try:
                arguments = arguments or Arguments(suite, case)
                outcomes[name] = _profile(suite, arguments, name, setting)
            except FAILURES as error:
                outcomes[name] = one_line(error)
        _close(arguments)
        del arguments
        _release_memory(suite._device)
    return outcomes


def _profile(suite: Definition, arguments: Arguments, name: str, setting: Setting) -> Profile:
    variant = as_variant(suite.variants[name])
    if variant.settings:
        variant = variant.only([*map(as_stored, variant.settings)].index(setting))
    arguments = arguments.prepared(variant)
    arguments.state.restore()
    return profile(arguments.bind(variant), suite._device)


class _Trial:
    def __init__(
        self,
        suite: Definition,
        case: Case,
        probe: Probe,
        outcomes: dict[str, Row],
        begin: Callable[[Step], None],
    ) -> None:
        self._suite, self._case, self._probe = suite, case, probe
        self._outcomes, self._begin = outcomes, begin
        self._checker = Checker(suite, case, begin)
        self._input_reset = InputReset(self._checker)

    def run(self, lost: Mapping[Step, str]) -> None:
        try:
            self._run(lost)
        finally:
            _close(self._checker.arguments)

    def _run(self, lost: Mapping[Step, str]) -> None:
        suite, checker = self._suite, self._checker
        self._begin(OWN)
        settings = checker.arguments.described()
        settings["tolerance"] = "default" if checker.tolerance is None else f"{checker.tolerance:g}"
        for outcome in self._outcomes.values():
            outcome["settings"] = settings
        filler = timer.resolve_filler(self._probe, suite._settings)
        work = self._work()
        if REFERENCE in lost:
            checker.no_reference = f"the reference failed: {lost[REFERENCE]}"
        elif suite._reference is not None and suite._check:
            checker.run_reference()
            _release_memory(suite._device)

        ready: dict[Series, str] = {}
        for name in sorted(suite.variants, key=lambda name: name != suite.baseline):
            if name not in lost:
                self._begin(name)
                with self._failing(name):
                    if series := self._prepare(name, filler):
                        ready[series] = name
        timings = self._time(ready)
        Recheck(checker, list(timings), self._fail).run()
        for name, outcome in self._outcomes.items():
            if not outcome["status"]:
                outcome.update(checker.outcome(name))
            if outcome["status"] in result_rows.TIMED:
                outcome.update(result_rows.timed(timings[name]), **work)
                outcome["warnings"] += timings[name].warnings

    def _work(self) -> Row:
        suite = self._suite
        if suite._work is None:
            return {}
        work = roofline.checked_work(suite._work(**self._case))
        counts = {"flops": work.flops, "moved_bytes": work.moved_bytes}
        if not roofline.has_ceilings(work):
            return counts
        ceilings = roofline.ceilings(work, suite._device, suite._settings.cache)
        return counts | {
            "floor_s": roofline.floor_s(work, ceilings),
            "ceilings": ceilings._asdict(),
        }

    def _prepare(self, name: str, filler: str) -> Series | None:
        """The variant, checked and warm; or None if it is wrong."""
        suite, checker = self._suite, self._checker
        peak = peak_memory.Peak(suite._device)  # before setup, which may capture a graph
        arguments = checker.arguments_of(name)
        if arguments.setup_changed_state:
            checker.warnings[name].append(_UNDONE)
        fn = arguments.bind(checker.variant(name))
        with checker.from_the_start(name):
            series = Series(fn, self._probe, wall=suite._metric == "wall")
        changes_state = arguments.state.is_changed()
        if not checker.accepts(name, series.first_output):
            return None
        series.first_output = None
        reset = self._input_reset.study(name, fn) if changes_state else None
        arguments.state.restore()
        series.warm(filler, suite._settings.cache, reset)

        # Checked again: what is timed may be another path, such as a graph captured meanwhile.
        with checker.from_the_start(name):
            output, self._outcomes[name]["peak_bytes"] = peak.call(fn)
        return series if checker.accepts(name, output) else None

    def _time(self, ready: dict[Series, str]) -> dict[str, Timing]:
        def begin_turn(series: Series) -> None:
            self._begin(ready[series])
            self._input_reset.begin(ready[series])

        self._begin(OWN)
        self._checker.arguments.state.restore()
        timings = timer.alternate(
            list(ready),
            self._probe,
            self._suite._settings,
            between=begin_turn,
            on_error=lambda series, error: self._fail(ready[series], error),
        )
        if self._input_reset.were_kept_apart(ready.values()):
            return {ready[series]: timing for series, timing in timings.items()}
        return self._time({series: ready[series] for series in timings})

    def _fail(self, name: str, error: BaseException) -> None:
        self._outcomes[name].update(failure(error))

    @contextlib.contextmanager
    def _failing(self, name: str) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            self._fail(name, error)


def failure(error: BaseException) -> Row:
    if isinstance(error, NotApplicable):
        return {"status": "skipped"}
    return {"status": "oom" if is_out_of_memory(error) else "error", "reason": one_line(error)}


def _close(arguments: Arguments | None) -> None:
    if arguments is not None:
        with contextlib.suppress(RuntimeError):  # a variant broke the GPU
            arguments.close()


def _release_memory(device: torch.device) -> None:
    """So that one case's leftovers neither starve the next, nor are collected while it is timed."""
    gc.collect()
    if device.type == "cuda":
        with contextlib.suppress(RuntimeError), devices.current(device):  # a variant broke the GPU
            torch.cuda.empty_cache()
