"""Cases that a user adds to a Lab: which to refuse, and which come back in the next kernel."""

import inspect
from collections.abc import Sequence

from labkit import devices
from labkit.bench.definition import Definition
from labkit.errors import InputError
from labkit.results.cases import Case, parse
from labkit.results.compare.case_size import require_positive_sizes
from labkit.results.result_rows import Row
from labkit.results.store.added_cases import AddedCases
from labkit.results.store.store import Store

_NEVER_RAN = ("error", "oom", "skipped")


def typed(text: str, suite: Definition) -> Case:
    """Refuses what can be told without running anything."""
    case = parse(text, suite._like)
    if known := _parameters(suite):
        for name in case:
            if name not in known:
                raise InputError(f"a case has no {name!r}; it has {', '.join(known)}")
    require_positive_sizes(case, suite._like)
    return case


def require_a_result(rows: Sequence[Row]) -> None:
    """Where no variant runs, the fault is the case's. Usually `inputs` has raised."""
    if all(row["status"] in _NEVER_RAN for row in rows):
        reasons = (row["reason"] for row in rows if row["reason"])
        raise InputError(next(reasons, "no variant is meant for it"))


def kept_in(store: Store, suite: Definition) -> AddedCases:
    return AddedCases(store, suite.name, devices.name(suite._device))


def remembered(suite: Definition, store: Store) -> list[Case]:
    """Without those of parameters that the suite no longer has."""
    known = set(_parameters(suite))
    return [case for case in kept_in(store, suite).listed() if not known or known >= set(case)]


def _parameters(suite: Definition) -> list[str]:
    """Empty if `inputs` takes any, or does not say."""
    try:
        taken = inspect.signature(suite.inputs, follow_wrapped=False).parameters
    except (TypeError, ValueError):
        return []
    return [] if any(each.kind is each.VAR_KEYWORD for each in taken.values()) else list(taken)
