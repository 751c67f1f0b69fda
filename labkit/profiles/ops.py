"""A profile's ops, by their inputs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from labkit.profiles.events.recording import NO_SPAN, OP, Detail, Recording
from labkit.profiles.tree import UNITS, rounded

if TYPE_CHECKING:
    import pandas as pd

_FLOATS = {"float", "c10::Half", "c10::BFloat16"}
_COLUMNS = ["name", "shapes", "dtypes", "strides", "calls", "self", "total"]


class OpCalls(NamedTuple):
    """The calls of one op on like inputs.

    The tuples have an item for each argument, as Kineto writes it, and are empty if the trace
    lacks them. An op inside an op of its name is part of the outer call, and has no entry.
    """

    name: str
    shapes: tuple[Any, ...]  # () for a scalar, and a tuple of shapes for a list of tensors
    dtypes: tuple[str, ...]  # such as "float", "c10::Half", "Scalar" or "TensorList"
    strides: tuple[Any, ...]
    concrete: tuple[str, ...]  # such as "[1, 1]" or "False", and "" for a tensor
    calls: int
    own: dict[str, float]  # by weight
    total: dict[str, float]


def op_calls(recording: Recording) -> list[OpCalls]:
    spans, tree = recording.spans, recording.tree
    owners, outermost = _owners(recording)
    frames = np.array([tree.numbers[name] for name in tree.names])[spans["node"][outermost]]
    keys = frames * len(recording.details) + spans["detail"][outermost]
    _, firsts, groups, counts = np.unique(keys, True, True, True)
    own, total = {}, {}
    for weight, amounts in _amounts(recording).items():
        # Host time in a launch is not the op's own, but the kernel that it launches is.
        mine = (owners != NO_SPAN) & (recording.in_categories(OP) | (weight != "host"))
        by_owner = np.bincount(owners[mine], amounts[mine], len(spans))
        own[weight] = np.bincount(groups, by_owner[outermost])
        total[weight] = np.bincount(groups, _with_children(spans, amounts)[outermost])
    found = []
    for group, row in enumerate(outermost[firsts].tolist()):
        _, shapes, dtypes, strides, concrete = recording.details[spans["detail"][row]]
        sums = ({weight: rounded(part[weight][group]) for weight in part} for part in (own, total))
        name, calls = recording.name(row), int(counts[group])
        found.append(OpCalls(name, shapes, dtypes, strides, concrete, calls, *sums))
    return found


def op_table(calls: Sequence[OpCalls], weight: str) -> "pd.DataFrame":
    """Calls that differ only in the values of their scalars share a row."""
    import pandas as pd  # here, since `labkit flame` can do without it

    sums: dict[tuple[Any, ...], np.ndarray] = {}
    for each in calls:
        key = each.name, each.shapes, each.dtypes, each.strides
        sums[key] = sums.get(key, 0) + np.array([each.calls, each.own[weight], each.total[weight]])
    rows = [(*key, *map(rounded, figures)) for key, figures in sums.items()]
    frame = pd.DataFrame(rows, columns=_COLUMNS)
    return frame.sort_values(["self", "total"], ascending=False, ignore_index=True)


def _owners(recording: Recording) -> tuple[np.ndarray, np.ndarray]:
    """For each span, the row of the op call that it is part of. Also the rows of those calls."""
    parents, is_op = recording.spans["parent"].tolist(), recording.in_categories(OP).tolist()
    owners = [NO_SPAN] * (len(parents) + 1)  # the last is that of NO_SPAN
    names = [recording.tree.names[node] for node in recording.spans["node"].tolist()]
    details = [recording.details[index] for index in recording.spans["detail"].tolist()]
    for row, parent in enumerate(parents):
        if parent != NO_SPAN and names[row] == names[parent]:
            is_op[parent] &= not _is_autocast(details[parent], details[row])
    open_rows: list[int] = []
    open_ops: dict[str, int] = {}
    for row, parent in enumerate(parents):
        while open_rows and open_rows[-1] != parent:
            if open_ops.get(names[closed := open_rows.pop()]) == closed:
                del open_ops[names[closed]]
        open_rows.append(row)
        owners[row] = open_ops.setdefault(names[row], row) if is_op[row] else owners[parent]
    found = np.array(owners[:-1], int)
    return found, np.flatnonzero(found == np.arange(len(found)))


def _is_autocast(outer: Detail, inner: Detail) -> bool:
    """Autocast casts the inputs and calls the op again. Only that inner call is what it costs."""
    changes = {pair for pair in zip(outer.dtypes, inner.dtypes, strict=False) if pair[0] != pair[1]}
    return outer.shapes == inner.shapes and any(_FLOATS.issuperset(pair) for pair in changes)


def _amounts(recording: Recording) -> dict[str, np.ndarray]:
    """Each span's weights, without its children's."""
    spans, on_stream = recording.spans, recording.on_streams()
    events = recording.memory_events
    events = events[(events["bytes"] > 0) & (events["parent"] != NO_SPAN)]
    nested = spans[(spans["parent"] != NO_SPAN) & ~on_stream]
    children_ns = np.bincount(nested["parent"], nested["duration_ns"], len(spans))
    amounts = {
        "device": spans["duration_ns"] * on_stream / 1000,
        "host": np.maximum(spans["duration_ns"] - children_ns, 0) * ~on_stream / 1000,
        "bytes": np.bincount(events["parent"], events["bytes"], len(spans)),
    }
    return {weight: amounts[weight] for weight in UNITS if weight in recording.tree.own}


def _with_children(spans: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    totals, parents = [*amounts.tolist(), 0], spans["parent"].tolist()
    for row in range(len(parents) - 1, -1, -1):
        totals[parents[row]] += totals[row]
    return np.array(totals[:-1])
