"""The boxes that a timeline draws. Where there are too many, short neighbours become one."""

import bisect
from typing import Any

import numpy as np

from labkit import units
from labkit.errors import shortened
from labkit.profiles.events.idle import Window
from labkit.profiles.events.recording import Recording

_MAX_DEPTH = 128
_MAX_NAME_CHARS = 300
_LABEL_CHARS_PER_BOX = 5  # of the limit on boxes. Names repeat, so this is seldom reached.
# From 1 ns to past the longest trace.
_RESOLUTIONS_NS = [round(2 ** (step / 4)) for step in range(4 * 76)]


def boxes(recording: Recording, window: Window, lanes: list[int], limit: int) -> dict[str, Any]:
    """As JSON: `rows` of boxes for each of `lanes`, their `labels`, and `notes` on what is lost.

    A row has a column for each of: the time from the start of the box before, the duration, the
    label, the number of spans in the box, and the percentage of the box that they cover.
    """
    spans, starts, ends, rows, too_deep = _by_row(recording, window, lanes)
    notes = (
        [f"Spans nested over {_MAX_DEPTH} deep are not drawn: {too_deep:,}."] if too_deep else []
    )
    drawn: list[list[Any]] = [[] for _ in lanes]
    if not len(spans):
        return {"rows": drawn, "labels": [], "notes": notes}
    durations = ends - starts

    def firsts(resolution_ns: float) -> np.ndarray:
        """Short spans that start in one step of time share a box, so no longer gap is hidden."""
        is_short, steps = durations < resolution_ns, np.floor(starts / resolution_ns)
        joins = is_short[1:] & is_short[:-1] & (steps[1:] == steps[:-1]) & (rows[1:] == rows[:-1])
        return np.flatnonzero(np.append(True, ~joins))

    fitting = 0
    if len(spans) > limit:
        fitting = bisect.bisect_left(
            _RESOLUTIONS_NS[:-1], True, key=lambda ns: len(firsts(float(ns))) <= limit
        )
    resolution_ns = float(_RESOLUTIONS_NS[fitting])
    heads = firsts(resolution_ns)
    counts = np.diff(heads, append=len(spans))
    widths = np.maximum.reduceat(ends, heads) - starts[heads]
    covered = np.minimum(np.ceil(100 * np.add.reduceat(durations, heads) / widths), 100)
    if (merged := counts[counts > 1]).size:
        notes.append(
            f"{merged.sum():,} of {len(spans):,} spans, each under "
            f"{units.seconds(resolution_ns / 1e9)}, are merged with their neighbours. The figures "
            "are exact. To see each span, use timeline.between() or a Chrome trace."
        )
    longest = np.flatnonzero(durations == np.repeat(np.maximum.reduceat(durations, heads), counts))
    named = spans[longest[np.searchsorted(longest, heads)]]
    numbers, labels = _labels(recording, named, widths, limit * _LABEL_CHARS_PER_BOX)
    if nameless := np.count_nonzero(numbers == 0):
        notes.append(f"The names of the shortest boxes are left out: {nameless:,}.")
    for row in np.split(np.arange(len(heads)), np.flatnonzero(np.diff(rows[heads])) + 1):
        steps_ns = np.diff(starts[heads[row]], prepend=0)
        columns = steps_ns, widths[row], numbers[row], counts[row], covered[row]
        lane = rows[heads[row[0]]] // _MAX_DEPTH
        drawn[lane].append([list(map(int, column.tolist())) for column in columns])
    return {"rows": drawn, "labels": labels, "notes": notes}


def _by_row(
    recording: Recording, window: Window, lanes: list[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]:
    """The spans to draw, their starts, their ends and their rows; and how many are too deep."""
    spans, starts, ends = window.cut(recording.spans)
    places = np.full(len(recording.lanes), -1)
    places[lanes] = range(len(lanes))
    places = places[recording.spans["lane"][spans]]
    depths = np.array(recording.tree.depths)[recording.spans["node"][spans]] - 1
    depths[recording.on_streams()[spans]] = 0
    kept = np.flatnonzero((places >= 0) & (depths < _MAX_DEPTH))
    rows = places * _MAX_DEPTH + depths
    kept = kept[np.argsort(rows[kept], kind="stable")]
    too_deep = int(np.count_nonzero(places >= 0)) - len(kept)
    return spans[kept], starts[kept], ends[kept], rows[kept], too_deep


def _labels(
    recording: Recording, spans: np.ndarray, widths_ns: np.ndarray, limit_chars: int
) -> tuple[np.ndarray, list[tuple[str, str]]]:
    """Each box's label as a number, and the labels: a name, and a line about its inputs or op."""
    tree, chosen = recording.tree, recording.spans[spans]
    keys = chosen["node"].astype(np.int64) * len(recording.details) + chosen["detail"]
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    labels, numbers = {("(name left out)", ""): 0}, np.zeros(len(firsts), int)
    for group in np.argsort(-np.bincount(groups, widths_ns), kind="stable").tolist():
        span = chosen[firsts[group]]
        name, about = tree.names[span["node"]], recording.details[span["detail"]].shapes_text
        if recording.lanes[span["lane"]].is_stream:
            about = f"from {tree.names[tree.parents[span['node']]]}"
        label = shortened(name, _MAX_NAME_CHARS), shortened(about, _MAX_NAME_CHARS)
        if label not in labels and limit_chars > 0:
            limit_chars -= len(label[0]) + len(label[1])
            labels[label] = len(labels)
        numbers[group] = labels.get(label, 0)
    return numbers[groups], list(labels)
