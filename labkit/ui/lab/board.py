"""What a Lab shows: for each case, its latest result and the one before."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import pandas as pd

from labkit import devices
from labkit.bench.definition import Definition
from labkit.bench.settings import settings_of
from labkit.bench.source.code_hash import code_hash
from labkit.results import comparability
from labkit.results.cases import Case, case_id, label
from labkit.results.compare.comparison import Comparison, of_pairs
from labkit.results.compare.verdict import Pair
from labkit.results.result_rows import Row
from labkit.results.store.store import Store

_MOST_ROWS = 60  # that are shown at once


@dataclass
class Entry:
    case: Case
    latest: dict[str, Row] = field(default_factory=dict)  # by variant
    earlier: dict[str, Row] = field(default_factory=dict)
    is_added: bool = False  # by the user, who may remove it again
    failure: str = ""  # of the last attempt to measure or profile it
    outdated: dict[str, str] = field(default_factory=dict)  # by variant: why a rerun would differ

    def notes(self) -> dict[str, str]:
        """Why results are outdated: by variant, or under "" where that is the same for all."""
        reasons = self.outdated
        if len(reasons) == len(self.latest) and len(set(reasons.values())) == 1:
            reasons = {"": next(iter(reasons.values()))}
        return {
            name: f"{text[0].upper()}{text[1:]} since this was measured."
            for name, text in reasons.items()
        }


@dataclass
class Board:
    store: Store
    variants: list[str]
    baseline: str
    note: str
    recorded: bool = False
    entries: dict[str, Entry] = field(default_factory=dict)  # by case id
    newest: Row | None = None
    # Many solvers are shown as a matrix, whose rows have a workspace and a winner.
    is_solver_table: bool = False
    skipped: list[str] = field(default_factory=list)  # command lines that gave no case
    # Gives the command that measures these cases again.
    command: Callable[[list[Case]], str] = lambda cases: ""
    watchers: list[Callable[[], None]] = field(default_factory=list)  # redraw when results are in
    _comparisons: dict[str, Comparison] | None = None

    @property
    def is_long(self) -> bool:
        return len(self.entries) > _MOST_ROWS

    def follow(self, suite: Definition) -> None:
        """Take a suite's variants and cases, and mark the results of other code or settings."""
        self.variants, self.baseline, self.note = list(suite.variants), suite.baseline, suite._note
        self.add_cases(suite.cases)
        hashes = {name: code_hash(fn) for name, fn in suite.variants.items()}
        settings = settings_of(suite)
        for entry in self.entries.values():
            entry.outdated = {
                name: reason
                for name, row in entry.latest.items()
                if name in hashes
                and (reason := comparability.why_outdated(row, hashes[name], settings))
            }

    def add_cases(self, cases: Iterable[Case], *, by_user: bool = False) -> None:
        """A suite's own case cannot be removed, even if the user has added it too."""
        self._comparisons = None
        for case in cases:
            self.entries.setdefault(case_id(case), Entry(case, is_added=True)).is_added &= by_user

    def remove_cases(self, keys: Iterable[str]) -> None:
        self._comparisons = None
        for key in keys:
            del self.entries[key]

    def load_results(self, suite: Definition, keys: Collection[str]) -> None:
        """What the store holds of these cases on the suite's device."""
        recent = self.store._recent(suite.name, devices.name(suite._device), suite.baseline)
        self.add_results(suite._extended(recent[recent["case"].isin(keys)]))

    def add_results(self, table: pd.DataFrame) -> None:
        """Oldest first. Results for other cases are passed over."""
        self._comparisons = None
        for row in table[table["case"].isin(self.entries)].to_dict("records"):
            entry = self.entries[row["case"]]
            if any(other["measurement"] != row["measurement"] for other in entry.latest.values()):
                entry.earlier, entry.latest = entry.latest, {}
                entry.failure, entry.outdated = "", {}
            entry.latest[row["variant"]] = row
            self.newest = row

    def timed(self, entry: Entry) -> list[Row]:
        rows = (entry.latest.get(variant) for variant in self.variants)
        return [row for row in rows if row and row["n"]]

    def comparisons(self) -> dict[str, Comparison]:
        """Against the baseline, for each other variant that has a ratio in some case."""
        if self._comparisons is None:
            command = self.command([entry.case for entry in self.entries.values()])
            others = [name for name in self.variants if name != self.baseline]
            every = [of_pairs(self._pairs(name), self.baseline, name, command) for name in others]
            self._comparisons = {each.candidate: each for each in every if each.worst_case}
        return self._comparisons

    def _pairs(self, candidate: str) -> list[Pair]:
        sides = self.baseline, candidate
        return [
            Pair(
                {"case": key},
                label(entry.case),
                entry.case,
                entry.latest.get(self.baseline, {}),
                entry.latest.get(candidate, {}),
                next((entry.outdated[name] for name in sides if name in entry.outdated), ""),
            )
            for key, entry in self.entries.items()
        ]
