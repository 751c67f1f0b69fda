"""One device's allocations and frees: the total over time, and the blocks live at its peak."""

from collections import defaultdict
from typing import Any

import numpy as np

from labkit import units
from labkit.errors import shortened
from labkit.profiles.events.recording import CALL, NO_SPAN, OP, UNKNOWN, Recording
from labkit.profiles.tree import rounded

CPU = 0
UNPAIRED = -1
HELD_BEFORE = "(held before the profile)"

_DEVICE_TYPES = {CPU: "cpu", 1: "cuda", 6: "hip", 12: "xpu", 13: "mps"}  # c10's numbers
_MODULE = "nn.Module: "
_MAX_NAME_CHARS = 300
_CPU_NOTE = (
    "On a CPU, PyTorch counts only what it allocated under a profiler, so weights and inputs from "
    "before are not in these figures."
)


def by_device(recording: Recording) -> dict[str, np.ndarray]:
    """The events of each device, GPUs first."""
    events = recording.memory_events
    events = events[np.lexsort((events["device_index"], -events["device_type"]))]
    changes = np.diff(events["device_type"]) | np.diff(events["device_index"])
    parts = np.split(events, np.flatnonzero(changes) + 1) if len(events) else []
    return {_device_name(part[0]): part for part in parts}


def partners(events: np.ndarray) -> np.ndarray:
    """The row of each allocation's free, and of each free's allocation."""
    found = [UNPAIRED] * len(events)
    live: dict[float, list[int]] = defaultdict(list)
    # Without addresses, a free is taken to be of the latest block of its size.
    keys = np.where(events["address"] == UNKNOWN, -np.abs(events["bytes"]), events["address"])
    for row, (key, is_free) in enumerate(
        zip(keys.tolist(), (events["bytes"] < 0).tolist(), strict=True)
    ):
        if not is_free:
            live[key].append(row)
        elif live[key]:
            found[row] = live[key].pop()
            found[found[row]] = row
    return np.array(found, int)


def usage(
    recording: Recording, events: np.ndarray, max_points: int, max_blocks: int
) -> dict[str, Any]:
    """As JSON. Stores hold it too, so it may only ever gain keys."""
    sizes, paired = events["bytes"], partners(events)
    is_old = (sizes < 0) & (paired == UNPAIRED)  # a free of what was held before the profile
    if (events["allocated"] != UNKNOWN).all():
        allocated = np.append(max(events["allocated"][0] - sizes[0], 0), events["allocated"])
    else:
        allocated = np.cumsum(np.append(-sizes[is_old].sum(), sizes))
    times_ns = np.append(0, events["at_ns"])
    peak = int(allocated.argmax())  # so the events before this row have happened
    live = np.flatnonzero((sizes[:peak] > 0) & ((paired[:peak] >= peak) | (paired[:peak] < 0)))
    live = live[np.argsort(-sizes[live], kind="stable")]
    blocks = [_block(recording, events, row, paired[row]) for row in live[:max_blocks].tolist()]
    rest, held = live[max_blocks:], max(allocated[0] + sizes[:peak][is_old[:peak]].sum(), 0)
    unexplained = allocated[peak] - held - sizes[live].sum()
    for name, size_bytes in (
        (HELD_BEFORE, held),
        (f"({len(rest):,} smaller blocks)", sizes[rest].sum()),
        ("(allocation not recorded)", unexplained),
    ):
        if size_bytes > 0:
            times = {"allocated_us": None, "freed_us": None}
            blocks.append(
                {"bytes": int(size_bytes), "op": name, "shapes": "", "module": ""} | times
            )
    is_cpu = events["device_type"][0] == CPU
    notes = [_CPU_NOTE] if is_cpu else []
    if unexplained < 0:
        notes.append(
            f"The trace lacks some frees, so the blocks add up to {units.size(-unexplained)} more "
            "than the peak."
        )
    points = _outline(allocated, max_points)
    if len(points) < len(allocated):
        notes.append(
            f"The line has {len(points):,} of {len(allocated):,} points: the highest, the lowest "
            "and the last of each stretch. The peak is exact."
        )
    reserved = np.append(events["reserved"][0], events["reserved"])
    return {
        "duration_us": rounded(recording.end_ns / 1000),
        "before_bytes": int(allocated[0]),
        "peak_bytes": int(allocated[peak]),
        "peak_us": rounded(times_ns[peak] / 1000),
        "at_peak": sorted(blocks, key=lambda block: -block["bytes"]),
        "steps_ns": _whole(np.diff(times_ns[points], prepend=0)),
        "allocated": _whole(allocated[points]),
        "reserved": None if reserved.max() <= 0 else _whole(np.maximum(reserved[points], 0)),
        "notes": notes,
    }


def _device_name(event: np.void) -> str:
    kind = _DEVICE_TYPES.get(int(event["device_type"]), f"device type {event['device_type']}")
    return kind if event["device_index"] == UNKNOWN else f"{kind}:{event['device_index']}"


def _block(recording: Recording, events: np.ndarray, row: int, free: int) -> dict[str, Any]:
    spans, around = recording.spans, []
    span = int(events["parent"][row])
    while span != NO_SPAN:
        around.append((recording.name(span), recording.details[spans["detail"][span]]))
        span = int(spans["parent"][span])
    around.reverse()
    # The outermost op is the one that the model called: aten::linear, and not the aten::empty in
    # it. Autograd's and the compiler's own spans are ops too, but they say less.
    ops = [place for place, (_, detail) in enumerate(around) if detail.category == OP]
    named = [i for i in ops if "::" in around[i][0] and not around[i][0].startswith("autograd::")]
    place = (named or ops or [len(around)])[0]
    names = [name for name, _ in around]
    modules = [name.removeprefix(_MODULE) for name in names if name.startswith(_MODULE)]
    outside = modules or [name for name in names[:place] if name != CALL][-1:]
    return {
        "bytes": int(events["bytes"][row]),
        "op": shortened(names[place], _MAX_NAME_CHARS) if ops else "(outside any op)",
        "shapes": shortened(around[place][1].shapes_text, _MAX_NAME_CHARS) if ops else "",
        "module": shortened(" > ".join(outside), _MAX_NAME_CHARS),
        "allocated_us": rounded(events["at_ns"][row] / 1000),
        "freed_us": None if free == UNPAIRED else rounded(events["at_ns"][free] / 1000),
    }


def _outline(values: np.ndarray, limit: int) -> np.ndarray:
    """Which points to draw, so that no peak and no trough is lost."""
    if len(values) <= limit:
        return np.arange(len(values))
    length = -(-len(values) // max((limit - 1) // 3, 1))
    stretches = np.pad(values, (0, -len(values) % length), "edge").reshape(-1, length)
    firsts = np.arange(len(stretches)) * length
    points = [[0], firsts + stretches.argmax(1), firsts + stretches.argmin(1), firsts + length - 1]
    return np.unique(np.minimum(np.concatenate(points), len(values) - 1))


def _whole(values: np.ndarray) -> list[int]:
    return list(map(int, values.tolist()))
