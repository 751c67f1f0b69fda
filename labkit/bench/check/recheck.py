"""The checks after timing: on the data that was timed, and then on data that is new."""

import contextlib
from collections.abc import Callable, Iterator

from labkit import units
from labkit.bench.check import fresh_data
from labkit.bench.check.after_setup import AfterSetup
from labkit.bench.check.arguments import Arguments
from labkit.bench.check.checker import Checker
from labkit.bench.check.expected import Expected
from labkit.bench.check.judge import Finding, judge
from labkit.bench.check.outputs import CallResult
from labkit.bench.check.poison import poisoned
from labkit.bench.definition import INPUTS
from labkit.errors import FAILURES, is_out_of_memory, one_line

_SAME_BUFFERS = "with fresh data in the same buffers"
# A call that takes this much longer on new data than on the same data again keeps its results.
_CACHE_RATIO, _CACHE_LEAST_S, _CACHE_TRIALS = 4, 50e-6, 5


class Recheck:
    def __init__(
        self, checker: Checker, names: list[str], fail: Callable[[str, BaseException], None]
    ) -> None:
        self._checker, self._arguments = checker, checker.arguments
        self._names, self._fail = list(names), fail
        self._seen_s: dict[str, float] = {}
        self._unseen_s: dict[str, float] = {}
        self._after_setup: AfterSetup | None = None

    def run(self) -> None:
        checker = self._checker
        if (old := checker.expected) is None:
            return
        self._each(
            lambda name: checker.judge(name, self._call(name, self._seen_s), old, "after timing")
        )
        if isinstance(checker.source, str) and checker.why_wrong(checker.source):
            checker.expected = None
            checker.no_reference = f"the baseline {checker.source!r} is wrong"
            return
        self._arguments.state.restore()
        with contextlib.ExitStack() as stack:
            try:
                other = stack.enter_context(self._other_arguments())
                new = checker.expect(other)
                other.state.note_results()
            except FAILURES as error:
                warning = f"No fresh inputs could be checked: {one_line(error)}"
                self._each(lambda name: checker.warnings[name].append(warning))
                self._on_altered_data(old.result, has_twin=False)
                self._on_data_after_setup(old.result, {})
            else:
                self._on_fresh_data(old.result, other, new)
        self._each(self._look_for_a_cache)

    def _on_fresh_data(self, old: CallResult, other: Arguments, new: Expected) -> None:
        checker, arguments = self._checker, self._arguments
        is_new = bool(judge(new.result, old, 0.0).wrong)
        copies = fresh_data.copied(arguments, other) if is_new and not arguments.hidden() else None
        if copies is None:
            self._on_altered_data(old, has_twin=not is_new)
        else:
            with arguments.loaded(copies):
                self._each(
                    lambda name: checker.judge(
                        name, self._call(name, self._unseen_s), new, _SAME_BUFFERS
                    ),
                    self._among(has_setup=False),
                )
        # Before any setup meets the other arguments.
        self._on_data_after_setup(old, copies or {})

        def check_in_other_buffers(name: str) -> None:
            result = checker.call(name, other)
            if arguments.is_all_integers():
                self._unseen_s.setdefault(name, checker.took_s)
            checker.judge(name, result, new, "on fresh data")

        self._each(check_in_other_buffers)

    def _on_data_after_setup(self, old: CallResult, copies: fresh_data.Contents) -> None:
        def check(name: str) -> None:
            self._after_setup = self._after_setup or AfterSetup(self._checker, old, copies)
            self._unseen_s[name] = self._after_setup.check(name)

        self._each(check, self._among(has_setup=True))

    def _on_altered_data(self, old: CallResult, *, has_twin: bool) -> None:
        """For `inputs` that give the same data again, or hold some where it cannot be replaced.

        An argument that was derived from another no longer matches it, and a right variant may then
        differ from the reference. So it is wrong only if it ignores the data, or gives another
        result on a twin: new arguments with the same contents.
        """
        checker, arguments = self._checker, self._arguments

        def check(name: str, want: CallResult) -> None:
            got = self._call(name, self._unseen_s)
            is_stale, is_off = checker.agrees(name, got, old), not checker.agrees(name, got, want)
            if is_stale and is_off:
                reason = f"{_SAME_BUFFERS}, it gives its old result"
                if hidden := arguments.hidden():
                    finding = Finding(unchecked=f"{reason}: {hidden[0].name} may hold a copy of it")
                else:
                    finding = Finding(reason)
                checker.findings[name].append(finding)
            elif has_twin and (is_off or (is_stale and name == checker.source)):
                self._on_a_twin(name, got)

        names = self._among(has_setup=False)
        if names and (contents := fresh_data.altered(arguments.data(), checker.suite._fresh_seed)):
            with arguments.loaded(contents), contextlib.suppress(*FAILURES):  # it may be invalid
                want = checker.expect(arguments).result
                self._each(lambda name: check(name, want), names, may_raise=True)

    def _on_a_twin(self, name: str, got: CallResult) -> None:
        checker = self._checker
        with self._other_arguments() as twin:
            if (copies := fresh_data.copied(twin, self._arguments)) is None:
                return
            with twin.loaded(copies):
                if not checker.agrees(name, got, checker.call(name, twin)):
                    reason = f"{_SAME_BUFFERS}, it gives another result than in new ones"
                    checker.findings[name].append(Finding(reason))

    def _look_for_a_cache(self, name: str) -> None:
        """A cache that looks at contents or versions gives right results, and a false time."""
        checker = self._checker
        seen_s, unseen_s = self._seen_s[name], self._unseen_s.get(name, 0.0)
        trials: list[list[float]] = []
        kept: list[Arguments] = []  # or the next ones would get their addresses
        while unseen_s > _CACHE_RATIO * seen_s + _CACHE_LEAST_S:
            if len(trials) == _CACHE_TRIALS:
                ratio = units.times(unseen_s / seen_s)
                reason = f"it is {ratio} as fast on data that it has seen, and is timed on that"
                checker.findings[name].append(Finding(unchecked=reason))
                return
            trials.append([])
            try:
                with self._unseen(name, checker.suite._fresh_seed + len(trials)) as arguments:
                    kept.append(arguments)
                    for _ in range(2):
                        checker.call(name, arguments)
                        trials[-1].append(checker.took_s)
            except FAILURES:  # altered data need not be valid
                return
            # A setup may keep the answer for the data that it saw, and for no other.
            if name in self._among(has_setup=True):
                checker.call(name, self._arguments)
                trials[-1][1] = min(trials[-1][1], checker.took_s)
            unseen_s, seen_s = map(min, zip(*trials, strict=True))

    @contextlib.contextmanager
    def _unseen(self, name: str, seed: int) -> Iterator[Arguments]:
        """Altered data; or other buffers, where all is integers and cannot be altered."""
        if self._arguments.is_all_integers():
            with self._other_arguments() as other:
                yield other
        else:
            with (
                self._arguments.loaded(fresh_data.altered(self._arguments.data(), seed)),
                self._after_setup.handed_on(name)
                if self._after_setup
                else contextlib.nullcontext(),
            ):
                yield self._arguments

    def _other_arguments(self) -> contextlib.closing[Arguments]:
        checker = self._checker
        checker.begin(INPUTS)
        with poisoned(checker.suite._device):  # for buffers that `inputs` leaves empty
            return contextlib.closing(Arguments(checker.suite, checker.case, after=self._arguments))

    def _call(self, name: str, times_s: dict[str, float]) -> CallResult:
        result = self._checker.call(name, self._arguments)
        times_s[name] = self._checker.took_s
        return result

    def _among(self, *, has_setup: bool) -> list[str]:
        return [n for n in self._names if (self._checker.variant(n).setup is not None) == has_setup]

    def _each(
        self,
        check: Callable[[str], object],
        among: list[str] | None = None,
        *,
        may_raise: bool = False,
    ) -> None:
        names = self._names if among is None else among
        for name in [name for name in names if not self._checker.why_wrong(name)]:
            try:
                check(name)
            except FAILURES as error:
                if may_raise:
                    continue
                if is_out_of_memory(error):  # perhaps only because of the check's own copies
                    self._checker.warnings[name].append("There was no memory to check it again.")
                else:
                    self._fail(name, error)
                self._names.remove(name)
