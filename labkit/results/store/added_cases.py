"""The cases that a user added in a Lab, so that they outlast its kernel.

A store is only ever added to, so a removal is a row too, and a case's last row counts.
"""

import json
from collections.abc import Iterable

from labkit.results.cases import Case, case_id
from labkit.results.store.database import StoreFile, insert_statement

# It is made with its first row, so a store need not have it.
_SCHEMA = """CREATE TABLE IF NOT EXISTS added_cases (
    seq INTEGER PRIMARY KEY, suite TEXT NOT NULL, device TEXT NOT NULL, params TEXT NOT NULL,
    is_listed INTEGER NOT NULL)"""
_INSERT = insert_statement("INTO added_cases", ("suite", "device", "params", "is_listed"))
_SELECT = "SELECT params, is_listed FROM added_cases WHERE (suite, device) = (?, ?) ORDER BY seq"


class AddedCases:
    """Of one suite on one device: a size that suits a GPU may take hours on a CPU."""

    def __init__(self, store: StoreFile, suite: str, device: str) -> None:
        self._store, self._place = store, (suite, device)

    def listed(self) -> list[Case]:
        cases: dict[str, Case] = {}
        for row in self._store._query(_SELECT, self._place, needs="added_cases"):
            if row["is_listed"]:
                cases[case_id(row["params"])] = row["params"]
            else:
                cases.pop(case_id(row["params"]), None)
        return list(cases.values())

    def add(self, cases: Iterable[Case]) -> None:
        self._write(cases, is_listed=True)

    def remove(self, cases: Iterable[Case]) -> None:
        """Their results stay."""
        self._write(cases, is_listed=False)

    def _write(self, cases: Iterable[Case], *, is_listed: bool) -> None:
        with self._store._writing() as db:
            db.execute(_SCHEMA)
            db.executemany(_INSERT, [(*self._place, json.dumps(case), is_listed) for case in cases])
