"""Measure an optimization plan on a suite, and judge each of its targets."""

import copy
import functools
import inspect
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from labkit import units
from labkit.bench.studies.plan_file import Bound, Phase, Plan
from labkit.bench.suite import Suite
from labkit.bench.variants.variant import Variant, VariantLike, as_variant
from labkit.errors import InputError, one_line, require_choice
from labkit.results import formatting
from labkit.results.cases import Case, case_id, label, parse
from labkit.results.compare.verdict import has_check_off, judge
from labkit.results.result_rows import Row
from labkit.results.store.store import StoreLike
from labkit.timing.intervals import interval

_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.fmean,
    "max": max,
    "std": statistics.stdev,
}
# A maximum or a deviation has no value within one round, so their intervals come from blocks.
_BLOCKS, _LEAST_BLOCK_ROUNDS = 8, 3
_OF_RESULTS = ("error", "peak_bytes")  # figures that any suite has: the worst over its cases
_BLANK: Row = {
    "section": "", "name": "", "about": "", "time_s": math.nan, "speedup": math.nan,
    "speedup_beside": math.nan, "against": "", "value": math.nan, "low": math.nan, "high": math.nan,
    "against_s": math.nan, "target": "", "verdict": "", "reason": "",
}  # fmt: skip


class _Line(NamedTuple):
    section: str
    name: str
    about: str
    variant: str
    against: "_Line | None" = None
    time_saved: float | None = None
    case: str = ""  # the id of the one case that it is measured on, if not on all of the suite's


class _Saving(NamedTuple):
    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


class Scorecard:
    """Making one checks the plan against the suite, and measures nothing."""

    def __init__(self, plan: Plan, suite: Suite) -> None:
        self.plan, self._suite = plan, suite
        self._variants: dict[str, VariantLike] = {}
        self._by_techniques: dict[frozenset[str], str] = {}  # the baseline, and each phase
        self._own_cases: dict[str, Case] = {}
        try:
            self._lines = self._lines_of_plan()
            for name in plan.bounds:
                require_choice("a figure in [overall]", name, [*suite._figures, *_OF_RESULTS])
        except InputError as error:
            raise InputError(f"{plan.path} does not suit the suite {suite.name}: {error}") from None

    def run(self, store: StoreLike = None) -> pd.DataFrame:
        """A row for each line and each target. `attrs` say what it ran on."""
        suite, results = copy.copy(self._suite), []
        suite.name, suite.baseline = f"{suite.name} scorecard", self._lines[0].variant
        suite._recipe = None  # its file would not give these variants
        for key, case in self._cases.items():
            wanted = {key} if key in self._own_cases else {key, ""}
            lines = [x for x in self._lines if x.case in wanted or x.section == "baseline"]
            used = {each.variant for line in lines for each in (line, line.against or line)}
            suite.variants = {name: fn for name, fn in self._variants.items() if name in used}
            suite.cases = [case]
            results.append(suite.run(store=store))
        return self.judged(pd.concat(results, ignore_index=True))

    def judged(self, results: pd.DataFrame) -> pd.DataFrame:
        by_case: dict[str, dict[str, list[Row]]] = {}
        for row in results.to_dict("records"):
            for key in {row["case"]} if row["case"] in self._own_cases else {row["case"], ""}:
                by_case.setdefault(key, {}).setdefault(row["variant"], []).append(row)
        rows = by_case[""]
        judged = [
            *(self._judge_line(line, by_case[line.case]) for line in self._lines),
            *self._judge_overall(rows),
        ]
        table = pd.DataFrame([_BLANK | row for row in judged])
        first = rows[self._lines[0].variant][0]
        table.attrs = {
            "title": self.plan.title,
            "conditions": formatting.conditions(first),
            "note": first["note"],
            "warnings": formatting.remarks(
                [row | {"reason": ""} for row in results.to_dict("records")]
            ),
            "cases": [row["params"] for row in rows[self._lines[0].variant]],
        }
        return table

    @property
    def _cases(self) -> dict[str, Case]:
        return {case_id(case): case for case in self._suite.cases} | self._own_cases

    def _lines_of_plan(self) -> list[_Line]:
        plan, name = self.plan, self.plan.baseline or self._suite.baseline
        lines = [baseline := _Line("baseline", name, "", self._named(name))]
        if plan.beside is not None:
            lines.append(_Line("baseline", plan.beside, "", self._named(plan.beside), baseline))
        before, on = baseline, set[str]()
        self._by_techniques[frozenset()] = baseline.variant
        for phase in plan.phases:
            if phase.skip:
                lines.append(_Line("phase", phase.name, phase.skip, "", None, phase.time_saved))
                continue
            on |= set(phase.techniques)
            for technique in phase.techniques:
                if missing := sorted(plan.techniques[technique].needs - on):
                    raise InputError(f"{phase.name} has {technique}, which needs {missing[0]}")
            variant = self._named(phase.variant) if phase.variant else self._with(on)
            about, case = ", ".join(phase.techniques), self._own_case(phase.case)
            lines.append(_Line("phase", phase.name, about, variant, before, phase.time_saved, case))
            if phase.techniques:
                self._by_techniques[frozenset(on)] = variant
            before = before if case else lines[-1]
            if phase.name == plan.after:
                self._overall, self._overall_switches = before, self._switches(on)
        measured = [phase for phase in plan.phases if not phase.skip]
        lines += [self._ablation(phase) for phase in measured if plan.ablation]
        return lines + self._lines_alone(baseline, measured)

    def _ablation(self, phase: Phase) -> _Line:
        """The finished work, against itself without this phase."""
        plan, name = self.plan, f"{phase.name}, switched off"
        off = plan.switched_off(phase)
        kept = [each for each in phase.techniques if each not in off]
        about = "without " + ", ".join(each for each in plan.techniques if each in off)
        if not off:
            about = "other phases need all of it" if kept else "it names no techniques"
            return _Line("ablation", name, about, "", None, phase.time_saved)
        if kept:
            about += f" (still with {', '.join(kept)})"
        finished, without = (
            self._by_techniques.get(frozenset(on)) or self._with(on)
            for on in (plan.finished, plan.finished - off)
        )
        against, case = _Line("", "itself without them", "", without), self._own_case(phase.case)
        return _Line("ablation", name, about, finished, against, phase.time_saved, case)

    def _lines_alone(self, baseline: _Line, phases: list[Phase]) -> list[_Line]:
        """Each technique on top of what it needs, on the case of any phase that judges it."""
        plan, lines, usual = self.plan, [], self._alone_case()
        cases = {
            name: self._own_case(phase.case)
            for phase in phases
            for name in (*phase.techniques, *phase.switch_off)
            if phase.case
        }
        for name, (about, needs, given) in plan.techniques.items():
            against = baseline
            if needs:
                needed = " + ".join(other for other in plan.techniques if other in needs)
                against = _Line("", needed, "", self._with(set(needs)))
            variant = self._named(given) if given else self._with({name, *needs})
            lines.append(
                _Line("technique", name, about, variant, against, None, cases.get(name, usual))
            )
        return lines

    def _alone_case(self) -> str:
        if not self.plan.alone_case:
            return ""
        case = parse(self.plan.alone_case, self._suite.cases[0])
        # A quick run has other cases, and few of them.
        return case_id(case) if case in self._suite.cases else ""

    def _own_case(self, text: str) -> str:
        if not text:
            return ""
        case = parse(text, self._suite.cases[0])
        if case in self._suite.cases:
            raise InputError(f"a phase's own case is {label(case)}, which the suite has already")
        self._own_cases[case_id(case)] = case
        return case_id(case)

    def _named(self, variant: str) -> str:
        require_choice("a variant", variant, self._suite.variants)
        self._variants[variant] = self._suite.variants[variant]
        return variant

    def _with(self, on: set[str]) -> str:
        """The variant that has these techniques, and no others."""
        name = " + ".join(technique for technique in self.plan.techniques if technique in on)
        if len(on) == 1 and (given := self.plan.techniques[name].variant):
            return self._named(given)
        if self.plan.candidate is None:
            if name not in self._suite.variants:
                raise InputError(
                    f"it has no variant {name!r}: give that line a variant, or name a candidate "
                    "that takes each technique as a keyword"
                )
            return self._named(name)
        require_choice("the candidate", self.plan.candidate, self._suite.variants)
        whole, switches = self._suite.variants[self.plan.candidate], self._switches(on)
        candidate = as_variant(whole).fn
        try:
            inspect.signature(candidate).bind_partial(**switches)
        except TypeError as error:
            raise InputError(f"the candidate {self.plan.candidate!r} {error}") from None
        name = f"{self.plan.candidate}: {name}"
        fn = functools.partial(candidate, **switches)
        self._variants.setdefault(name, whole.replaced(fn=fn) if isinstance(whole, Variant) else fn)
        return name

    def _switches(self, on: set[str]) -> dict[str, bool]:
        return {name: name in on for name in self.plan.techniques}

    def _judge_line(self, line: _Line, rows: dict[str, list[Row]]) -> Row:
        row: Row = {"section": line.section, "name": line.name, "about": line.about}
        if line.case:
            row["about"] = f"{line.about}, on {label(self._cases[line.case])}".lstrip(", ")
        if line.time_saved is not None:
            row["target"] = f"{100 * line.time_saved:g}% or more"
        if not line.variant:
            is_judged = line.section == "phase" or line.time_saved is not None
            return row | {"verdict": "skipped" if is_judged else ""}
        own = rows[line.variant]
        row["time_s"] = _time_s(own)
        for key, other in (
            ("speedup", self._lines[0].variant),
            ("speedup_beside", self.plan.beside),
        ):
            if other is not None:
                row[key] = 1 / (1 - _saving("median", rows[other], own).value)
        if line.against is None:
            return row | {"reason": _why_untimed(own)}
        old = rows[line.against.variant]
        row |= {"against": line.against.name, "against_s": _time_s(old)}
        return row | _judged("median", old, own, line.time_saved)

    def _judge_overall(self, rows: dict[str, list[Row]]) -> list[Row]:
        old, new = rows[self._lines[0].variant], rows[self._overall.variant]
        shared = {"about": self._overall.name}
        timed = [
            {"section": "statistic", "name": name, "target": f"{100 * share:g}% lower", **shared}
            | {"against": self._lines[0].name, **_judged(name, old, new, share)}
            for name, share in self.plan.lower_by.items()
        ]
        return timed + [
            {"section": "figure", "name": name, "target": bound.text, **shared}
            | self._figure(name, bound, new)
            for name, bound in self.plan.bounds.items()
        ]

    def _figure(self, name: str, bound: Bound, rows: list[Row]) -> Row:
        if reason := _why_untimed(rows):
            return {"verdict": "unclear", "reason": reason}
        try:
            if name in self._suite._figures:
                value = self._suite._figures[name](**self._overall_switches)
            else:
                value = max(row[name] for row in rows)
        except Exception as error:
            return {"verdict": "unclear", "reason": one_line(error)}
        if math.isnan(value):
            return {"verdict": "unclear", "reason": "it was not measured"}
        return {"value": value, "verdict": "achieved" if bound.holds(value) else "missed"}


def _time_s(rows: list[Row]) -> float:
    if _why_untimed(rows):
        return math.nan
    return statistics.geometric_mean(row["median_s"] for row in rows)


def _judged(statistic: str, old: list[Row], new: list[Row], target: float | None) -> Row:
    saving, reason = _saving(statistic, old, new), _why_untimed(new) or _why_untimed(old)
    if not reason and not units.known(saving.low):
        reason = "too few rounds for an interval"
    verdict = ""
    if target is not None:
        missed = saving.high < target
        verdict = "achieved" if saving.low >= target else "missed" if missed else "unclear"
    return {**saving._asdict(), "verdict": verdict, "reason": reason}


def _saving(statistic: str, old: list[Row], new: list[Row]) -> _Saving:
    """From the geometric mean over the cases. That of their bounds is wider than it need be."""
    if _why_untimed(old) or _why_untimed(new):
        return _Saving()
    ratios = [_ratio(statistic, *pair) for pair in zip(old, new, strict=True)]
    logs = (statistics.fmean(map(math.log, values)) for values in zip(*ratios, strict=True))
    return _Saving(*(1 - math.exp(-log) for log in logs))


def _ratio(statistic: str, old: Row, new: Row) -> tuple[float, ...]:
    """Old ÷ new, with its interval."""
    if statistic == "median":
        return tuple(judge(old, new)[:3])

    def over(rounds: range) -> float:
        above, below = (
            _STATISTICS[statistic](
                [s for s, at in zip(row["samples_s"], row["rounds"], strict=True) if at in rounds]
            )
            for row in (old, new)
        )
        return above / below if above and below else math.nan

    count = min(old["rounds"][-1], new["rounds"][-1]) + 1
    size = max(_LEAST_BLOCK_ROUNDS, count // _BLOCKS)
    blocks = [over(range(start, start + size)) for start in range(0, count - size + 1, size)]
    estimate = over(range(count))
    return estimate, *interval(estimate, [ratio for ratio in blocks if ratio > 0])


def _why_untimed(rows: list[Row]) -> str:
    for row in rows:
        if row["status"] != "ok" and not has_check_off(row):
            status = formatting.STATUS.get(row["status"], row["status"])
            return f"{row['variant']} on {row['case']}: {status}. {row['reason']}".strip()
    return ""
