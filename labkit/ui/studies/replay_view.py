"""A replayed allocation trace in a notebook: its table, its bytes over time, its flame graphs."""

from html import escape

from labkit import units
from labkit.bench.studies.replay import Outcome, Replay
from labkit.memory.traces.play import ALL_CURES, BASELINE
from labkit.profiles import flame_page
from labkit.results import formatting
from labkit.results.result_rows import Row
from labkit.ui import markup
from labkit.ui.figures import charts, plotting

_FLAMES = "The allocator's flame graph, before and after"


def outputs(replay: Replay, *, opened: bool) -> list[dict[str, object]]:
    shown: list[dict[str, object]] = [{"text/html": table(replay)}]
    if replay.timelines:
        shown.append(plotting.bundle(charts.reserved(replay.timelines)))
    if profiles := [profile.by("host") for profile in replay.profiles()]:
        before, after = profiles
        views = [before._view(BASELINE), after._view(ALL_CURES)]
        graph = flame_page.embedded([*views, before.diff(after)._view((BASELINE, ALL_CURES))])
        shown.append({"text/html": markup.collapsible(_FLAMES, graph, opened=opened)})
    return shown


def table(replay: Outcome, *, recorded: bool = False) -> str:
    grid = markup.grid(
        ["", "allocating", "", "whole replay", "", *formatting.POOL_FIGURES],
        (
            [
                markup.dot(index) + escape(row["policy"]),
                *_time(row, "allocate"),
                *_time(row, "whole"),
                *formatting.pool_figures(row),
            ]
            for index, row in enumerate(replay.rows)
        ),
    )
    title = markup.recorded_badge(recorded)
    title += f"{escape(replay.title)} {markup.muted('on ' + replay.facts['device'])}"
    remarks = "".join(f"<li>{escape(remark)}</li>" for remark in replay.remarks())
    warnings = "".join(map(markup.warning, replay.facts["warnings"]))
    return (
        f'{markup.style()}<div class="{markup.ROOT}"><div class="lk-title">{title}</div>'
        f"{markup.muted(replay.heading())}{grid}"
        f'<ul class="lk-remarks">{remarks}</ul>{warnings}</div>'
    )


def _time(row: Row, what: str) -> list[str]:
    against = formatting.speedup_over_naive(row, what)
    return [
        units.seconds(row[f"{what}_s"]),
        against and markup.tag(against, row[f"{what}_verdict"]),
    ]
