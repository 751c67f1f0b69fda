"""`labkit.compare`: each case's verdict, a summary of all, and what to doubt in it."""

import itertools
import math
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from labkit import text_files
from labkit.errors import InputError, require_choice
from labkit.results import comparability
from labkit.results.cases import label
from labkit.results.compare import export, model_gain
from labkit.results.compare.case_size import RANGES, size_of
from labkit.results.compare.summary import JudgedCase, Summary, by_device, summarize
from labkit.results.compare.verdict import Pair, judge_pair
from labkit.results.compare.warnings import find_warnings
from labkit.results.importers.tables import pairing, sheet_reader
from labkit.results.importers.tables.pairing import Options, ParsedTable
from labkit.results.importers.tables.quantities import decimal_mark, number, split
from labkit.results.result_rows import Row, command_of
from labkit.results.store import dump
from labkit.results.store.database import is_store
from labkit.results.store.store import Store


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Comparison:
    """The result of `compare`, with a speed-up for each case and a summary of all cases.

    A speed-up is the baseline's time divided by the candidate's, so a value above 1 means that the
    candidate is faster. The summary covers the cases that have a speed-up. Different devices are
    never averaged: with several, the means, the median and `total_ratio` are NaN, and
    `by("device")` has each device's own.

    Attributes:
        baseline: The name of the baseline.
        candidate: The name of the candidate.
        cases: A DataFrame with a row for each case. `baseline_s` and `candidate_s` are the two
            times in seconds. `speedup_low` and `speedup_high` are the 95% confidence interval of
            `speedup`. `verdict` is "faster", "slower", "same" or "unclear". `elements` is the
            case's size, and `reason` says why a case has no speed-up.
        geomean: The geometric mean of the speed-ups.
        geomean_low: The geometric mean of the lower ends of the cases' intervals. It is NaN unless
            every case has an interval.
        geomean_high: The same for the upper ends.
        median: The median speed-up.
        total_ratio: The sum of the baseline's times divided by the sum of the candidate's.
        worst: The smallest speed-up.
        worst_case: The name of the case with the smallest speed-up.
        regressions: The number of cases whose verdict is "slower". A case without an interval
            counts if it is over 1% slower.
        weighted: For the results of `Profile.suite`, the speed-up with each case weighted by how
            often the model makes that call. Otherwise it is NaN.
        model_speedup: For the results of `Profile.suite`, an estimate of the speed-up of the whole
            model, by Amdahl's law. Otherwise it is NaN.
        higher_is_better: Whether the table was read as rates, such as TFLOP/s. If so, `cases` has
            `baseline_rate` and `candidate_rate`, and the two times and `total_ratio` are NaN.
        warnings: A list of sentences that give reasons to doubt the summary.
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
    weighted: float
    model_speedup: float
    higher_is_better: bool  # whether the table was read as rates
    warnings: list[str]
    _method: str  # how the table was read, in words
    _for_the_model: str  # those two figures in words, if there are any
    _judged: list[JudgedCase]
    _command: str  # that gives this comparison again

    def by(self, parameter: str | None = None) -> pd.DataFrame:
        """Summarize the cases in groups.

        Args:
            parameter: A parameter of the cases, such as "dtype", whose values form the groups. None
                groups by size, into under 100k, 100k to 5M, and over 5M elements.

        Returns:
            A DataFrame with a row for each group. Its columns are the number of `cases` that have a
            speed-up, and the attributes from `geomean` to `regressions`.
        """
        groups = self._split(parameter)
        index = pd.Index(list(groups), name=parameter or "elements")
        return pd.DataFrame(list(groups.values()), index=index, columns=Summary._fields)

    def to_markdown(self, *, by: str | Sequence[str] = ()) -> str:
        """Format the comparison as Markdown, for example for a pull request.

        Args:
            by: A parameter of the cases, or a list of them. The summary gets a line for each of
                their values, in addition to its line for each size range.

        Returns:
            Text with the summary, the warnings, the cases (at most the worst 60), and the command
            that repeats the comparison, if there is one.
        """
        by = [by] if isinstance(by, str) else list(by)
        command = self._command + "".join(f" --by={shlex.quote(name)}" for name in by)
        command = f"{command} --markdown" if self._command else ""
        notes = self._for_the_model, self._footnote(), export.conditions(self._judged)
        return export.markdown(
            self.baseline, self.candidate, self._lines(by), notes, self.warnings, self._judged,
            command,
        )  # fmt: skip

    def _footnote(self) -> str:
        return export.footnote(self._judged, self.worst_case, self._method)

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
        groups: dict[str, list[JudgedCase]] = defaultdict(list)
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
        table = [["", *export.HEADINGS], *([k, *export.figures(s)] for k, s in self._lines())]
        return "\n".join([
            f"{self.candidate} against {self.baseline}",
            pd.DataFrame(table).to_string(index=False, header=False),
            *filter(None, [self._for_the_model, self._method]),
            *(f"warning: {warning}" for warning in self.warnings),
            self.cases.to_string(index=False, max_rows=export.MOST_CASES),
        ])  # fmt: skip

    def _repr_markdown_(self) -> str:
        return self.to_markdown()


def compare(
    table: pd.DataFrame | text_files.PathLike,
    baseline: str,
    candidate: str,
    *,
    time: str | None = None,
    decimal: str | None = None,
    elements: str | None = None,
    better: str | None = None,
    sheet: str | None = None,
    parameters: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
) -> Comparison:
    """Compare two implementations case by case, and summarize how much faster one is.

    It reads labkit's own results, of which the latest for each case and variant counts, and also
    tables of times or rates from other tools. Confidence intervals need repeated samples of each
    case. Most tables need none of the keyword arguments: if a table can be read in two ways, the
    error says what to specify.

    Args:
        table: A DataFrame, such as one from `Suite.run` or `Store.results`, or the path of a file.
            The file is a store, CSV, TSV, a Markdown table, `.xlsx`, Parquet, JSON or JSON Lines.
        baseline: The name of the implementation to compare against. It is a variant's name, a
            column's name, or a value in a column.
        candidate: The name of the implementation to judge, given in the same way.
        time: The column that holds the times or rates, if several could. None detects it.
        decimal: The decimal mark, "." or ",", if a number such as 1,250 could have either. None
            detects it.
        elements: The parameter that holds a case's size, as a count or a shape. None infers the
            size from the parameters' names and values.
        better: "lower" if the numbers are times, or "higher" if they are rates. None follows the
            units in the table, and takes numbers without a unit as times.
        sheet: The name of the workbook's sheet to read. None means the sheet that has both names.
        parameters: A column that tells cases apart, or a list of such columns, in addition to those
            that labkit detects.
        ignore: A column that does not tell cases apart, or a list of such columns. Rows that differ
            only in them count as repeats of one case.

    Returns:
        A `Comparison`, with each case's speed-up and verdict, their geometric mean, and warnings.

    Raises:
        ValueError: If the table cannot be read, lacks one of the names, or is ambiguous.

    Example:
        >>> table = pandas.DataFrame({"n": [64, 128], "old": [2.0, 8.0], "new": [1.0, 4.0]})
        >>> labkit.compare(table, "old", "new").geomean
        2.0
    """
    for name, value, choices in [("decimal", decimal, ".,"), ("better", better, pairing.KINDS)]:
        if value is not None:
            require_choice(name, value, tuple(choices))
    columns = ([each] if isinstance(each, str) else list(each) for each in (parameters, ignore))
    options, names = (
        Options(time, decimal, better, sheet, *columns),
        (str(baseline), str(candidate)),
    )
    if isinstance(table, str | os.PathLike) and is_store(text_files.as_path(table)):
        table = Store(table).results()
    if isinstance(table, str | os.PathLike):
        with sheet_reader.reading(path := text_files.as_path(table)) as sheets:
            reading = _read_file(sheets, names, options)
        source = f"labkit compare {shlex.quote(str(path))}"
    elif not isinstance(table, pd.DataFrame):
        raise InputError(f"compare takes a DataFrame or a path, not {type(table).__name__}")
    elif set(table) >= dump.OWN_COLUMNS:
        reading, source = _read_own(table, names, options), command_of(table)
    else:
        if set(table) >= set(model_gain.COLUMNS):  # some columns of a profile's suite
            table = table.drop(columns=list(model_gain.COLUMNS))
        reading, source = pairing.read([sheet_reader.of_frame(table)], names, options), ""
    flags = [
        *{"time": time, "decimal": decimal, "elements": elements}.items(),
        *{"better": better, "sheet": sheet}.items(),
        *(("parameter", name) for name in options.parameters),
        *(("ignore", name) for name in options.ignore),
    ]
    source += "".join(f" --{key}={shlex.quote(value)}" for key, value in flags if value and source)
    pairs, method, notes = reading
    return of_pairs(pairs, baseline, candidate, source, elements, method, notes)


def of_pairs(
    pairs: Sequence[Pair],
    baseline: str,
    candidate: str,
    source: str = "",
    elements: str | None = None,
    method: str = "",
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
        judged.append(JudgedCase(pair, size, row | model_gain.weights_of(pair)))
    figures, gain = summarize(judged)._asdict(), model_gain.model_gain(judged)
    del figures["cases"]
    names = f"--baseline={shlex.quote(str(baseline))} --candidate={shlex.quote(str(candidate))}"
    return Comparison(
        baseline=baseline,
        candidate=candidate,
        cases=pd.DataFrame(case.row for case in judged),
        **figures,
        weighted=gain.weighted,
        model_speedup=gain.model_speedup,
        _for_the_model=gain.in_words(candidate),
        higher_is_better=any("rate" in pair.old or "rate" in pair.new for pair in pairs),
        _method=method,
        warnings=[*find_warnings(judged, baseline, candidate), *notes],
        _judged=judged,
        _command=source and f"{source} {names}",
    )


def _read_file(
    sheets: Iterator[sheet_reader.Sheet], names: tuple[str, str], options: Options
) -> ParsedTable:
    first = next(sheets)
    if (own := dump.restored(first, options.decimal)) is not None:
        if set(own) >= set(model_gain.COLUMNS):  # a store has no such columns, so they are text
            mark = options.decimal or decimal_mark(own["model_share"], first.delimiter) or "."
            for name in model_gain.COLUMNS:
                own[name] = [number(n[0], mark) if (n := split(c)) else math.nan for c in own[name]]
        return _read_own(own, names, options)
    return pairing.read(itertools.chain([first], sheets), names, options)


def _read_own(table: pd.DataFrame, names: tuple[str, str], options: Options) -> ParsedTable:
    if options.better == "higher" or options.parameters or options.ignore:
        raise InputError("labkit's own results take no --better, --parameter or --ignore")
    if options.time not in (None, "median_s"):
        column = _choice("time", options.time, [name for name in table if str(name)[-2:] == "_s"])
        table = table.assign(median_s=table[column], samples_s=None)
    return ParsedTable(_own_pairs(table, *names), "These are times: lower is better.")


def _own_pairs(table: pd.DataFrame, baseline: str, candidate: str) -> list[Pair]:
    if not pd.api.types.is_numeric_dtype(table["median_s"]) and len(table):
        raise InputError("the column 'median_s' must hold numbers, in seconds")
    variants = list(table["variant"].unique())
    for name in (baseline, candidate):
        if name not in variants:
            raise InputError(f"the table has no variant {name!r}; it has {variants}")
    # Times from two devices or two suites never meet in one ratio.
    keys = [name for name in ("case", "suite", "device") if name in table]
    latest: dict[tuple[object, ...], dict[str, Row]] = {}
    current: dict[tuple[object, ...], Row] = {}  # each variant's latest result on any case
    for row in table.to_dict("records"):
        key = tuple(row[name] for name in keys)
        latest.setdefault(key, {})[row["variant"]] = current[*key[1:], row["variant"]] = row
    pairs = []
    for key, rows in latest.items():
        row = next(iter(rows.values()))
        params, name = row.get("params"), str(row["case"])
        if isinstance(params, dict):
            name = label(params)
        else:
            params = pairing.settings_in(name)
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
    return comparability.why_outdated(row, current["code_hash"], comparability.settings_of(current))


def _settings(case: JudgedCase) -> Row:
    return {key: value for key, value in case.pair.keys.items() if key != "case"} | case.pair.params


def _choice(what: str, name: str, choices: list[str]) -> str:
    """In any letter case."""
    if name not in choices:
        name = next((each for each in choices if each.casefold() == str(name).casefold()), name)
    require_choice(what, name, choices or ["the cases' parameters, and they have none"])
    return name
