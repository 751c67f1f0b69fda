"""Each variant of each case over time, on each device: its steps, and what else changed there."""

import functools
import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from labkit import git
from labkit.errors import InputError, shortened
from labkit.gc_pause import in_bulk
from labkit.results import comparability, result_rows
from labkit.results.cases import label
from labkit.results.history import ancestry, change_points
from labkit.results.result_rows import Row
from labkit.results.store import run_index
from labkit.results.store.database import ORDER, StoreFile, suite_filter

AXES = ("time", "commit")  # that it can be plotted against
_KEYS = ["suite", "device", "case", "metric", "variant"]
_POINT = ["run", "measured_at", "status", "median_s", "low_s", "high_s", "code_hash", "cache"]
_RECORDED = ["params", "settings"]  # as JSON
_STEP = [
    "suite", "case", "variant", "device", "change", "before_s", "after_s", "measured_at", "run",
    "commit_before", "commit", "changed", "settings",
]  # fmt: skip
_MAX_VALUE_CHARS, _MAX_LISTED_CHARS = 60, 300
_UNSHOWN = (
    "versions",
    "device",
    "device_type",
    "commit",
    "dirty",
    "ancestry",
    "scheduled",
    "worker",
)


class Series(NamedTuple):
    number: int
    suite: str
    device: str
    case: str
    metric: str
    variant: str
    status: str  # of the latest result
    params: str  # as JSON
    settings: str  # those that tell it from other series of its case and variant
    start: int  # its stretch of the points
    stop: int
    latest_s: float
    change: float  # at its latest step
    stepped_at: str

    @property
    def label(self) -> str:
        return _label(self.params, self.settings)

    @property
    def is_failing(self) -> bool:
        return self.status not in result_rows.TIMED


class History:
    """It reads no samples, and works on whole columns, so that a large store opens quickly."""

    @in_bulk()
    def __init__(
        self,
        store: StoreFile,
        suite: str | None = None,
        *,
        cases: Iterable[str] = (),
        device: str | None = None,
    ) -> None:
        self.store = store
        table, self._runs = _read(store, suite)
        if device is not None:
            devices = list(table["device"].unique())
            found = [name for name in devices if str(device).casefold() in name.casefold()]
            _require("device", device, found, devices)
            table = table[table["device"].isin([device] if device in found else found)]
        if cases := list(cases):
            known = list(table["case"].unique())
            for case in cases:
                _require("case", case, case in known, known)
            table = table[table["case"].isin(cases)]
        whole = table["run"].map({run: run[: run_index.ID_CHARS] for run in self._runs})
        table = table.assign(series=table.groupby(_KEYS, sort=False).ngroup(), whole=whole)
        with store._parsing():
            environments = {run: self._environment(run) for run in table["run"].unique()}
            table["apart"] = self._apart(table, environments)
            self._ranks = ancestry.ranks(environments)
        table["series"] = table.groupby(["series", "apart"], sort=False).ngroup()
        # A case that was measured again within a run counts once, or a blip would make a level.
        # If it was wrong in any of those measurements, it counts as wrong.
        has_failed = table["status"].isin(result_rows.FAILED)
        by_status = table.iloc[np.argsort(has_failed.to_numpy(), kind="stable")]
        table = table[~by_status.duplicated(["series", "whole"], keep="last").loc[table.index]]
        table = ancestry.in_order(table.sort_values("series", kind="stable"), self._ranks)
        self._latest = table.drop_duplicates("series", keep="last")
        timed = table["status"].isin(result_rows.TIMED) & table["median_s"].between(1e-300, 1e300)
        self.points = table[timed].reset_index(drop=True)

        numbers = self.points["series"].to_numpy()
        self._bounds = np.searchsorted(numbers, np.arange(len(self._latest) + 1))
        firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
        times_s, hashes = (
            self.points["median_s"].to_numpy(float),
            self.points["code_hash"].to_numpy(),
        )
        starts, levels_s = change_points.levels(times_s, firsts, hashes != np.roll(hashes, 1))
        self.points["level_s"] = np.repeat(levels_s, np.diff(starts, append=len(numbers)))
        self._places = np.setdiff1d(starts, firsts)
        self._columns = {name: column.to_numpy() for name, column in self.points.items()}
        self.facts = functools.cache(self._facts)

    @functools.cached_property
    @in_bulk()
    def series(self) -> list[Series]:
        """Those that fail or that slowed down at their last step come first."""
        column = self._columns
        last_step = dict(zip(column["series"][self._places], self._places.tolist(), strict=True))
        latest = zip(
            *(self._latest[key].tolist() for key in (*_KEYS, "status", "params", "apart")),
            strict=True,
        )
        bounds, found = self._bounds.tolist(), []
        for number, keys in enumerate(latest):
            start, stop, at = bounds[number], bounds[number + 1], last_step.get(number)
            latest_s = column["median_s"][stop - 1] if stop > start else math.nan
            step = (math.nan, "") if at is None else (self._change(at), column["measured_at"][at])
            found.append(Series._make((number, *keys, start, stop, latest_s, *step)))
        found.sort(key=lambda each: each.stepped_at, reverse=True)
        return sorted(found, key=lambda each: (not each.is_failing, not each.change > 0))

    @functools.cached_property
    def steps(self) -> pd.DataFrame:
        return pd.DataFrame(self.newest_steps(), columns=_STEP)

    @property
    def step_count(self) -> int:
        return len(self._places)

    def newest_steps(
        self, most: int | None = None, among: Iterable[Series] | None = None
    ) -> list[Row]:
        places = self._places
        if among is not None:
            places = places[np.isin(self._columns["series"][places], [s.number for s in among])]
        ordered = sorted(
            places.tolist(), key=self._columns["measured_at"].__getitem__, reverse=True
        )
        return [self._step(at) for at in ordered[:most]]

    def by_ancestry(self, points: pd.DataFrame) -> pd.DataFrame:
        """Points of several series, given by time, in one order."""
        return ancestry.in_order(points.assign(series=0), self._ranks)

    def times_s(self, series: Series) -> np.ndarray:
        return self._columns["median_s"][series.start : series.stop]

    def _apart(self, table: pd.DataFrame, environments: dict[str, Row]) -> pd.Series:
        """For each result, the settings that keep it from others of its series. Mostly none."""
        threads = {run: each.get("threads") for run, each in environments.items()}
        told = table["run"].map(threads).astype(str) + table["cache"]
        kinds = table.assign(kind=table["settings"].where(table["settings"] != "{}").fillna(told))
        firsts = kinds.drop_duplicates(["series", "kind"])
        mixed = firsts[firsts.duplicated("series", keep=False)]
        parse = functools.cache(json.loads)
        by_series: dict[int, dict[str, comparability.Settings]] = {}
        for row in mixed[["series", "kind", "settings", "cache", "metric", "run"]].to_dict(
            "records"
        ):
            row["settings"] = parse(row["settings"] or "{}")
            row["environment"] = {"threads": threads[row["run"]]}
            by_series.setdefault(row["series"], {})[row["kind"]] = comparability.settings_of(row)
        names = {
            (series, kind): name
            for series, found in by_series.items()
            for kind, name in zip(found, comparability.groups(list(found.values())), strict=True)
            if name
        }
        places = zip(kinds["series"], kinds["kind"], strict=True)
        return pd.Series([names.get(each, "") for each in places] if names else "", table.index)

    def _environment(self, run: str) -> Row:
        return dict(json.loads(self._runs[run][2]))

    def _change(self, at: int) -> float:
        return float(self._columns["level_s"][at] / self._columns["level_s"][at - 1] - 1)

    def _step(self, at: int) -> Row:
        column = self._columns
        before, after = (self.facts(column["run"][place]) for place in (at - 1, at))
        return {
            **{name: column[name][at] for name in ("suite", "case", "variant", "device")},
            "change": self._change(at),
            "before_s": float(column["level_s"][at - 1]),
            "after_s": float(column["level_s"][at]),
            "measured_at": column["measured_at"][at],
            "run": column["whole"][at],
            "commit_before": before.get("commit", ""),
            "commit": after.get("commit", ""),
            "changed": self._changed(at),
            "settings": column["apart"][at],
            "label": _label(column["params"][at], column["apart"][at]),
        }

    def _changed(self, at: int) -> list[str]:
        """At the step; or else near it, if that changed only once there."""
        column, number = self._columns, self._columns["series"][at]
        low = max(at - change_points.NEAR_RUNS, self._bounds[number] + 1)
        high = min(at + change_points.NEAR_RUNS + 1, self._bounds[number + 1])
        facts = {
            place: self.facts(column["run"][place])
            | {"code": column["code_hash"][place]}
            | {"inputs code": json.loads(column["settings"][place] or "{}").get("inputs code")}
            for place in range(low - 1, high)
        }
        texts = []
        for name in dict.fromkeys(name for each in facts.values() for name in each):
            # A library that one run did not import has not changed.
            values = {place: each.get(name) for place, each in facts.items()}
            places = [
                p
                for p in range(low, high)
                if values[p] and values[p - 1] not in (None, "", values[p])
            ]
            if at in places or len(places) == 1:
                place = at if at in places else places[0]
                old, new = (format_value(name, values[each] or "") for each in (place - 1, place))
                runs = abs(place - at)
                noun = "runs" if runs > 1 else "run"
                direction = "later" if place > at else "earlier"
                when = f" ({runs} {noun} {direction})" if runs else ""
                texts.append(f"{name} {old} → {new}{when}")
        return texts

    def _facts(self, run: str) -> dict[str, str]:
        """What a run's environment says, by name. A commit with uncommitted changes ends in +."""
        with self.store._parsing():
            environment = self._environment(run)
            commit = environment.get("commit")
            facts = {
                "commit": commit and f"{commit}{'+' if environment.get('dirty') else ''}",
                **(environment.get("versions") or {}),
                **{key: value for key, value in environment.items() if key not in _UNSHOWN},
                "note": self._runs[run][1],
            }
        return {name: str(value) for name, value in facts.items() if value}


def _label(params: str, settings: str) -> str:
    return " · ".join(filter(None, [label(json.loads(params)), settings]))


def format_value(name: str, value: str) -> str:
    if name in ("commit", "code", "inputs code"):
        return git.short(value.removesuffix("+")) + ("+" if value.endswith("+") else "")
    return shortened(value, _MAX_VALUE_CHARS)


def _read(store: StoreFile, suite: str | None) -> tuple[pd.DataFrame, dict[str, tuple[Any, ...]]]:
    where, values = suite_filter(suite)
    names = [name for name in (*_KEYS, *_POINT, *_RECORDED) if name != "device"]
    rows, runs = [], {}
    with store._reading() as db:
        if db is not None:
            db.row_factory = None
            columns = ", ".join(f'"{name}"' for name in names)
            results = f"FROM results NOT INDEXED WHERE {where} AND status != 'skipped'"
            rows = db.execute(f"SELECT {columns}, {ORDER} {results}", values).fetchall()
            every = db.execute("SELECT id, device, note, environment FROM runs")
            runs = {run[0]: run[1:] for run in every}
    with store._parsing():
        # As objects: turning a million strings into Arrow's and back takes longer than the rest.
        table = pd.DataFrame(rows, columns=[*names, "ordered"], dtype=object)
        table = table.astype(dict.fromkeys(("median_s", "low_s", "high_s"), float))
        table["device"] = pd.Series([runs.get(run, "?")[0] for run in table["run"]], dtype=object)
        return table.sort_values("ordered", kind="stable"), runs


def _require(what: str, name: str, found: object, known: list[str]) -> None:
    if not found:
        listed = shortened("  ".join(known), _MAX_LISTED_CHARS) or "none"
        raise InputError(f"the history has no {what} {name!r}; it has {listed}")
