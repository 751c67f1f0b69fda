"""Each span and each allocation of a trace, as arrays. Ops, timeline and memory come from these."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from labkit.profiles.tree import Tree

NO_SPAN = UNKNOWN = -1
CALL = "(profiled call)"  # the span around all that `labkit.profile` ran
ONLY_A_SUMMARY = "it had too many events to store whole, so its store kept only a summary"
# Kineto's categories today. The reader gives older ones these names.
OP, ANNOTATION, LAUNCH, PYTHON = "cpu_op", "user_annotation", "cuda_runtime", "python_function"
_ROWS_AT_ONCE = 2**14
_MAX_LIST_DEPTH = 4  # a detail, its arguments, a list of tensors, and a shape

# Times count from the first event. As floats they are exact for 104 days, and cannot overflow.
# `parent` is the row of the span around this one or, on a stream, of the span that launched it.
# Rows are in the order of lanes and then of time, and a parent comes before its children.
SPAN = np.dtype(
    [("start_ns", "f8"), ("duration_ns", "f8")]
    + [(name, "i4") for name in ("lane", "node", "parent", "detail")]
)
# In the order of time. A free has negative `bytes`. An `address` is a number for each distinct
# one. `allocated` and `reserved` are the allocator's own totals afterwards. Each may be UNKNOWN.
MEMORY_EVENT = np.dtype(
    [(name, "f8") for name in ("at_ns", "bytes", "allocated", "reserved")]
    + [(name, "i4") for name in ("device_type", "device_index", "address", "lane", "parent")]
)


class Lane(NamedTuple):
    """A host thread or a GPU stream."""

    process: str
    name: str
    is_stream: bool


class Detail(NamedTuple):
    """What many spans share besides their name. The tuples have an item for each argument."""

    category: str
    shapes: tuple[Any, ...] = ()
    dtypes: tuple[Any, ...] = ()
    strides: tuple[Any, ...] = ()
    concrete: tuple[Any, ...] = ()

    @property
    def shapes_text(self) -> str:
        """Such as "8×64, 32×64", without the arguments that are not tensors."""
        return ", ".join(filter(None, map(_shape_text, self.shapes)))


class Recording(NamedTuple):
    tree: Tree  # a span's `node` is in it, and gives its name
    lanes: list[Lane]
    details: list[Detail]
    spans: np.ndarray
    memory_events: np.ndarray

    @property
    def end_ns(self) -> float:
        ends_ns = self.spans["start_ns"] + self.spans["duration_ns"]
        return float(max(ends_ns.max(initial=0), self.memory_events["at_ns"].max(initial=0)))

    def name(self, row: int) -> str:
        return self.tree.names[self.spans["node"][row]]

    def in_categories(self, *categories: str) -> np.ndarray:
        """For each span, whether it has one of them."""
        wanted = np.array([detail.category in categories for detail in self.details], bool)
        return wanted[self.spans["detail"]]

    def on_streams(self) -> np.ndarray:
        """For each span, whether it ran on a GPU."""
        return np.array([lane.is_stream for lane in self.lanes], bool)[self.spans["lane"]]


def rows_of(table: np.ndarray) -> Iterator[tuple[Any, ...]]:
    """As Python's numbers, which are quicker than NumPy's but too large to make all at once."""
    for first in range(0, len(table), _ROWS_AT_ONCE):
        yield from table[first : first + _ROWS_AT_ONCE].tolist()


def _shape_text(shape: Any) -> str:
    if type(shape) is not tuple:
        return str(shape)
    if any(type(each) is tuple for each in shape):
        return f"[{', '.join(map(_shape_text, shape))}]"
    return "×".join(map(str, shape))


def frozen(value: Any, depth: int = 0) -> Any:
    """JSON's lists as tuples, which can be keys."""
    if type(value) is list and depth < _MAX_LIST_DEPTH:
        return tuple(frozen(item, depth + 1) for item in value)
    return "…" if type(value) in (list, dict) else value
