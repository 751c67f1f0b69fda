"""`labkit.compare`: each case's verdict, a summary of all, and what to doubt in it."""

import os
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from labkit import _text
from labkit._errors import InputError, require_choice
from labkit.results import _alike, _export, _foreign, _sheet
from labkit.results._cases import label
from labkit.results._doubts import doubts
from labkit.results._elements import RANGES, size_of
from labkit.results._file import is_store
from labkit.results._rows import Row, command_of
from labkit.results._store import Store
from labkit.results._summary import Judged, Summary, by_device, summarize
from labkit.results._verdict import Pair, judge_pair


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Comparison:
    """`cases` has a row per case: both times, `speedup` with its interval, and `verdict`.

    The figures are over the cases that have a ratio. `warnings` say why not to trust them.
    """

    baseline: str
    candidate: str
    cases: pd.DataFrame
    geomean: float
    geomean_low: float
    geomean_high: float
    median: float
    total_ratio: float
    worst: float
    worst_case: str
    regressions: int
    warnings: list[str]
    _judged: list[Judged]
    _command: str  # that gives this comparison again

    def by(self, parameter: str | None = None) -> pd.DataFrame:
        """The same figures for each size range, or for each value of a case parameter."""
        split = self._split(parameter)
        index = pd.Index(list(split), name=parameter or "elements")
        return pd.DataFrame(list(split.values()), index=index, columns=Summary._fields)

    def to_markdown(self, *, by: str | Sequence[str] = ()) -> str:
        """For a pull request: the summary, the warnings, the cases, and the command."""
        by = [by] if isinstance(by, str) else list(by)
        command = self._command + "".join(f" --by={shlex.quote(name)}" for name in by)
        command = f"{command} --markdown" if self._command else ""
        return _export.markdown(
            self.baseline, self.candidate, self._lines(by), self.warnings, self._judged, command
        )

    def _lines(self, by: Sequence[str] = ()) -> list[tuple[str, Summary]]:
        """The summary's table: all cases, each size range, and each value of these parameters."""
        lines = [("all cases", summarize(self._judged))]
        if len(devices := by_device(self._judged)) > 1:
            by = [name for name in by if name.casefold() != "device"]
            for device, cases in devices.items():
                (_, whole), *rest = replace(self, _judged=cases)._lines(by)
                lines += [(device, whole), *((f"{device}, {name}", each) for name, each in rest)]
            return lines
        if any(case.range for case in self._judged):
            lines += [(f"{name} elements", each) for name, each in self._split(None).items()]
        for parameter in by:
            lines += [(f"{parameter}: {key}", each) for key, each in self._split(parameter).items()]
        return lines

    def _parameters(self) -> list[str]:
        return list(dict.fromkeys(key for case in self._judged for key in _settings(case)))

    def _split(self, parameter: str | None) -> dict[str, Summary]:
        groups: dict[str, list[Judged]] = defaultdict(list)
        if parameter is None:
            groups.update({name: [] for name in RANGES})
            for case in self._judged:
                groups[case.range or "unknown"].append(case)
        else:
            parameter = _choice("a parameter to split by", parameter, self._parameters())
            for case in self._judged:
                groups[str(_settings(case).get(parameter, "none"))].append(case)
        return {key: summarize(cases) for key, cases in groups.items()}

    def __repr__(self) -> str:
        table = [["", *_export.HEADINGS], *([k, *_export.figures(s)] for k, s in self._lines())]
        return "\n".join([
            f"{self.candidate} against {self.baseline}",
            pd.DataFrame(table).to_string(index=False, header=False),
            *(f"warning: {warning}" for warning in self.warnings),
            self.cases.to_string(index=False, max_rows=_export.MOST_CASES),
        ])  # fmt: skip

    def _repr_markdown_(self) -> str:
        return self.to_markdown()


def compare(
    table: pd.DataFrame | _text.PathLike,
    baseline: str,
    candidate: str,
    *,
    time: str | None = None,
    decimal: str | None = None,
    elements: str | None = None,
) -> Comparison:
    """Judge `candidate` against `baseline`. Without samples there are no intervals.

    `table` comes from `Suite.run` or `Store.results`, and then the latest result of each on each
    case counts. Or it is a store, or anyone's timings, wide or long, as a DataFrame or a CSV, TSV
    or JSON file. Where those are ambiguous, `time` names the column of times and `decimal` is "."
    or ",". `elements` names the parameter that holds a case's size.
    """
    options = {"time": time, "decimal": decimal, "elements": elements}
    if decimal is not None:
        require_choice("decimal", decimal, (".", ","))
    if isinstance(table, str | os.PathLike) and is_store(_text.as_path(table)):
        table = Store(table).results()
    notes: list[str] = []
    if isinstance(table, str | os.PathLike):
        path = _text.as_path(table)
        with _sheet.reading(path) as sheets:
            pairs, notes = _foreign.pairs(sheets, baseline, candidate, time, decimal)
        source = f"labkit compare {shlex.quote(str(path))}"
    elif not isinstance(table, pd.DataFrame):
        raise InputError(f"compare takes a DataFrame or a path, not {type(table).__name__}")
    elif set(table) == {"case", "variant"}:
        raise InputError("the table has no column 'median_s' or other column of times")
    elif time is None and {"case", "variant", "median_s"} <= set(table):
        pairs, source = _own_pairs(table, baseline, candidate), command_of(table)
    else:
        pairs, notes = _foreign.pairs([_sheet.of_frame(table)], baseline, candidate, time, decimal)
        source = ""
    flags = "".join(f" --{key}={shlex.quote(value)}" for key, value in options.items() if value)
    return of_pairs(pairs, baseline, candidate, source and source + flags, elements, notes)


def of_pairs(
    pairs: Sequence[Pair],
    baseline: str,
    candidate: str,
    source: str = "",
    elements: str | None = None,
    notes: Sequence[str] = (),
) -> Comparison:
    """`source` is the command that gives it again, less the two names."""
    if elements is not None:
        parameters = list(dict.fromkeys(key for pair in pairs for key in pair.params))
        elements = _choice("elements", elements, parameters)
    judged = []
    for pair in pairs:
        size = size_of(pair.params, elements)
        row = judge_pair(pair, baseline, candidate) | {"elements": size.elements}
        judged.append(Judged(pair, size, row))
    figures = summarize(judged)._asdict()
    del figures["cases"]
    names = f"--baseline={shlex.quote(str(baseline))} --candidate={shlex.quote(str(candidate))}"
    return Comparison(
        baseline=baseline,
        candidate=candidate,
        cases=pd.DataFrame(case.row for case in judged),
        **figures,
        warnings=[*doubts(judged, baseline, candidate), *notes],
        _judged=judged,
        _command=source and f"{source} {names}",
    )


def _own_pairs(table: pd.DataFrame, baseline: str, candidate: str) -> list[Pair]:
    if not pd.api.types.is_numeric_dtype(table["median_s"]) and len(table):
        raise InputError("the column 'median_s' must hold numbers, in seconds")
    variants = list(table["variant"].unique())
    for name in (baseline, candidate):
        if name not in variants:
            raise InputError(f"the table has no variant {name!r}; it has {variants}")
    # Times from two devices or two suites never meet in one ratio.
    keys = [name for name in ("case", "suite", "device") if name in table]
    # A table made by hand has its parameters as columns.
    loose = [] if "params" in table else _foreign.parameters(list(table), ["variant", *keys])
    latest: dict[tuple[object, ...], dict[str, Row]] = {}
    current: dict[tuple[object, ...], Row] = {}  # each variant's latest result on any case
    for row in table.to_dict("records"):
        key = tuple(row[name] for name in keys)
        latest.setdefault(key, {})[row["variant"]] = current[*key[1:], row["variant"]] = row
    pairs = []
    for key, rows in latest.items():
        row = next(iter(rows.values()))
        params, name = row.get("params"), str(row["case"])
        if isinstance(params, dict) and "measurement" in row:
            name = label(params)
        elif not isinstance(params, dict):
            params = _foreign.settings_in(name) | {str(column): row[column] for column in loose}
        sides = rows.get(baseline, {}), rows.get(candidate, {})
        reasons = (
            _why_outdated(side, current[*key[1:], side["variant"]]) for side in sides if side
        )
        outdated = next(filter(None, reasons), "")
        pairs.append(Pair(dict(zip(keys, key, strict=True)), name, params, *sides, outdated))
    return pairs


def _why_outdated(row: Row, current: Row) -> str:
    if not isinstance(current.get("code_hash"), str) or row.get("run", 0) == current.get("run"):
        return ""
    return _alike.why_outdated(row, current["code_hash"], _alike.settings_of(current))


def _settings(case: Judged) -> Row:
    return {key: value for key, value in case.pair.keys.items() if key != "case"} | case.pair.params


def _choice(what: str, name: str, choices: list[str]) -> str:
    """In any letter case."""
    if name not in choices:
        name = next((each for each in choices if each.casefold() == str(name).casefold()), name)
    require_choice(what, name, choices or ["the cases' parameters, and they have none"])
    return name
