"""One case's checks: before timing, after it, and on data that the variants have not seen."""

import contextlib
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from labkit import _device, _units
from labkit._errors import FAILURES, is_out_of_memory, one_line
from labkit.bench._definition import INPUTS, REFERENCE, Definition, Step
from labkit.bench.check import _fresh
from labkit.bench.check._arguments import Arguments, seeded
from labkit.bench.check._judge import Finding, Noise, Traits, judge, judge_by, noise_of
from labkit.bench.check._poison import poisoned
from labkit.bench.check._product import Product, product_of
from labkit.results._cases import Case
from labkit.results._rows import Row

_CALL_SEED = 2**10  # not that of any inputs, or a call's noise would equal its arguments
_OFF = "the suite has check=False"
_UNREPEATABLE = "the reference does not give the same twice from one seed: pass a check function"
_SAME_BUFFERS = "with fresh data in the same buffers"
# A call that takes this much longer on new data than on the same data again keeps its results.
_CACHE_RATIO, _CACHE_LEAST_S, _CACHE_TRIALS = 4, 50e-6, 5


class _Expected:
    """What the reference gives for some arguments, as they are now."""

    def __init__(
        self, product: Product, arguments: Arguments, again: Callable[[], Product]
    ) -> None:
        self.product, self._arguments, self._again = product, arguments, again
        state = arguments.state
        changed = set(state.changed_memories())
        self._unchanged = [memory for memory in state.memories.values() if memory not in changed]
        self.traits = Traits(functools.cache(self._noise), functools.cache(self._reads))

    def _noise(self) -> Mapping[str, Noise]:
        rounded = _fresh.rounded(self._unchanged)
        with contextlib.suppress(*FAILURES):
            if not judge(self._again(), self.product, None).wrong:  # or it is random, and no noise
                with self._arguments.loaded(rounded):
                    return noise_of(self._again(), self.product)
        return {}

    def _reads(self, name: str) -> bool:
        state = self._arguments.state
        tensor = state.leaves[name].tensor
        if tensor is None or (memory := state.memory_of(tensor)) is None:
            return True
        for byte in {0, _fresh.harmless_byte(memory)}:  # it may have held either already
            filled = {memory: torch.full_like(memory.wanted, byte)}
            try:
                with self._arguments.loaded(filled):
                    if judge(self._again(), self.product, None).wrong:
                        return True
            except FAILURES:
                return True
        return False


class Checker:
    """`begin` is told whose code is about to run."""

    def __init__(self, suite: Definition, case: Case, begin: Callable[[Step], None]) -> None:
        self._suite, self._case, self._begin = suite, case, begin
        self.arguments = Arguments(suite, case)
        self._source: Step = suite.baseline if suite._reference is None else REFERENCE
        self._expected: _Expected | None = None
        self.no_reference = f"the baseline {suite.baseline!r} failed" if suite._check else _OFF
        self._repeats: bool | None = None
        self._findings: dict[str, list[Finding]] = defaultdict(list)
        self._warnings: dict[str, list[str]] = defaultdict(list)
        self._took_s = math.nan  # the latest call
        tolerance = suite._tolerance
        self.tolerance = tolerance(**case) if callable(tolerance) else tolerance

    @contextlib.contextmanager
    def from_the_start(self) -> Iterator[None]:
        """For a call whose output goes to `accepts`."""
        self.arguments.state.restore()
        with seeded(_CALL_SEED, self._suite._device):
            yield

    def run_reference(self) -> None:
        try:
            self._expected = self._expect(self.arguments)
            self.arguments.state.note_results()
        except FAILURES as error:
            self.no_reference = f"the reference failed: {one_line(error)}"

    def accepts(self, name: str, output: object) -> bool:
        if name == self._source and self._suite._check and self._repeats is None:
            again = functools.partial(self._call, name, self.arguments)
            product = self._product(output, self.arguments)
            self._expected = _Expected(product, self.arguments, again)
            self.arguments.state.note_results()
            self._test_repeating()  # now: if it strays later, it is wrong and not random
            return self._expected is None or self._judge(name, product, self._expected)
        if self._expected is None:
            return True
        return self._judge(name, self._product(output, self.arguments), self._expected)

    def check_again(self, names: list[str], fail: Callable[[str, BaseException], None]) -> None:
        """After timing: on the data that was timed, and then on other data."""
        if (old := self._expected) is None:
            return
        seen_s, unseen_s = dict[str, float](), dict[str, float]()

        def each(check: Callable[[str], object]) -> None:
            for name in [name for name in names if not self._wrong(name)]:
                try:
                    check(name)
                except FAILURES as error:
                    if is_out_of_memory(error):  # perhaps only because of the check's own copies
                        self._warnings[name].append("There was no memory to check it again.")
                    else:
                        fail(name, error)
                    names.remove(name)

        def on_timed_data(name: str) -> None:
            product, seen_s[name] = self._call(name, self.arguments), self._took_s
            self._judge(name, product, old, "after timing")

        each(on_timed_data)
        if isinstance(self._source, str) and self._wrong(self._source):
            self._expected, self.no_reference = None, f"the baseline {self._source!r} is wrong"
        if self._expected is None:
            return
        with self._fresh_case(names) as (other, new):
            is_new = new is not None and bool(judge(new.product, old.product, 0.0).wrong)
            in_place = self._in_same_buffers(other, new if is_new else None, unseen_s)
            with in_place as check:
                each(check)
            if other is not None and new is not None and is_new:
                each(lambda name: self._judge(name, self._call(name, other), new, "on fresh data"))
            each(lambda name: self._look_for_a_cache(name, seen_s[name], unseen_s.get(name, 0)))

    def outcome(self, name: str) -> Row:
        findings = self._findings[name]
        errors = [each.error for each in findings if not math.isnan(each.error)]
        row = {"error": max(errors, default=math.nan), "warnings": self._warnings[name]}
        if wrong := self._wrong(name):
            return row | {"status": "wrong", "reason": wrong}
        reason = next((each.unchecked for each in findings if each.unchecked), "")
        if self._expected is None:
            reason = self.no_reference
        elif all(each.unproven for each in findings):
            reason = reason or findings[0].unproven
        elif self._suite._backward and not any(
            part.is_gradient for part in self._expected.product.changes.values()
        ):
            reason = reason or "the reference gives no gradient: its output does not require one"
        if reason:
            return row | {"status": "unchecked", "reason": reason, "error": math.nan}
        return row | {"status": "ok"}

    @contextlib.contextmanager
    def _fresh_case(self, names: list[str]) -> Iterator[tuple[Arguments | None, _Expected | None]]:
        """The arguments from another seed, and what the reference gives for them."""
        other = expected = None
        self.arguments.state.restore()
        try:
            self._begin(INPUTS)
            with poisoned(self._suite._device):  # for buffers that `inputs` leaves empty
                other = Arguments(self._suite, self._case, after=self.arguments)
            expected = self._expect(other)
            other.state.note_results()
        except FAILURES as error:
            for name in names:
                self._warnings[name].append(f"No fresh inputs could be checked: {one_line(error)}")
        try:
            yield other, expected
        finally:
            if other is not None:
                other.close()

    @contextlib.contextmanager
    def _in_same_buffers(
        self, other: Arguments | None, new: _Expected | None, took_s: dict[str, float]
    ) -> Iterator[Callable[[str], None]]:
        """Puts other data in the timed buffers, and gives the check of a variant there."""
        arguments, hidden = self.arguments, self.arguments.hidden()
        copies = _fresh.copied(arguments, other) if other is not None and new is not None else None
        if new is not None and copies is not None and not hidden:

            def strictly(name: str) -> None:
                product, took_s[name] = self._call(name, arguments), self._took_s
                self._judge(name, product, new, _SAME_BUFFERS)

            with arguments.loaded(copies):
                yield strictly
            return

        # `inputs` gave the same data again, or holds some where it cannot be replaced. So the data
        # is altered instead. An argument that was derived from another no longer matches it, and a
        # right variant may then differ from the reference. It is wrong only if it ignores the data.
        contents, here = _fresh.altered(arguments.data()), None
        with arguments.loaded(contents):
            with contextlib.suppress(*FAILURES):
                here = self._expect(arguments).product if contents else None

            def leniently(name: str) -> None:
                with contextlib.suppress(*FAILURES):  # altered data need not be valid
                    if here is not None:
                        product, took_s[name] = self._call(name, arguments), self._took_s
                        self._look_for_stale_data(name, product, here, has_twin=new is None)

            yield leniently

    def _look_for_stale_data(self, name: str, got: Product, want: Product, has_twin: bool) -> None:
        """With a twin, `inputs` builds the same again, and the altered data fits there too."""
        assert self._expected is not None
        is_stale = self._agrees(name, got, self._expected.product)
        is_off = not self._agrees(name, got, want)
        if is_stale and is_off:
            reason = f"{_SAME_BUFFERS}, it gives its old result"
            hidden = [
                f"{reason}: {node.name} may hold a copy of the data"
                for node in self.arguments.hidden()
            ]
            self._findings[name].append(Finding(unchecked=hidden[0]) if hidden else Finding(reason))
        elif has_twin and (is_off or (is_stale and name == self._source)):
            twin = Arguments(self._suite, self._case, after=self.arguments)
            with contextlib.closing(twin):
                if (copies := _fresh.copied(twin, self.arguments)) is None:
                    return
                with twin.loaded(copies):
                    if not self._agrees(name, got, self._call(name, twin)):
                        reason = f"{_SAME_BUFFERS}, it gives another result than in new ones"
                        self._findings[name].append(Finding(reason))

    def _look_for_a_cache(self, name: str, seen_s: float, unseen_s: float) -> None:
        """A cache that looks at contents or versions gives right results, and a false time."""

        def is_suspect(seen_s: float, unseen_s: float) -> bool:
            return unseen_s > _CACHE_RATIO * seen_s + _CACHE_LEAST_S

        seen, unseen, arguments = list[float](), list[float](), self.arguments
        while is_suspect(min(seen, default=seen_s), min(unseen, default=unseen_s)):
            if len(seen) == _CACHE_TRIALS:
                ratio = _units.times(min(unseen) / min(seen))
                reason = (
                    f"it is {ratio} as fast on data that it has seen, and is timed on such data"
                )
                self._findings[name].append(Finding(unchecked=reason))
                return
            try:
                with arguments.loaded(_fresh.altered(arguments.data(), 2 + len(seen))):
                    for times_s in (unseen, seen):
                        self._call(name, arguments)
                        times_s.append(self._took_s)
            except FAILURES:  # altered data need not be valid
                return

    def _expect(self, arguments: Arguments) -> _Expected:
        again = functools.partial(self._call, self._source, arguments)
        return _Expected(again(), arguments, again)

    def _test_repeating(self) -> None:
        if self._repeats is None and self._expected is not None:
            self._repeats = True
            if not callable(self._suite._check):
                again = self._call(self._source, self.arguments)
                self._repeats = not judge(again, self._expected.product, self.tolerance).wrong
            if not self._repeats:
                self._expected, self.no_reference = None, _UNREPEATABLE

    def _call(self, step: Step, arguments: Arguments) -> Product:
        suite = self._suite
        fn = suite.variants[step] if isinstance(step, str) else suite._reference
        assert fn is not None
        self._begin(step)
        arguments.state.restore()
        call, likely = arguments.bind(fn), self._expected.product.outputs if self._expected else {}
        sizes = [part.value.nbytes for part in likely.values() if type(part.value) is Tensor]
        with seeded(_CALL_SEED, suite._device), poisoned(suite._device, sizes):
            start_s = time.perf_counter()
            output = call()
            _device.synchronize_gpus()
            self._took_s = time.perf_counter() - start_s
        return self._product(output, arguments)

    def _product(self, output: object, arguments: Arguments) -> Product:
        _device.synchronize_gpus()  # it may have left work on another stream
        with torch.no_grad():
            return product_of(output, arguments, whole=callable(self._suite._check))

    def _judge(self, name: str, product: Product, expected: _Expected, when: str = "") -> bool:
        finding = self._finding(name, product, expected.product, expected.traits)
        if finding.wrong:
            if not when:
                self._test_repeating()
            self._begin(name)
            if self._expected is None:
                return True
            finding = finding._replace(wrong=f"{when}, {finding.wrong}".removeprefix(", "))
        self._findings[name].append(finding)
        return not finding.wrong

    def _agrees(self, name: str, got: Product, want: Product) -> bool:
        return not self._finding(name, got, want).wrong

    def _finding(
        self, name: str, got: Product, want: Product, traits: Traits | None = None
    ) -> Finding:
        if callable(self._suite._check):
            return judge_by(self._suite._check, got, want, traits)
        return judge(
            got, want, math.inf if name in self._suite._inexact else self.tolerance, traits
        )

    def _wrong(self, name: str) -> str:
        return next((each.wrong for each in self._findings[name] if each.wrong), "")
