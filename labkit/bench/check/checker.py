"""Calls one case's variants from a clean start, judges them, and keeps what it finds."""

import contextlib
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from labkit import devices
from labkit.bench.check.arguments import Arguments, seeded
from labkit.bench.check.expected import Expected
from labkit.bench.check.judge import Finding, ReferenceTraits, judge, judge_by
from labkit.bench.check.outputs import CallResult, capture_result
from labkit.bench.check.poison import poisoned
from labkit.bench.definition import REFERENCE, Definition, Step
from labkit.bench.variants.variant import Variant, as_variant
from labkit.errors import FAILURES, one_line
from labkit.results.cases import Case
from labkit.results.result_rows import Row

_CALL_SEED = 2**10  # not that of any inputs, or a call's noise would equal its arguments
_OFF = "the suite has check=False"
_UNREPEATABLE = "the reference does not give the same twice from one seed: pass a check function"


class Checker:
    """`begin` is told whose code is about to run."""

    def __init__(self, suite: Definition, case: Case, begin: Callable[[Step], None]) -> None:
        self.suite, self.case, self.begin = suite, case, begin
        self.arguments = Arguments(suite, case)
        self.source: Step = suite.baseline if suite._reference is None else REFERENCE
        self.expected: Expected | None = None
        self.no_reference = f"the baseline {suite.baseline!r} failed" if suite._check else _OFF
        self._repeats: bool | None = None
        self.findings: dict[str, list[Finding]] = defaultdict(list)
        self.warnings: dict[str, list[str]] = defaultdict(list)
        self.took_s = math.nan  # the latest call
        tolerance = suite._tolerance
        self.tolerance = tolerance(**case) if callable(tolerance) else tolerance

    def variant(self, step: Step) -> Variant:
        fn = self.suite.variants[step] if isinstance(step, str) else self.suite._reference
        assert fn is not None
        return as_variant(fn)

    def arguments_of(self, name: str) -> Arguments:
        return self.arguments.prepared(self.variant(name))

    @contextlib.contextmanager
    def from_the_start(self, name: str) -> Iterator[None]:
        """For a call whose output goes to `accepts`."""
        self.arguments_of(name).state.restore()
        with seeded(_CALL_SEED, self.suite._device):
            yield

    def run_reference(self) -> None:
        try:
            self.expected = self.expect(self.arguments)
            self.arguments.state.note_results()
        except FAILURES as error:
            self.no_reference = f"the reference failed: {one_line(error)}"

    def accepts(self, name: str, output: object) -> bool:
        if name == self.source and self.suite._check and self._repeats is None:
            again = functools.partial(self._call_source, self.arguments)
            result = self._capture(output, self.arguments_of(name))
            self.expected = Expected(result, self.arguments, again)
            self.arguments.state.note_results()
            self._test_repeating()  # now: if it strays later, it is wrong and not random
            return self.expected is None or self.judge(name, result, self.expected)
        if self.expected is None:
            return True
        return self.judge(name, self._capture(output, self.arguments_of(name)), self.expected)

    def outcome(self, name: str) -> Row:
        findings = self.findings[name]
        errors = [each.error for each in findings if not math.isnan(each.error)]
        row = {"error": max(errors, default=math.nan), "warnings": self.warnings[name]}
        if wrong := self.why_wrong(name):
            return row | {"status": "wrong", "reason": wrong}
        reason = next((each.unchecked for each in findings if each.unchecked), "")
        if self.expected is None:
            reason = self.no_reference
        elif all(each.unproven for each in findings):
            reason = reason or findings[0].unproven
        elif self.suite._backward and not any(
            part.is_gradient for part in self.expected.result.changes.values()
        ):
            reason = reason or "the reference gives no gradient: its output does not require one"
        if reason:
            return row | {"status": "unchecked", "reason": reason, "error": math.nan}
        return row | {"status": "ok"}

    def expect(self, arguments: Arguments) -> Expected:
        again = functools.partial(self._call_source, arguments)
        return Expected(again(), arguments, again)

    def _call_source(self, arguments: Arguments) -> CallResult:
        """A baseline with a setup is a reference only for the data that its setup has seen."""
        return self.call(self.source, arguments, anew=arguments.is_loaded)

    def _test_repeating(self) -> None:
        if self._repeats is None and self.expected is not None:
            self._repeats = True
            if not callable(self.suite._check):
                again = self.call(self.source, self.arguments)
                self._repeats = not judge(again, self.expected.result, self.tolerance).wrong
            if not self._repeats:
                self.expected, self.no_reference = None, _UNREPEATABLE

    def call(self, step: Step, arguments: Arguments, *, anew: bool = False) -> CallResult:
        suite, variant = self.suite, self.variant(step)
        self.begin(step)
        arguments = arguments.prepared(variant, anew=anew)
        arguments.state.restore()
        call = arguments.bind(variant)
        likely = self.expected.result.outputs if self.expected else {}
        sizes = [part.value.nbytes for part in likely.values() if type(part.value) is Tensor]
        with seeded(_CALL_SEED, suite._device), poisoned(suite._device, sizes):
            start_s = time.perf_counter()
            output = call()
            devices.synchronize_gpus()
            self.took_s = time.perf_counter() - start_s
        return self._capture(output, arguments)

    def _capture(self, output: object, arguments: Arguments) -> CallResult:
        devices.synchronize_gpus()  # it may have left work on another stream
        with torch.no_grad():
            return capture_result(output, arguments, whole=callable(self.suite._check))

    def judge(self, name: str, result: CallResult, expected: Expected, when: str = "") -> bool:
        finding = self._finding(name, result, expected.result, expected.traits)
        if finding.wrong:
            if not when:
                self._test_repeating()
            self.begin(name)
            if self.expected is None:
                return True
            finding = finding._replace(wrong=f"{when}, {finding.wrong}".removeprefix(", "))
        self.findings[name].append(finding)
        return not finding.wrong

    def agrees(
        self, name: str, got: CallResult, want: CallResult, traits: ReferenceTraits | None = None
    ) -> bool:
        return not self._finding(name, got, want, traits).wrong

    def _finding(
        self, name: str, got: CallResult, want: CallResult, traits: ReferenceTraits | None = None
    ) -> Finding:
        if callable(self.suite._check):
            return judge_by(self.suite._check, got, want, traits)
        return judge(got, want, math.inf if name in self.suite._inexact else self.tolerance, traits)

    def why_wrong(self, name: str) -> str:
        return next((each.wrong for each in self.findings[name] if each.wrong), "")
