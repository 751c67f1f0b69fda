"""A comparison in words, as Markdown and as CSV. Names stay text: never markup, never a formula.

Markdown is for a pull request, so it names no folder of this machine.
"""

import contextlib
import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence

from labkit import units
from labkit.results import comparability, formatting
from labkit.results.compare.local_paths import without_folders
from labkit.results.compare.summary import JudgedCase, Summary, with_ratio
from labkit.results.result_rows import Row

HEADINGS = ("cases", "geometric mean", "95%", "median", "total time", "worst", "regressions")
MOST_CASES = 60  # beyond this the worst are listed, which a summary would hide

_MOST_CONDITIONS = 4
_MARKUP = re.compile(r"[\\`*_\[\]|~#!$]")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")


def figures(summary: Summary) -> list[str]:
    """Under HEADINGS."""
    return [
        str(summary.cases),
        units.times(summary.geomean),
        _spread(summary.geomean_low, summary.geomean_high),
        *map(units.times, (summary.median, summary.total_ratio, summary.worst)),
        str(summary.regressions) if summary.cases else units.MISSING,
    ]


def footnote(cases: Sequence[JudgedCase], worst_case: str, method: str) -> str:
    """What the figures alone do not say."""
    sources = list(dict.fromkeys(case.size.source for case in cases if case.size.source))
    parts = [
        method,
        worst_case and f"The worst case is {worst_case}.",
        f"Size comes from: {max(sources, key=len)}." if sources else "Sizes are unknown.",
    ]
    if any(math.isnan(case.row["speedup_low"]) for case in with_ratio(cases)):
        parts.append("Without samples there is no interval, and a regression may be noise.")
    return " ".join(filter(None, parts))


def conditions(cases: Sequence[JudgedCase]) -> str:
    """What the cases ran on. Anyone's table may name a device, or nothing."""

    def of_row(row: Row) -> str:
        environment = row.get("environment")
        if isinstance(environment, str):  # as an export holds it
            with contextlib.suppress(ValueError, RecursionError):
                environment = json.loads(environment)
        if isinstance(environment, dict) and {"device", "metric"} <= set(row):
            settings = comparability.settings_of(row)
            return formatting.conditions(row | {"environment": environment, "settings": settings})
        return device if isinstance(device := row.get("device"), str) else ""

    sides = (side for case in with_ratio(cases) or cases for side in (case.pair.old, case.pair.new))
    found = list(dict.fromkeys(filter(None, map(of_row, sides))))
    more = f"; and {len(found) - _MOST_CONDITIONS} more" if found[_MOST_CONDITIONS:] else ""
    return f"Measured on {'; '.join(found[:_MOST_CONDITIONS])}{more}." if found else ""


def case_listing(cases: Sequence[JudgedCase]) -> list[list[str]]:
    """Name, both times, speed-up, interval and verdict of all the cases, or of the worst."""
    if len(cases) > MOST_CASES:
        cases = sorted(cases, key=lambda case: 0 if case.row["reason"] else case.speedup)

    def time(side: Row) -> str:
        value = side.get("median_s", math.nan)
        plain = not side.get("has_unit", True) and units.known(value)
        return side.get("rate_text") or (f"{value:.4g}" if plain else units.seconds(value))

    return [
        [
            case.pair.name,
            time(case.pair.old),
            time(case.pair.new),
            units.times(case.speedup),
            _spread(case.row["speedup_low"], case.row["speedup_high"]),
            case.row["reason"] or case.row["verdict"] * units.known(case.row["speedup_low"]),
        ]
        for case in cases[:MOST_CASES]
    ]


def listing_title(cases: Sequence[JudgedCase]) -> str:
    many = len(cases) > MOST_CASES
    return f"The worst {MOST_CASES} of {len(cases)} cases" if many else "Every case"


def markdown(
    baseline: str,
    candidate: str,
    lines: Sequence[tuple[str, Summary]],
    notes: Sequence[str],
    warnings: Sequence[str],
    cases: Sequence[JudgedCase],
    command: str,
) -> str:
    headings = ["case", baseline, candidate, "speed-up", "95%", "verdict"]
    parts = [
        f"**Speed-up of {escaped(candidate)} over {escaped(baseline)}**",
        grid(["", *HEADINGS], ([name, *figures(summary)] for name, summary in lines)),
        *map(escaped, notes),
        "\n".join(f"- ⚠ {escaped(warning)}" for warning in warnings),
        f"<details><summary>{listing_title(cases)}</summary>",
        grid(headings, case_listing(cases)),
        "</details>",
    ]
    if command:
        command = without_folders(command)
        fence = "`" * max([2, *map(len, re.findall("`+", command))]) + "`"
        parts.append(f"{fence}sh\n{command}\n{fence}")
    return "\n\n".join(filter(None, parts)) + "\n"


def as_csv(rows: Sequence[Row]) -> str:
    def cell(value: object) -> object:
        if isinstance(value, float):
            return value if math.isfinite(value) else ""
        return value if type(value) is int else _no_formula(str(value))

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    header = list(dict.fromkeys(name for row in rows for name in row))
    writer.writerows([header, *([cell(row.get(name, "")) for name in header] for row in rows)])
    return text.getvalue()


def _spread(low: float, high: float) -> str:
    return f"{units.digits(low)}–{units.digits(high)}" if units.known(low) else units.MISSING


def grid(header: Sequence[str], rows: Iterable[Sequence[str]], *, aligned: bool = False) -> str:
    """An `aligned` one can be read in a terminal as it is."""
    top, *rest = (
        [escaped(_no_formula(without_folders(str(cell)))) for cell in row]
        for row in (header, *rows)
    )
    rule = ["---", *["---:"] * (len(header) - 1)]
    lines = [top, rule, *rest]
    if aligned:
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in lines]
    return "\n".join(f"| {' | '.join(row)} |" for row in lines)


def _no_formula(text: str) -> str:
    """A table is pasted into spreadsheets too, which take a leading apostrophe to mean text."""
    return f"'{text}" if _FORMULA.match(text) else text


def escaped(text: str) -> str:
    text = " ".join(without_folders(str(text)).split())
    text = "".join(char for char in text if char.isprintable())
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKUP.sub(r"\\\g<0>", text)
