"""speedscope's file format. labkit writes the evented kind, which repeats no stack."""

import json
import math
from collections.abc import Iterator
from typing import Any

from labkit.errors import InputError, one_line
from labkit.profiles.tree import ROOT, UNITS, Tree, rounded
from labkit.text_files import quoted

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"
_UNITS = {"us": "microseconds", "bytes": "bytes", "samples": "none"}
_WEIGHTS = {  # by unit, with the factor to labkit's
    "nanoseconds": ("host", 1e-3),
    "microseconds": ("host", 1),
    "milliseconds": ("host", 1e3),
    "seconds": ("host", 1e6),
    "bytes": ("bytes", 1),
    "none": ("samples", 1),
}


def read_speedscope(document: dict[str, Any]) -> Tree:
    """Several profiles, such as a program's threads, are a frame each."""
    tree, profiles = Tree(), document["profiles"]
    try:
        frames = document["shared"]["frames"]
        names = {at: str(frame["name"]) or "(unnamed)" for at, frame in enumerate(frames)}
        for profile in profiles:
            weight, factor = _WEIGHTS[profile["unit"]]
            weight = "device" if profile.get("weight") == "device" else weight
            root = tree.child(ROOT, str(profile["name"])) if len(profiles) > 1 else ROOT
            read = {"sampled": _sampled, "evented": _evented}[profile["type"]]
            for node, amount in read(profile, names, tree, root):
                if not 0 <= amount * factor < math.inf:
                    raise InputError(f"a weight or a step in time is {quoted(amount)}")
                if amount and node != root:  # an empty stack is idle
                    tree.own[weight][node] += amount * factor
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        what = f"{error} is missing or unknown" if type(error) is KeyError else one_line(error)
        raise InputError(f"it is not a whole speedscope file: {what}") from None
    return tree


def _sampled(
    profile: dict[str, Any], names: dict[int, str], tree: Tree, root: int
) -> Iterator[tuple[int, float]]:
    for stack, amount in zip(profile["samples"], profile["weights"], strict=True):
        node = root
        for frame in stack:
            node = tree.child(node, names[frame])
        yield node, amount


def _evented(
    profile: dict[str, Any], names: dict[int, str], tree: Tree, root: int
) -> Iterator[tuple[int, float]]:
    node, at = root, profile["startValue"]
    for event in profile["events"]:
        yield node, event["at"] - at
        name, at = names[event["frame"]], event["at"]
        if event["type"] == "O":
            node = tree.child(node, name)
        elif node != root and tree.names[node] == name:
            node = tree.parents[node]
        else:
            raise InputError(f"{quoted(name)} is closed, but is not the open frame")
    if node != root:
        yield node, profile["endValue"] - at


def speedscope(tree: Tree, weight: str, title: str) -> str:
    frames: dict[str, int] = {}
    events, at = [], 0.0
    for node, entering in tree.walk(tree.totals(weight)):
        frame = frames.setdefault(tree.names[node], len(frames))
        events.append({"type": "O" if entering else "C", "frame": frame, "at": rounded(at)})
        if entering:
            at += tree.own[weight].get(node, 0)
    profile = {
        "type": "evented",
        "name": title,
        "unit": _UNITS[UNITS[weight]],
        "weight": weight,  # labkit's own key: the unit does not tell device time from host time
        "startValue": 0,
        "endValue": rounded(at),
        "events": events,
    }
    shared = {"frames": [{"name": name} for name in frames]}
    return json.dumps(
        {"$schema": _SCHEMA, "exporter": "labkit", "shared": shared, "profiles": [profile]}
    )
