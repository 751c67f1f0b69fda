"""How long each thread and stream was busy, and its longest gaps."""

import bisect
from typing import Any, NamedTuple

import numpy as np

from labkit.errors import shortened
from labkit.profiles.events.recording import LAUNCH, NO_SPAN, OP, Recording
from labkit.profiles.tree import rounded

_MAX_LANES = 100
_GAPS_PER_LANE = 10
_MAX_NAME_CHARS = 300


class Window(NamedTuple):
    start_ns: float
    end_ns: float

    def cut(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of the spans that reach into it, and their starts and ends within it."""
        starts, ends = spans["start_ns"], spans["start_ns"] + spans["duration_ns"]
        rows = np.flatnonzero((ends > self.start_ns) & (starts < self.end_ns) & (ends > starts))
        return rows, np.maximum(starts[rows], self.start_ns), np.minimum(ends[rows], self.end_ns)


def figures(recording: Recording, window: Window) -> dict[str, Any]:
    """As JSON. Streams come first, and a lane's `number` is its place in the recording."""
    rows, starts, ends = window.cut(recording.spans)
    lanes, on_stream = recording.spans["lane"][rows], recording.on_streams()[rows]
    # Modules and annotations cover a PyTorch thread from end to end, and would hide every gap.
    is_call = recording.in_categories(OP, LAUNCH)[rows]
    is_work = is_call | (np.bincount(lanes, is_call) == 0)[lanes]
    length_ns = window.end_ns - window.start_ns
    listed, left_out = _listed(recording, lanes, ends - starts)
    threads = [number for number in listed if not recording.lanes[number].is_stream]
    described, gaps = [], []
    for number, name in zip(listed, _names(recording, listed), strict=True):
        first, last = np.searchsorted(lanes, [number, number + 1])
        work = first + np.flatnonzero(is_work[first:last])
        gap_starts, gap_ends = _gaps(starts[work], ends[work], window)
        gaps_ns = gap_ends - gap_starts
        described.append(
            {
                "number": number,
                "lane": name,
                "kind": "stream" if recording.lanes[number].is_stream else "thread",
                "spans": int(last - first),
                "busy_us": _us(length_ns - gaps_ns.sum()),
                "idle_us": _us(gaps_ns.sum()),
            }
        )
        longest = np.argsort(-gaps_ns, kind="stable")[: np.count_nonzero(gaps_ns)]
        for place in longest[:_GAPS_PER_LANE].tolist():
            following = int(rows[work[place]]) if place < len(work) else NO_SPAN
            gap = Window(gap_starts[place], gap_ends[place])
            neighbour = int(rows[work[min(place, len(work) - 1)]])
            gaps.append(
                {
                    "lane": name,
                    "start_us": _us(gap.start_ns),
                    "duration_us": _us(gaps_ns[place]),
                    "next": _name(recording, following),
                    "host": _on_host(recording, neighbour, threads, gap),
                }
            )
    main = np.flatnonzero(on_stream if recording.on_streams().any() else is_work)
    main = main[np.argsort(starts[main], kind="stable")]
    gap_starts, gap_ends = _gaps(starts[main], ends[main], window)
    return {
        "start_us": _us(window.start_ns),
        "duration_us": _us(length_ns),
        "busy_us": _us(length_ns - (gap_ends - gap_starts).sum()),
        "of": "GPU" if recording.on_streams().any() else "host",
        "lanes": described,
        "gaps": sorted(gaps, key=lambda gap: -gap["duration_us"]),
        "notes": [f"Threads and streams with little in them are left out: {left_out:,}."]
        if left_out
        else [],
    }


def _listed(
    recording: Recording, lanes: np.ndarray, durations_ns: np.ndarray
) -> tuple[list[int], int]:
    """The lanes with the most time in them, and how many others there are."""
    totals_ns = np.bincount(lanes, durations_ns, len(recording.lanes))
    is_thread = np.array([not lane.is_stream for lane in recording.lanes], bool)
    order = np.lexsort((-totals_ns, is_thread))
    used = order[totals_ns[order] > 0].tolist()
    return used[:_MAX_LANES], len(used[_MAX_LANES:])


def _names(recording: Recording, numbers: list[int]) -> list[str]:
    """Distinct: every GPU has a stream 7, and a pool's threads may share a name."""
    lanes = [recording.lanes[number] for number in numbers]
    names: list[str] = []
    for lane in lanes:
        name = lane.name.strip()
        if any(each.is_stream == lane.is_stream and each.process != lane.process for each in lanes):
            name = f"{'GPU' if lane.is_stream else 'process'} {lane.process}, {name}"
        name = first = shortened(name, _MAX_NAME_CHARS)
        count = 1
        while name in names:
            name = f"{first} ({(count := count + 1)})"
        names.append(name)
    return names


def _gaps(starts: np.ndarray, ends: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """The start and end of the gap before each span, and of that after the last. Some are empty."""
    reached = np.maximum.accumulate(np.append(window.start_ns, ends))
    return reached, np.maximum(np.append(starts, window.end_ns), reached)


def _on_host(recording: Recording, neighbour: int, threads: list[int], gap: Window) -> str:
    """What the gap's own thread was in. For a stream, that is the thread that launched the kernel
    beside the gap, or else any other.
    """
    spans = recording.spans
    lanes = [spans["lane"][neighbour]]
    if recording.lanes[lanes[0]].is_stream:
        launch = spans["parent"][neighbour]
        lanes = threads if launch == NO_SPAN else [spans["lane"][launch], *threads]
    row = next((row for lane in lanes if (row := _covering(spans, lane, gap)) != NO_SPAN), NO_SPAN)
    if row != NO_SPAN and recording.details[spans["detail"][row]].category == LAUNCH:
        around = _name(recording, spans["parent"][row])
        return f"{_name(recording, row)} in {around}" if around else _name(recording, row)
    return _name(recording, row)


def _covering(spans: np.ndarray, lane: int, gap: Window) -> int:
    """The lane's innermost span that covers half of the gap. Any such span covers its middle."""
    lanes, starts_ns = spans["lane"], spans["start_ns"]
    middle_ns = (gap.start_ns + gap.end_ns) / 2
    row = (
        bisect.bisect(range(len(spans)), (lane, middle_ns), key=lambda i: (lanes[i], starts_ns[i]))
        - 1
    )
    if row < 0 or lanes[row] != lane:
        return NO_SPAN
    while row != NO_SPAN:
        end_ns = min(starts_ns[row] + spans["duration_ns"][row], gap.end_ns)
        if end_ns - max(starts_ns[row], gap.start_ns) >= middle_ns - gap.start_ns:
            break
        row = int(spans["parent"][row])
    return row


def _name(recording: Recording, row: int) -> str:
    return "" if row == NO_SPAN else shortened(recording.name(row), _MAX_NAME_CHARS)


def _us(time_ns: float) -> float:
    return rounded(time_ns / 1000)
