"""Each span and each allocation of a trace, as arrays. Ops, timeline and memory come from these."""

from typing import Any, NamedTuple

import numpy as np

from labkit.profiles.tree import Tree

NO_SPAN = -1
# Kineto's categories today. The reader gives older ones these names.
OP, ANNOTATION, LAUNCH, PYTHON = "cpu_op", "user_annotation", "cuda_runtime", "python_function"

# Times count from the first event. As floats they are exact for 104 days, and cannot overflow.
# `parent` is the row of the span around this one or, on a stream, of the span that launched it.
# Rows are in the order of lanes and then of time, and a parent comes before its children.
SPAN = np.dtype(
    [("start_ns", "f8"), ("duration_ns", "f8")]
    + [(name, "i4") for name in ("lane", "node", "parent", "detail")]
)
# In the order of time. A free has negative `bytes`. An `address` is a number for each distinct
# one. `allocated` and `reserved` are the allocator's own totals afterwards, or else -1.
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


class Recording(NamedTuple):
    tree: Tree  # a span's `node` is in it, and gives its name
    lanes: list[Lane]
    details: list[Detail]
    spans: np.ndarray
    memory_events: np.ndarray

    def name(self, row: int) -> str:
        return self.tree.names[self.spans["node"][row]]

    def in_categories(self, *categories: str) -> np.ndarray:
        """Whether each span is."""
        wanted = np.array([detail.category in categories for detail in self.details], bool)
        return wanted[self.spans["detail"]]

    def on_streams(self) -> np.ndarray:
        """Whether each span is."""
        return np.array([lane.is_stream for lane in self.lanes], bool)[self.spans["lane"]]


def frozen(value: Any) -> Any:
    """JSON's lists as tuples, which can be keys."""
    if type(value) is list:
        return tuple(map(frozen, value))
    return str(value) if type(value) is dict else value
