"""Whole runs: listing them, naming one as a baseline, and finding one that was interrupted."""

import hashlib
import json
import uuid
from pathlib import Path

import pandas as pd

from labkit.errors import InputError, shortened
from labkit.results import result_rows
from labkit.results.result_rows import Row
from labkit.results.store.database import ORDER, StoreFile, is_store, suite_filter

DEFAULT_PIN = "baseline"
# Each process that takes part in a run has its own device and environment, and so its own row in
# `runs`. Their ids start with the run's.
ID_CHARS = 32
SHOWN_CHARS = 8
_ID = f"substr(run, 1, {ID_CHARS})"
_LEAST_TYPED_CHARS = 4
_MAX_LISTED_CHARS = 200
_COLUMNS = ("run", "started_at", "suite", "devices", "commit", "results", "failed", "pins")


def derived_id(*parts: object) -> str:
    """The same wherever it is worked out. Stored results depend on this never changing."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:ID_CHARS]


def part_of(run: str) -> str:
    return f"{run}-{uuid.uuid4().hex[:SHOWN_CHARS]}"


def runs(store: StoreFile, suite: str | None) -> pd.DataFrame:
    whole = _by_id(store, suite)
    for (name, *_), run in _pinned(store, suite).items():
        whole[run]["pins"] = sorted({*whole[run]["pins"], name})
    return pd.DataFrame(list(whole.values()), columns=list(_COLUMNS))


def _by_id(store: StoreFile, suite: str | None) -> dict[str, Row]:
    """Oldest first."""
    where, values = suite_filter(suite)
    parts = store._query(
        f"""SELECT {_ID} AS run, min(measured_at) AS started_at, min({ORDER}) AS ordered,
            min(seq) AS seq, suite, device,
            json_extract(environment, '$.commit') AS "commit", count(*) AS results,
            sum(status NOT IN ('ok', 'unchecked', 'skipped')) AS failed
        FROM results JOIN runs ON runs.id = results.run WHERE {where} GROUP BY results.run""",
        values,
    )
    whole: dict[str, Row] = {}
    for part in sorted(parts, key=lambda part: (part["ordered"], part["seq"])):
        run = whole.setdefault(
            part["run"], part | {"devices": [], "pins": [], "results": 0, "failed": 0}
        )
        run["results"] += part["results"]
        run["failed"] += part["failed"]
        if part["device"] not in run["devices"]:
            run["devices"].append(part["device"])
    return whole


def _pinned(store: StoreFile, suite: str | None) -> dict[tuple[str, ...], str]:
    """The run's id, by name, suite, device and case: a later pin moves only the cases it has."""
    where, values = suite_filter(suite)
    cases: dict[str, list[tuple[str, ...]]] = {}
    for row in store._query(
        f"""SELECT DISTINCT {_ID} AS run, suite, device, "case"
        FROM results JOIN runs ON runs.id = results.run
        WHERE {_ID} IN (SELECT pins.run FROM pins) AND {where}""",
        values,
        needs="pins",
    ):
        cases.setdefault(row["run"], []).append((row["suite"], row["device"], row["case"]))
    pins = store._query("SELECT name, run FROM pins ORDER BY seq", needs="pins")
    return {(pin["name"], *case): pin["run"] for pin in pins for case in cases.get(pin["run"], [])}


def pin(store: StoreFile, name: str, run: str | None, suite: str | None) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(f"a pin is named by a line of text, not by {name!r}")
    ids = list(_by_id(store, suite))
    if not ids:
        of_suite = "" if suite is None else f" of {suite!r}"
        raise InputError(f"{store.path} has no run{of_suite} to pin")
    if (found := ids[-1] if run is None else _typed(str(run), ids)) is None:
        raise InputError(f"there is no run {run!r}: `labkit history runs` lists them")
    store._add("pins", {"name": name, "run": found, "pinned_at": result_rows.now()})
    return found


def is_baseline(store: StoreFile, name: str) -> bool:
    is_pin = any(pin == name for pin, *_ in _pinned(store, None))
    return is_pin or is_store(Path(name).expanduser()) or bool(_typed(name, [*_by_id(store, None)]))


def baseline(store: StoreFile, name: str, suite: str) -> list[Row]:
    """A suite's results under a pin's name, a run's id, or another store's path. Oldest first."""
    pinned = _pinned(store, None)
    pins = sorted({pin for pin, *_ in pinned})
    if name in pins:
        held = {place[2:]: run for place, run in pinned.items() if place[:2] == (name, suite)}
        rows = results_of(store, *set(held.values()))
        found = [
            row for row in rows if held.get((row["device"], row["case"])) == row["run"][:ID_CHARS]
        ]
    elif is_store(path := Path(name).expanduser()):
        found = StoreFile(path)._select(*suite_filter(suite))
    elif run := _typed(name, list(_by_id(store, None))):
        found = [row for row in results_of(store, run) if row["suite"] == suite]
    else:
        names = shortened(", ".join(pins), _MAX_LISTED_CHARS)
        advice = f"the pins are {names}" if names else "`labkit history pin` makes one"
        raise InputError(f"{name!r} is no pin, run, store or git commit; {advice}")
    if not found:
        raise InputError(f"the baseline {name!r} has no results of the suite {suite!r}")
    return found


def cases_at(store: StoreFile, suite: str, device: str, commit: str) -> set[str]:
    """Those that have a result at that commit, without uncommitted changes."""
    found = store._query(
        """SELECT DISTINCT "case" FROM results JOIN runs ON runs.id = results.run
        WHERE (suite, device, json_extract(environment, '$.commit')) = (?, ?, ?)
            AND NOT json_extract(environment, '$.dirty')""",
        [suite, device, commit],
    )
    return {row["case"] for row in found}


def results_of(store: StoreFile, *runs: str) -> list[Row]:
    return store._select(f"{_ID} IN (SELECT value FROM json_each(?))", [json.dumps(runs)])


def begin(store: StoreFile, fingerprint: str) -> str:
    """The id of a new run, which `interrupted` can find again."""
    run = uuid.uuid4().hex
    store._add("sweeps", {"run": run, "fingerprint": fingerprint})
    return run


def interrupted(store: StoreFile, fingerprint: str, cases: int) -> tuple[str, list[Row]] | None:
    """The latest such run and its results, if it has fewer than so many cases."""
    latest = "SELECT run FROM sweeps WHERE fingerprint = ? ORDER BY seq DESC LIMIT 1"
    for found in store._query(latest, [fingerprint], needs="sweeps"):
        rows = results_of(store, found["run"])
        if 0 < len({row["case"] for row in rows}) < cases:
            return found["run"], rows
    return None


def latest_sweep(store: StoreFile, suite: str) -> list[Row]:
    """The results of this suite's last run from the command line."""
    swept = {row["run"] for row in store._query("SELECT run FROM sweeps", needs="sweeps")}
    return results_of(store, *[run for run in _by_id(store, suite) if run in swept][-1:])


def _typed(start: str, ids: list[str]) -> str | None:
    start = start.strip().lower()[:ID_CHARS]
    found = [run for run in ids if run.startswith(start) and len(start) >= _LEAST_TYPED_CHARS]
    if len(found) > 1:
        raise InputError(f"{len(found)} runs have an id that starts with {start}: give more of it")
    return found[0] if found else None
