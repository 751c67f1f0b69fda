"""Profiles as a page that loads nothing. The scripts in viewer/ draw the data made here."""

import functools
import json
from collections import Counter
from collections.abc import Sequence
from html import escape
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from labkit.errors import shortened
from labkit.offline_html import document
from labkit.profiles.formats.packed_json import pack
from labkit.profiles.tree import ROOT, UNITS, Tree, rounded

# Of a timeline: for a profile on its own, and for one of a report's many.
MAX_BOXES, MAX_BOXES_IN_TABS = 200_000, 10_000

# A browser draws and searches this many at once.
_MAX_NODES = 20_000
_TOP_NAMES = 200  # these get a row in the table, even if each of their calls was merged
_MAX_NAME_CHARS = 2000
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
# As in page.css: a row of the graph, and all that is around the graph.
_ROW_PX, _AROUND_PX = 19, 372
_LEAST_ROWS, _MOST_ROWS = 4, 20
_ROWS_OVER_TIME = 16
_SCRIPTS = ("shared.js", "flame.js", "time_plot.js", "timeline.js", "memory.js", "page.js")


class OverTime(NamedTuple):
    """What the timeline and the memory view draw, if the profile has them."""

    timeline: dict[str, Any] | None = None
    memory: dict[str, Any] | None = None

    def packed(self) -> dict[str, str]:
        return {name: pack(data) for name, data in self._asdict().items() if data}


class View(NamedTuple):
    sides: list[tuple[str, Tree]]  # one titled tree, or two to compare
    weight: str
    warnings: list[str]
    over_time: dict[str, str]  # packed


def page(view: View) -> str:
    return _page([_data(view)])


def embedded(views: Sequence[View]) -> str:
    """A tab for each view, in a sandbox that can touch neither the notebook nor its server."""
    data = [_data(view) for view in views]
    least = _ROWS_OVER_TIME if any(view.over_time for view in views) else _LEAST_ROWS
    rows = min(max(least, *(view["depth"] + 1 for view in data)), _MOST_ROWS)
    return _frame("Flame graph", data, rows)


def embedded_alone(title: str, over_time: OverTime) -> str:
    """A timeline or a memory view, without the flame graph."""
    data = {"sides": [title], "warnings": [], **over_time.packed()}
    return _frame("Timeline" if over_time.timeline else "Memory", [data], _ROWS_OVER_TIME)


def _frame(title: str, data: list[dict[str, Any]], rows: int) -> str:
    # A widget's HTML runs no script element, but it does run a handler.
    return (
        f'<iframe class="lk-flame" title="{title}" sandbox="allow-scripts" '
        f'style="width:100%;height:{_AROUND_PX + rows * _ROW_PX}px;border:0" '
        f'onload="{escape(_file("send_theme.js"))}" srcdoc="{escape(_page(data))}"></iframe>'
    )


def _page(data: list[dict[str, Any]]) -> str:
    # Without a "<", no name can end the script element that holds it.
    payload = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    body = (
        f'{_file("page.html")}<script type="application/json" id="data">{payload}</script>'
        f"<script>{''.join(map(_file, _SCRIPTS))}</script>"
    )
    head = f"<style>{_file('page.css')}</style>"
    return document(" → ".join(data[0]["sides"]), _POLICY, head, body)


@functools.cache
def _file(name: str) -> str:
    """Without indents and lines of comment, since a report holds a copy for each of its cases."""
    lines = (resources.files("labkit.profiles.viewer") / name).read_text("utf-8").splitlines()
    return "".join(f"{line}\n" for line in map(str.strip, lines) if line and line[:2] != "//")


def _data(view: View) -> dict[str, Any]:
    trees = [tree for _, tree in view.sides]
    weights = [name for name in UNITS if all(name in tree.own for tree in trees)]
    shown = _without_slivers(_overlaid(trees, weights))
    tables = {weight: [tree.by_name(weight) for tree in trees] for weight in weights}
    names = dict.fromkeys(shown.names)
    for index, tree in enumerate(trees):
        known = list(tree.numbers)
        for sides in tables.values():
            names.update({known[i]: None for i in np.argsort(-sides[index].own)[:_TOP_NAMES]})
    numbers, nodes = {name: number for number, name in enumerate(names)}, range(len(shown.names))

    def side(weight: str, index: int) -> dict[str, list[float]]:
        own, table = shown.own[f"{weight} {index}"], tables[weight][index]
        rows = [trees[index].numbers.get(name, ROOT) for name in names]  # the root's row is zero
        return {
            "nodeSelf": [rounded(own.get(node, 0)) for node in nodes],
            "nameSelf": list(map(rounded, table.own[rows])),
            "nameTotal": list(map(rounded, table.total[rows])),
        }

    return {
        "sides": [title for title, _ in view.sides],
        "weight": view.weight,
        "warnings": view.warnings,
        **view.over_time,
        "depth": max(shown.depths),
        "names": [shortened(name, _MAX_NAME_CHARS) for name in names],
        "frames": [numbers[name] for name in shown.names],
        "parents": shown.parents,
        "weights": {
            weight: {"unit": UNITS[weight], "sides": [side(weight, i) for i in range(len(trees))]}
            for weight in weights
        },
    }


def _overlaid(trees: list[Tree], weights: list[str]) -> Tree:
    """One tree with the paths of all, and a weight for each of theirs."""
    if len(trees) == 1:
        return trees[0].reweighed({f"{weight} 0": trees[0].own[weight] for weight in weights})
    both = Tree()
    for index, tree in enumerate(trees):
        nodes = both.graft(tree)
        for weight in weights:
            both.own[f"{weight} {index}"] = {
                nodes[node]: value for node, value in tree.own[weight].items()
            }
    return both


def _without_slivers(tree: Tree) -> Tree:
    """The widest nodes. Each one's other children become one, so that no weight is lost."""
    if len(tree.names) <= _MAX_NODES:
        return tree
    totals = {weight: tree.totals(weight) for weight in tree.own}
    shares = np.max([np.array(t, float) / (t[ROOT] or 1) for t in totals.values()], axis=0)
    # Stable, so that a parent comes before a child that is just as wide.
    widest = sorted(np.argsort(-shares, kind="stable")[:_MAX_NODES].tolist())
    shown, nodes = Tree(), {ROOT: ROOT}
    for node in widest[1:]:
        nodes[node] = shown.child(nodes[tree.parents[node]], tree.names[node])
    slivers = [
        (node, nodes[parent])
        for node, parent in enumerate(tree.parents)
        if parent in nodes and node not in nodes
    ]
    merged = {
        parent: shown.child(parent, f"({count:,} small {'frame' if count == 1 else 'frames'})")
        for parent, count in Counter(parent for _, parent in slivers).items()
    }
    for weight, own in tree.own.items():
        shown.own[weight].update({new: own.get(node, 0) for node, new in nodes.items()})
        for node, parent in slivers:
            shown.own[weight][merged[parent]] += totals[weight][node]
    return shown
