"""A profile as a store holds it: the tree, with its events or else a summary of them."""

from typing import Any

import numpy as np

from labkit.profiles.events.memory import Memory
from labkit.profiles.events.recording import (
    MEMORY_EVENT,
    NO_SPAN,
    SPAN,
    Detail,
    Lane,
    Recording,
    frozen,
)
from labkit.profiles.events.timeline import Timeline
from labkit.profiles.flame_page import MAX_BOXES_IN_TABS
from labkit.profiles.formats.packed_json import pack, unpack
from labkit.profiles.ops import OpCalls
from labkit.profiles.profile import Profile
from labkit.profiles.tree import Tree

_MAX_EVENTS = 10_000  # about 110 KB
_MAX_OP_CALLS = 2000
# These columns mostly rise, so their differences are short.
_RISING = {"start_ns", "at_ns", "parent"}


def to_json(profile: Profile) -> dict[str, Any]:
    """This may only ever gain keys."""
    stored, recording = profile._tree.to_json(), profile._recording
    if recording is None:
        return stored
    if len(recording.spans) + len(recording.memory_events) <= _MAX_EVENTS:
        events = {
            "lanes": recording.lanes,
            "details": recording.details,
            "spans": _columns(recording.spans),
            "memory_events": _columns(recording.memory_events),
        }
        return stored | {"events": pack(events)}
    calls = sorted(profile._calls, key=lambda each: -each.total[profile.weights[0]])
    summary = {"calls": calls[:_MAX_OP_CALLS], "calls_left_out": len(calls[_MAX_OP_CALLS:])}
    return stored | {"summary": pack(summary | profile._over_time(MAX_BOXES_IN_TABS)._asdict())}


def from_json(stored: dict[str, Any], title: str, warnings: list[str]) -> Profile:
    """Raises ValueError, LookupError or TypeError if it is damaged."""
    tree = Tree.from_json(stored)
    if "events" in stored:
        return Profile(tree, title, warnings, _recording(tree, unpack(stored["events"])))
    profile = Profile(tree, title, warnings)
    if "summary" in stored:
        summary = unpack(stored["summary"])
        profile._calls = [OpCalls(*map(frozen, each[:-2]), *each[-2:]) for each in summary["calls"]]
        profile._timeline = summary["timeline"] and Timeline(title, summary["timeline"])
        profile._memory = summary["memory"] and Memory(title, summary["memory"])
        if left_out := summary["calls_left_out"]:
            profile.warnings.append(f"Ops that took little time were not stored: {left_out:,}.")
    return profile


def _recording(tree: Tree, stored: dict[str, Any]) -> Recording:
    lanes = [Lane(*lane) for lane in stored["lanes"]]
    details = [Detail(*frozen(detail)) for detail in stored["details"]]
    spans, events = _table(stored["spans"], SPAN), _table(stored["memory_events"], MEMORY_EVENT)
    # A store may come from elsewhere, and a span inside itself would be followed for ever.
    for numbers, least, limit in (
        (spans["parent"], NO_SPAN, np.arange(len(spans))),
        (spans["node"], 0, len(tree.names)),
        (spans["lane"], 0, len(lanes)),
        (spans["detail"], 0, len(details)),
        (events["parent"], NO_SPAN, len(spans)),
        (events["lane"], 0, len(lanes)),
    ):
        if ((numbers < least) | (numbers >= limit)).any():
            raise ValueError("an event refers to what is not there")
    return Recording(tree, lanes, details, spans, events)


def _columns(table: np.ndarray) -> dict[str, list[int]]:
    columns = {name: table[name] for name in table.dtype.names or ()}
    columns |= {name: np.diff(columns[name], prepend=0) for name in _RISING & set(columns)}
    return {name: list(map(int, column.tolist())) for name, column in columns.items()}


def _table(columns: dict[str, list[int]], dtype: np.dtype) -> np.ndarray:
    table = np.empty(len(columns["lane"]), dtype)
    for name in dtype.names or ():
        column = np.array(columns[name], float)
        table[name] = column.cumsum() if name in _RISING else column
    return table
