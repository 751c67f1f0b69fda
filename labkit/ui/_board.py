"""What a Lab shows: for each case, its latest result and the one before."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import pandas as pd

from labkit.results._cases import Case, case_id
from labkit.results._rows import Row
from labkit.results._store import Store


@dataclass
class Entry:
    case: Case
    latest: dict[str, Row] = field(default_factory=dict)  # by variant
    earlier: dict[str, Row] = field(default_factory=dict)
    problem: str = ""  # why `latest` is not what a rerun would give


@dataclass
class Board:
    store: Store
    variants: list[str]
    baseline: str
    note: str
    recorded: bool = False
    entries: dict[str, Entry] = field(default_factory=dict)  # by case id
    newest: Row | None = None
    # A contest among many variants is shown as a matrix, whose rows have a workspace and a winner.
    contest: bool = False
    skipped: list[str] = field(default_factory=list)  # command lines that gave no case

    def add_cases(self, cases: Iterable[Case]) -> None:
        for case in cases:
            self.entries.setdefault(case_id(case), Entry(case))

    def add_results(self, table: pd.DataFrame) -> None:
        """Oldest first. Results for other cases are passed over."""
        for row in table[table["case"].isin(self.entries)].to_dict("records"):
            entry = self.entries[row["case"]]
            if any(other["measurement"] != row["measurement"] for other in entry.latest.values()):
                entry.earlier, entry.latest, entry.problem = entry.latest, {}, ""
            entry.latest[row["variant"]] = row
            if self.newest is None or row["measured_at"] >= self.newest["measured_at"]:
                self.newest = row

    def timed(self, entry: Entry) -> list[Row]:
        rows = (entry.latest.get(variant) for variant in self.variants)
        return [row for row in rows if row and row["n"]]
