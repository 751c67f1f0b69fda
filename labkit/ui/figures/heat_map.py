"""Speed-ups as a coloured table, with a cell for each setting and a panel for each size range."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from html import escape

from labkit import units
from labkit.results.compare.case_size import RANGES
from labkit.results.compare.comparison import Comparison
from labkit.results.compare.summary import JudgedCase, geomean, with_ratio
from labkit.ui.markup import ROOT, muted, style

_Key = tuple[str, ...]

_GAIN, _LOSS = "18 183 106", "240 68 56"
_FULL_GAIN, _FULL_LOSS = 32, 2  # a loss reaches its full colour sooner, so that none is overlooked
_MOST_OPACITY = 0.55  # more would leave the dark theme's text under 4.5:1
_MOST_COLUMNS = 36  # as many as fit a notebook's width


def heat_map(comparison: Comparison) -> str:
    cases = comparison._judged
    names = list(dict.fromkeys(key for case in cases for key in _settings(case)))
    values = {
        name: list(dict.fromkeys(_settings(c).get(name, "") for c in cases)) for name in names
    }
    names = [name for name in names if len(values[name]) > 1]
    # The last parameters run across, as many as fit, but the first always runs down.
    cut = min(1, len(names))
    while math.prod(len(values[name]) for name in names[cut:]) > _MOST_COLUMNS:
        cut += 1
    down, across = names[:cut], names[cut:]

    def keys(among: list[str]) -> list[_Key]:
        def order(key: _Key) -> list[int]:
            return [values[name].index(value) for name, value in zip(among, key, strict=True)]

        return sorted({_key(case, among) for case in cases}, key=order)

    cells: dict[tuple[str, _Key, _Key], list[JudgedCase]] = defaultdict(list)
    for case in cases:
        cells[case.range, _key(case, down), _key(case, across)].append(case)
    rows, columns = keys(down), keys(across)
    body = _header(across, columns)
    for size in (*RANGES[::-1], ""):
        if not any(case.range == size for case in cases):
            continue
        title = f"{size} elements" if size else "unknown size"
        body += f'<tr><th class="lk-size" colspan="{len(columns) + 1}">{title}</th></tr>'
        for row in rows:
            inner = "".join(_cell(cells.get((size, row, column), [])) for column in columns)
            body += f"<tr><th>{escape(' '.join(row))}</th>{inner}</tr>"
    legend = f"Speed-up of {comparison.candidate} over {comparison.baseline}. Red is slower. "
    legend += "A cell of several cases has their geometric mean. ✕ failed. "
    if any(map(_is_delegated, cases)):
        legend += "† is the baseline's own code."
    return f'{style()}<div class="{ROOT} lk-heat">{muted(legend)}<table>{body}</table></div>'


def _settings(case: JudgedCase) -> dict[str, str]:
    params = case.pair.params.items()
    return {key: str(value) for key, value in params if key not in case.size.sides}


def _key(case: JudgedCase, names: Sequence[str]) -> _Key:
    settings = _settings(case)
    return tuple(settings.get(name, "") for name in names)


def _header(names: Sequence[str], columns: Sequence[_Key]) -> str:
    lines = []
    for level, name in enumerate(names, 1):
        groups = itertools.groupby(column[:level] for column in columns)
        cells = (f'<th colspan="{len(list(run))}">{escape(key[-1])}</th>' for key, run in groups)
        lines.append(f'<tr class="lk-across"><th>{escape(name)}</th>{"".join(cells)}</tr>')
    return "".join(lines)


def _cell(cases: Sequence[JudgedCase]) -> str:
    hint = "\n".join(f"{c.pair.name}: {c.row['reason'] or units.times(c.speedup)}" for c in cases)
    failed = any(
        row.get("status", "ok") not in ("ok", "skipped")
        for case in cases
        for row in (case.pair.old, case.pair.new)
    )
    text, shade = "", "none"
    if timed := with_ratio(cases):
        ratio = geomean(timed)
        hue, full = (_GAIN, _FULL_GAIN) if ratio >= 1 else (_LOSS, _FULL_LOSS)
        shade = f"rgb({hue} / {_MOST_OPACITY * min(1, abs(math.log(ratio, full))):.0%})"
        text = f"{ratio:.{0 if ratio >= 9.95 else 1}f}" if ratio >= 0.995 else units.digits(ratio)
    if any(map(_is_delegated, cases)):
        text += "†"
    if failed:
        text += "✕"
    return f'<td title="{escape(hint)}" style="background:{shade}">{text}</td>'


def _is_delegated(case: JudgedCase) -> bool:
    return case.pair.new.get("delegated") is True
