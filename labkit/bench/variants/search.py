"""One case of a suite with tuned variants: a search among their settings, and then the rows.

The fastest of many noisy times is too low. So the search only chooses, and the chosen settings are
checked and timed anew beside the other variants.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping

from labkit.bench.definition import Definition, Step
from labkit.bench.variants.variant import Variant, VariantLike, as_stored
from labkit.results import result_rows, tuning
from labkit.results.result_rows import TIMED, Row

# Gives the outcomes of a suite without settings to try. It is told the step of each variant.
Measure = Callable[[Definition, Mapping[str, Step]], dict[str, Row]]
Tunings = Mapping[str, list[Row]]  # by variant: an attempt for each setting

_KEPT = ("median_s", "low_s", "high_s", "n", "first_call_s")
# The search rechecks on data of its own, so that the last check's data is still unseen.
_FRESH_SEED = 101
_WORST_FIRST = ("wrong", "error", "oom", "skipped")


def setting_steps(suite: Definition) -> list[Step]:
    return [(name, at) for name, each in _tuned(suite).items() for at in range(len(each.settings))]


class Search:
    """Settings in `lost` are known to crash. Variants in `earlier` have been searched already."""

    def __init__(
        self, suite: Definition, measure: Measure, lost: Mapping[Step, str], earlier: Tunings
    ) -> None:
        self._suite, self._measure, self._variants = suite, measure, _tuned(suite)
        self._attempts: dict[str, list[Row]] = {}
        for name, variant in self._variants.items():
            fresh = [{"setting": as_stored(each), "status": ""} for each in variant.settings]
            self._attempts[name] = [
                {"setting": attempt["setting"], "status": "error", "reason": lost[name, at]}
                if (name, at) in lost
                else attempt
                for at, attempt in enumerate(earlier.get(name, fresh))
            ]

    def outcomes(self) -> dict[str, Row]:
        self._try_settings()
        while True:
            best = {name: at for name in self._variants if (at := self._best(name)) is not None}
            variants = {
                name: self._variants[name].only(best[name]) if name in best else fn
                for name, fn in self._suite.variants.items()
                if name in best or name not in self._variants
            }
            outcomes = self._measure(self._with(variants), {n: (n, at) for n, at in best.items()})
            # A race, for one, may show only now. The next best then takes its place.
            if not (losers := [name for name in best if outcomes[name]["status"] not in TIMED]):
                break
            for name in losers:
                self._note(name, best[name], outcomes[name])
        for name, attempts in self._attempts.items():
            outcome = _chosen(outcomes[name], attempts, best[name]) if name in best else None
            outcomes[name] = (outcome or _without_a_setting(attempts)) | {"tuning": attempts}
        return outcomes

    def _try_settings(self) -> None:
        while untried := self._untried():
            suite = self._search_suite(untried)
            outcomes = self._measure(suite, untried)
            # Where the baseline is the reference, the first of its settings that runs is.
            if (
                self._suite._reference is None
                and suite.baseline in untried
                and outcomes[suite.baseline]["status"] not in TIMED
            ):
                untried = {suite.baseline: untried[suite.baseline]}
            for key, (name, at) in untried.items():
                self._note(name, at, outcomes[key])

    def _untried(self) -> dict[str, tuple[str, int]]:
        """By their names in the search."""
        found = {}
        for name, attempts in self._attempts.items():
            for at, attempt in enumerate(attempts):
                key = f"{name} with {tuning.setting_label(attempt['setting'])}"
                while key in self._suite.variants or key in found:
                    key += " "
                if not attempt["status"]:
                    found[key] = name, at
        return found

    def _search_suite(self, untried: Mapping[str, tuple[str, int]]) -> Definition:
        """Each setting is a variant of it. A variant's settings share its time."""
        whole, baseline = self._suite, self._suite.baseline
        variants: dict[str, VariantLike] = {
            key: self._variants[name].only(at) for key, (name, at) in untried.items()
        }
        if whole._reference is None and baseline not in self._variants:
            variants[baseline] = whole.variants[baseline]
        suite = self._with(variants)
        own = (key for key, (name, _) in untried.items() if name == baseline)
        suite.baseline = next(own, baseline)
        suite._inexact |= {key for key, (name, _) in untried.items() if name in whole._inexact}
        share = len({name for name, _ in untried.values()}) / len(untried)
        time_s = whole._settings.max_time_s * share
        suite._settings = dataclasses.replace(whole._settings, max_time_s=time_s)
        suite._fresh_seed = _FRESH_SEED
        return suite

    def _with(self, variants: dict[str, VariantLike]) -> Definition:
        suite = copy.copy(self._suite)
        suite.variants = variants
        return suite

    def _note(self, name: str, at: int, outcome: Row) -> None:
        kept = ("status", "reason", *(_KEPT if outcome["status"] in TIMED else ()))
        setting = self._attempts[name][at]["setting"]
        self._attempts[name][at] = {"setting": setting} | {key: outcome[key] for key in kept}

    def _best(self, name: str) -> int | None:
        """One that is known to be right comes before any that is not."""
        ranked = (
            (attempt["status"] != "ok", attempt["median_s"], at)
            for at, attempt in enumerate(self._attempts[name])
            if attempt["status"] in TIMED
        )
        return min(ranked, default=[None])[-1]


def _tuned(suite: Definition) -> dict[str, Variant]:
    variants = suite.variants.items()
    return {name: each for name, each in variants if isinstance(each, Variant) and each.settings}


def _chosen(outcome: Row, attempts: list[Row], at: int) -> Row:
    return outcome | {
        "best_setting": attempts[at]["setting"],
        "first_call_s": attempts[at]["first_call_s"],  # it was compiled in the search
        "warnings": [*tuning.losses(attempts), *outcome["warnings"]],
    }


def _without_a_setting(attempts: list[Row]) -> Row:
    status = min((attempt["status"] for attempt in attempts), key=_WORST_FIRST.index)
    reasons = {attempt["reason"] for attempt in attempts}
    reason = reasons.pop() if len(reasons) == 1 else ". ".join(tuning.losses(attempts))
    return result_rows.blank() | {"status": status, "reason": reason}
