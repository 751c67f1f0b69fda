"""The call tree. It is flat lists, so that neither depth nor size needs recursion."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from labkit.errors import InputError

# What a tree can be weighed by, with the unit. The first that a tree has is its default.
UNITS = {"device": "us", "host": "us", "samples": "samples", "bytes": "bytes"}
MAX_DEPTH = 4096
ROOT = 0


class ByName(NamedTuple):
    """In the order of `Tree.numbers`."""

    own: np.ndarray
    total: np.ndarray


class Tree:
    """A node is one path of calls. Nodes are numbered from the root, parents before children."""

    def __init__(self) -> None:
        self.names = [""]
        self.parents = [ROOT]
        self.depths = [0]
        # By weight and then by node, without the node's children.
        self.own: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(int))
        self._nodes: dict[tuple[int, str], int] = {}

    def child(self, parent: int, name: str) -> int:
        node = self._nodes.get((parent, name))
        if node is None:
            if self.depths[parent] >= MAX_DEPTH:
                raise InputError(f"its calls nest deeper than the limit of {MAX_DEPTH}")
            node = self._nodes[parent, name] = len(self.names)
            self.names.append(name)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
        return node

    def graft(self, other: "Tree") -> list[int]:
        """Add `other`'s paths, without weights. Gives the node here of each node there."""
        nodes = [ROOT]
        for parent, name in zip(other.parents[1:], other.names[1:], strict=True):
            nodes.append(self.child(nodes[parent], name))
        return nodes

    def reweighed(self, own: dict[str, dict[int, float]]) -> "Tree":
        """With other weights. The paths are shared, since a million take seconds to copy."""
        other = Tree()
        other.names, other.parents, other.depths = self.names, self.parents, self.depths
        other._nodes, other.own = self._nodes, own
        return other

    def totals(self, weight: str) -> list[float]:
        """Each node's weight with its children's. So a parent is never narrower than they are."""
        totals: list[float] = [0] * len(self.names)
        for node, value in self.own[weight].items():
            totals[node] = value
        for node in range(len(totals) - 1, ROOT, -1):
            totals[self.parents[node]] += totals[node]
        return totals

    def walk(self, totals: list[float]) -> Iterator[tuple[int, bool]]:
        """Depth first over the nodes that weigh anything: (node, True) in, (node, False) out."""
        children = defaultdict(list)
        for node in range(len(totals) - 1, ROOT, -1):
            if totals[node]:
                children[self.parents[node]].append(node)
        todo = children[ROOT]
        while todo:
            node = todo.pop()
            if node < 0:
                yield -node, False
            else:
                yield node, True
                todo.append(-node)
                todo.extend(children.get(node, ()))

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        """Of the distinct names. Like all below, this is for a tree that has stopped growing."""
        return {name: number for number, name in enumerate(dict.fromkeys(self.names))}

    def by_name(self, weight: str) -> ByName:
        """A call inside another of its name adds nothing more to that name's total."""
        frames, outermost = self._frames
        own = self.own[weight]
        return ByName(
            np.bincount(frames[list(own)], list(own.values()), len(self.numbers)),
            np.bincount(frames, np.array(self.totals(weight), float) * outermost),
        )

    @functools.cached_property
    def _frames(self) -> tuple[np.ndarray, np.ndarray]:
        """Each node's name as a number, and whether no ancestor has that name."""
        count = len(self.names)
        # In depth-first order, a node's descendants are the `size - 1` nodes after it.
        sizes, after_parent = [1] * count, [0] * count
        for node in range(count - 1, ROOT, -1):
            after_parent[node] = sizes[self.parents[node]]
            sizes[self.parents[node]] += sizes[node]
        places = after_parent
        for node in range(1, count):
            places[node] += places[self.parents[node]]
        frames = np.array([self.numbers[name] for name in self.names])
        starts = frames * count + np.array(places)  # each name gets a range of its own
        order = np.argsort(starts)
        reached = np.maximum.accumulate((starts + np.array(sizes))[order])
        outermost = np.zeros(count, bool)  # the root is no frame
        outermost[order[1:]] = starts[order[1:]] >= reached[:-1]
        return frames, outermost

    def __reduce__(self) -> tuple[Any, ...]:
        return Tree.from_json, (self.to_json(),)

    def to_json(self) -> dict[str, Any]:
        """As stores hold it, so this may only ever gain keys."""
        nodes = range(len(self.names))
        return {
            "names": list(self.numbers),
            "frames": [self.numbers[name] for name in self.names],
            "parents": self.parents,
            "self": {key: [own.get(node, 0) for node in nodes] for key, own in self.own.items()},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Tree":
        tree = cls()
        for parent, frame in zip(stored["parents"][1:], stored["frames"][1:], strict=True):
            tree.child(parent, stored["names"][frame])
        for weight, values in stored["self"].items():
            tree.own[weight].update(enumerate(values))
        return tree


def rounded(value: float) -> float:
    """Without the noise that adding up decimals leaves."""
    value = round(float(value), 6)
    return int(value) if value == int(value) else value
