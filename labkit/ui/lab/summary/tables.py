"""A board's comparisons as HTML: the figures over all its cases, and what to doubt in them."""

from collections.abc import Sequence
from html import escape

from labkit.results.compare import export
from labkit.results.compare.comparison import Comparison
from labkit.results.compare.summary import Summary
from labkit.results.formatting import plural
from labkit.ui import markup
from labkit.ui.lab.board import Board
from labkit.ui.lab.summary import verdict


def static(board: Board) -> str:
    comparisons = list(board.comparisons().values())
    if not comparisons:
        return ""
    panels = [
        panel(each) + markup.collapsible("As Markdown", markdown(each)) for each in comparisons
    ]
    if len(comparisons) > 1:
        titles = [_title(each) + _count(each) for each in comparisons]
        panels = [overview(comparisons), *map(markup.collapsible, titles, panels)]
    return markup.collapsible(heading(board), f'<div class="lk-summary">{"".join(panels)}</div>')


def heading(board: Board) -> str:
    """Of the fold. The warnings are those that the verdict counts."""
    leader = verdict.leader(board)
    return "Summary" + (_count(leader) if leader else "")


def overview(comparisons: Sequence[Comparison]) -> str:
    lines = [(each.candidate, each._lines()[0][1]) for each in comparisons]
    return _grid(f"speed-up over {comparisons[0].baseline}", lines)


def panel(comparison: Comparison, by: Sequence[str] = ()) -> str:
    return (
        _grid(_title(comparison), comparison._lines(by))
        + f"<div>{escape(comparison._for_the_model)}</div>"
        + f"<div>{markup.muted(comparison._footnote())}</div>"
        + "".join(map(markup.warning, comparison.warnings))
    )


def markdown(comparison: Comparison, by: Sequence[str] = ()) -> str:
    text = escape(comparison.to_markdown(by=by))
    return f'<pre class="lk-markdown" title="A click selects it all">{text}</pre>'


def _grid(corner: str, lines: Sequence[tuple[str, Summary]]) -> str:
    def cells(name: str, summary: Summary) -> list[str]:
        count, geomean, *rest, regressions = export.figures(summary)
        lost = markup.tag(regressions, "slower") if summary.regressions else regressions
        return [escape(name), count, f"<b>{geomean}</b>", *rest, lost]

    return markup.grid([corner, *export.HEADINGS], (cells(*line) for line in lines))


def _title(comparison: Comparison) -> str:
    return f"{comparison.candidate} over {comparison.baseline}"


def _count(comparison: Comparison) -> str:
    count = len(comparison.warnings)
    return f" · ⚠ {plural(count, 'warning')}" if count else ""
