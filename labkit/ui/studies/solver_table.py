"""The conv suite's table: a narrow cell for each solver and shape, and the skipped lines."""

import itertools
from html import escape

from labkit import units
from labkit.errors import shortened
from labkit.results import formatting
from labkit.ui.lab.board import Board, Entry
from labkit.ui.markup import collapsible, muted, problem, tag

LEGEND = (
    "Each cell: the time, the speed-up (grey if within noise), and the workspace, which leaves "
    "out the vendor's own scratch memory. "
    "The winner is framed, and ◆ marks the choice without tuning."
)
_MAX_REASONS, _MAX_LISTED_CHARS = 20, 2000  # a training run's log has a great many lines


def cells(board: Board, entry: Entry) -> str:
    if not entry.latest:
        return muted("not measured") + problem(entry.failure)
    inner = "".join(_cell(entry, name) for name in board.variants)
    # Under the row, since its cells are too narrow.
    reasons = formatting.remarks([{**row, "warnings": []} for row in entry.latest.values()])
    notes = (f"{name}: {note}" if name else note for name, note in entry.notes().items())
    problems = "".join(map(problem, [*reasons, entry.failure, *notes]))
    return f'<div class="lk-cells lk-matrix">{inner}</div>{problems}'


def _cell(entry: Entry, name: str) -> str:
    row, earlier = entry.latest.get(name), entry.earlier.get(name)
    heading = f'<div class="lk-name">{escape(name)}</div>'
    if row is None or row["status"] == "skipped":
        return f'<div class="lk-skipped">{muted("·")}</div>'
    if row["status"] == "ok":
        badge = row["verdict"] and tag(units.times(row["speedup"]), row["verdict"])
    else:
        badge = tag(formatting.STATUS.get(row["status"], "failed"), "bad")
    if not row["n"]:
        return f"<div>{heading}{badge}</div>"
    lines = [
        f'<span class="lk-time">{units.seconds(row["median_s"])}</span> {badge}',
        muted(units.size(row["workspace_bytes"]) + (" ◆" if row["default"] else "")),
    ]
    if earlier and earlier["n"]:
        lines.append(muted(f"earlier {units.seconds(earlier['median_s'])}"))
    hint = escape(" ".join([f"95%: {formatting.spread(row)}.", *row["warnings"]]))
    kind = "lk-winner" if row["winner"] else ""
    inner = "</div><div>".join(lines)
    return f'<div class="{kind}" title="{hint}">{heading}<div>{inner}</div></div>'


def skipped(board: Board) -> str:
    if not board.skipped:
        return ""
    by_reason: dict[str, list[str]] = {}
    for text in board.skipped:
        line, _, reason = text.partition(": ")
        by_reason.setdefault(reason, []).append(line.removeprefix("line "))
    items = "".join(
        f"<li>{escape(reason)}: {muted(shortened(_lines(numbers), _MAX_LISTED_CHARS))}</li>"
        for reason, numbers in itertools.islice(by_reason.items(), _MAX_REASONS)
    )
    summary = f"Skipped {len(board.skipped)} of the command lines"
    return collapsible(summary, f'<ul class="lk-remarks">{items}</ul>', opened=True)


def _lines(numbers: list[str]) -> str:
    noun = "lines" if len(numbers) > 1 else "line"
    return f"{noun} {', '.join(numbers)}"
