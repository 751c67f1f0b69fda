"""speedscope's file format. Its evented kind, which unlike the sampled repeats no stack."""

import json

from labkit.profiles._tree import UNITS, Tree, rounded

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"
_UNITS = {"us": "microseconds", "bytes": "bytes", "samples": "none"}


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
        "startValue": 0,
        "endValue": rounded(at),
        "events": events,
    }
    shared = {"frames": [{"name": name} for name in frames]}
    return json.dumps(
        {"$schema": _SCHEMA, "exporter": "labkit", "shared": shared, "profiles": [profile]}
    )
