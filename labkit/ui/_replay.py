"""A replayed allocation trace in a notebook: its table, its bytes over time, its flame graphs."""

from html import escape

from labkit import _units
from labkit.bench._replay import Outcome, Replay
from labkit.memory._play import ALL_CURES, BASELINE
from labkit.profiles import _page
from labkit.results import _words
from labkit.results._rows import Row
from labkit.ui import _figures, _html, _plot

_FLAMES = "The allocator's flame graph, before and after"


def outputs(replay: Replay, *, opened: bool) -> list[dict[str, object]]:
    shown: list[dict[str, object]] = [{"text/html": table(replay)}]
    if replay.timelines:
        shown.append(_plot.bundle(_figures.reserved(replay.timelines)))
    if profiles := [profile.by("host") for profile in replay.profiles()]:
        before, after = profiles
        views = [before._view(BASELINE), after._view(ALL_CURES)]
        graph = _page.embedded([*views, before.diff(after)._view((BASELINE, ALL_CURES))])
        shown.append({"text/html": _html.folded(_FLAMES, graph, opened=opened)})
    return shown


def table(replay: Outcome, *, recorded: bool = False) -> str:
    grid = _html.grid(
        ["", "allocating", "", "whole replay", "", *_words.POOL_FIGURES],
        (
            [
                _html.dot(index) + escape(row["policy"]),
                *_time(row, "allocate"),
                *_time(row, "whole"),
                *_words.pool_figures(row),
            ]
            for index, row in enumerate(replay.rows)
        ),
    )
    title = _html.recorded_badge(recorded)
    title += f"{escape(replay.title)} {_html.soft('on ' + replay.facts['device'])}"
    remarks = "".join(f"<li>{escape(remark)}</li>" for remark in replay.remarks())
    warnings = "".join(map(_html.warning, replay.facts["warnings"]))
    return (
        f'{_html.style()}<div class="lk"><div class="lk-title">{title}</div>'
        f'{_html.soft(replay.heading())}{grid}<ul class="lk-remarks">{remarks}</ul>{warnings}</div>'
    )


def _time(row: Row, what: str) -> list[str]:
    against = _words.against_naive(row, what)
    return [
        _units.seconds(row[f"{what}_s"]),
        against and _html.tag(against, row[f"{what}_verdict"]),
    ]
