"""Chrome trace events, Kineto's included, as a recording. Times are whole nanoseconds here."""

import functools
import operator
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from labkit.profiles.events.recording import (
    ANNOTATION,
    LAUNCH,
    MEMORY_EVENT,
    NO_SPAN,
    OP,
    PYTHON,
    SPAN,
    UNKNOWN,
    Detail,
    Lane,
    Recording,
    frozen,
)
from labkit.profiles.trace_events import Event
from labkit.profiles.tree import ROOT, Tree

INPUT_KEYS = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")  # as in `Detail`
WARNINGS_EVENT = "labkit_warnings"  # how an exported trace keeps what was odd in its source
# Kineto's categories, in lower case, with today's names. It has renamed them over the years.
_DEVICE = {"memcpy": "gpu_memcpy", "memset": "gpu_memset"}
_DEVICE |= {name: name for name in ("kernel", "gpu_memcpy", "gpu_memset")}
_HOST = {"operator": OP, "cuda_driver": LAUNCH, "runtime": LAUNCH}
_HOST |= {name: name for name in (OP, ANNOTATION, LAUNCH, PYTHON)}
_REPEATS = {"trace", "cuda_sync", "gpu_user_annotation", "overhead"}  # spans over others' time

# A start and a duration are rounded apart, so a child may seem to outlast its parent by this.
_ROUNDING_NS = 1000
_MAX_US, _MAX_DEVICES = 2**63, 2**15
_UNLAUNCHED, _OUTSIDE = "(launch not recorded)", "(outside any op)"
_WARNINGS = {
    "timeless": "Events with no valid time are left out: {}.",
    "unopened": "Ends with no beginning are left out: {}.",
    "unclosed": "Spans that never end are counted up to their thread's last event: {}.",
    "crossing": "Spans that overlap another without nesting in it are shown beside it: {}.",
}

# Start, minus the end, place in the file, name, detail, and what device events know it by. Sorted
# as it is, that puts each span after those around it. An allocation has no name, and then its row.
_Span = tuple[int, int, int, str | None, int, Any]
# Start, duration, name, detail, and the ids of its launch and of its op.
_Kernel = tuple[int, int, str, int, Any, Any]
_Where = tuple[str, str]  # the ids of a process and of a thread
_PLAIN = 0  # the detail of a span that is not Kineto's


@dataclass
class _Thread:
    spans: list[_Span] = field(default_factory=list)
    marks: list[tuple[int, str, int, str]] = field(default_factory=list)  # time, phase, place, name
    last_ns: int = -_MAX_US * 1000


def read_events(events: Iterable[Event]) -> tuple[Recording, list[str]]:
    reader = _Reader()
    for place, event in enumerate(events):
        try:
            reader.add(event, place)
        except (KeyError, OverflowError, TypeError, ValueError):
            reader.oddities["timeless"] += 1
    recording = reader.finish()
    oddities = [_WARNINGS[kind].format(n) for kind, n in reader.oddities.items()]
    return recording, reader.warnings + oddities


class _Reader:
    def __init__(self) -> None:
        self.oddities: Counter[str] = Counter()
        self.warnings: list[str] = []
        self._tree = Tree()
        self._threads: dict[_Where, _Thread] = defaultdict(_Thread)
        self._streams: dict[_Where, list[_Kernel]] = defaultdict(list)
        self._thread_names: dict[_Where, str] = {}
        self._details = [Detail("")]
        self._detail_numbers: dict[str, int] = {}
        self._memory_events: list[tuple[Any, ...]] = []
        self._addresses: dict[Any, int] = {}
        self._has_ops = False
        self._name = functools.cache(_clean)  # a million events share a few names
        # What `finish` fills: columns of the spans, and rows by what others know them by.
        self._nodes, self._parents = array("i"), array("i")
        self._launches: dict[Any, int] = {}
        self._ops: dict[Any, int] = {}
        self._allocators: dict[int, int] = {}

    def add(self, event: Event, place: int) -> None:
        phase, args = event.get("ph"), event.get("args")
        args = args if type(args) is dict else {}
        where = str(event.get("pid", "")), str(event.get("tid", ""))
        if phase == "X":
            self._add_complete(event, args, where, place)
        elif phase in ("B", "E"):
            name = self._name(str(event.get("name") or ""))
            self._mark(where, _ns(event["ts"]), phase, place, name)
        elif phase in ("i", "I") and event.get("name") == "[memory]":
            self._add_memory(_ns(event["ts"]), args, where, place)
        elif phase == "M" and event.get("name") == "thread_name" and args.get("name"):
            self._thread_names[where] = self._name(str(args["name"]))
        elif phase == "M" and event.get("name") == WARNINGS_EVENT:
            self.warnings += [_clean(str(text)) for text in args["warnings"]]

    def _add_complete(self, event: Event, args: Event, where: _Where, place: int) -> None:
        category = str(event.get("cat")).lower()
        if category in _REPEATS and (category != "trace" or where[0] in ("Spans", "Traces")):
            return
        name, start_ns = self._name(str(event.get("name") or "")), _ns(event["ts"])
        # For what was running when it stopped, Chrome writes no duration and Perfetto -1.
        if (duration_us := event.get("dur")) in (None, -1):
            self._mark(where, start_ns, "X", place, name)
            return
        if (duration_ns := _ns(duration_us)) < 0:
            raise ValueError
        launch, op = args.get("correlation"), args.get("External id") or args.get("external id")
        # Other tracers have a category "kernel" too, for the operating system's.
        if category in _DEVICE and (launch is not None or "stream" in args or not args):
            detail = self._detail(_DEVICE[category])
            self._streams[where].append((start_ns, duration_ns, name, detail, launch, op))
            return
        known_by, detail, category = None, _PLAIN, _HOST.get(category, "")
        if category in (OP, ANNOTATION):
            self._has_ops, known_by = True, op or None
        elif category == LAUNCH:
            known_by = launch
        if category == OP and ("Input Dims" in args or "Input dims" in args):
            detail = self._detail(OP, args)
        elif category:
            detail = self._detail(category)
        thread, end_ns = self._threads[where], start_ns + duration_ns
        thread.spans.append((start_ns, -end_ns, place, name, detail, known_by))
        if end_ns > thread.last_ns:
            thread.last_ns = end_ns

    def _detail(self, category: str, args: Event | None = None) -> int:
        key, inputs = category, []
        if args is not None:
            inputs = [args.get(name) for name in INPUT_KEYS]
            inputs[0] = inputs[0] or args.get("Input dims")  # as the first Kineto spelled it
            inputs = [each if type(each) is list else [] for each in inputs]
            key = repr(inputs) if any(inputs) else category
        number = self._detail_numbers.get(key)
        if number is None:
            self._details.append(Detail(*frozen([category, *inputs])))
            number = self._detail_numbers[key] = len(self._details) - 1
        return number

    def _add_memory(self, at_ns: int, args: Event, where: _Where, place: int) -> None:
        size_bytes = int(float(args["Bytes"]) // 1)
        if not 0 < abs(size_bytes) < _MAX_US:
            return
        if size_bytes > 0:
            row = len(self._memory_events)
            self._threads[where].spans.append((at_ns, -at_ns, place, None, _PLAIN, row))
        address = UNKNOWN
        if "Addr" in args:
            address = self._addresses.setdefault(_id(args["Addr"]), len(self._addresses))
        self._memory_events.append(
            (
                at_ns,
                size_bytes,
                _whole(args.get("Total Allocated"), _MAX_US, UNKNOWN),
                _whole(args.get("Total Reserved"), _MAX_US, UNKNOWN),
                _whole(args.get("Device Type"), _MAX_DEVICES, 0),
                _whole(args.get("Device Id"), _MAX_DEVICES, UNKNOWN),
                address,
                where,
            )
        )

    def _mark(self, where: _Where, at_ns: int, phase: str, place: int, name: str) -> None:
        thread = self._threads[where]
        thread.marks.append((at_ns, phase, place, name))
        thread.last_ns = max(thread.last_ns, at_ns)

    def finish(self) -> Recording:
        tree, threads, streams = self._tree, self._threads, self._streams
        for thread in threads.values():
            self._pair(thread)
            thread.spans.sort()
        for kernels in streams.values():
            kernels.sort(key=operator.itemgetter(0))
        firsts_ns = [thread.spans[0][0] for thread in threads.values() if thread.spans]
        firsts_ns += [kernels[0][0] for kernels in streams.values()]
        origin_ns = min(firsts_ns + [event[0] for event in self._memory_events], default=0)
        # PyTorch's threads are named by their ids, which would keep two runs from lining up.
        by_thread = len(threads) > 1 and not self._has_ops and not streams
        lanes: list[Lane] = []
        starts_ns, durations_ns, details, counts = array("d"), array("d"), array("i"), []
        for where, thread in threads.items():
            name = self._thread_names.get(where) or _clean(f"thread {where[1]}")
            self._nest(thread.spans, tree.child(ROOT, name) if by_thread else ROOT)
            named = [span for span in thread.spans if span[3] is not None]
            thread.spans.clear()
            lanes.append(Lane(_clean(where[0]), name, is_stream=False))
            starts_ns.extend(span[0] - origin_ns for span in named)
            durations_ns.extend(-span[1] - span[0] for span in named)
            details.extend(span[4] for span in named)
            counts.append(len(named))
            named.clear()
        for where, kernels in streams.items():
            self._place(kernels)
            name = self._thread_names.get(where) or f"stream {where[1].removeprefix('stream ')}"
            lanes.append(Lane(_clean(where[0]), _clean(name), is_stream=True))
            starts_ns.extend(kernel[0] - origin_ns for kernel in kernels)
            durations_ns.extend(kernel[1] for kernel in kernels)
            details.extend(kernel[3] for kernel in kernels)
            counts.append(len(kernels))
            kernels.clear()
        for weight in {"host", "device"} & set(tree.own):
            own = tree.own[weight]
            for node, ns in own.items():
                own[node] = ns / 1000
        spans = np.empty(len(details), SPAN)
        spans["start_ns"], spans["duration_ns"], spans["detail"] = starts_ns, durations_ns, details
        spans["node"], spans["parent"] = self._nodes, self._parents
        spans["lane"] = np.repeat(np.arange(len(lanes)), np.array(counts, int))
        return Recording(tree, lanes, self._details, spans, self._memory_array(origin_ns))

    def _memory_array(self, origin_ns: int) -> np.ndarray:
        lanes = {where: lane for lane, where in enumerate(self._threads)}
        rows = (
            (at_ns - origin_ns, *figures, lanes.get(where, 0), self._allocators.get(row, NO_SPAN))
            for row, (at_ns, *figures, where) in enumerate(self._memory_events)
        )
        events = np.fromiter(rows, MEMORY_EVENT)
        return events[np.argsort(events["at_ns"], kind="stable")]

    def _pair(self, thread: _Thread) -> None:
        """Turn begin and end marks into spans."""
        opened: list[tuple[int, int, str]] = []
        endless: list[tuple[int, int, str]] = []
        open_names: Counter[str] = Counter()
        for at_ns, phase, place, name in sorted(thread.marks, key=operator.itemgetter(0)):
            if phase == "X":
                endless.append((at_ns, place, name))
            elif phase == "B":
                opened.append((at_ns, place, name))
                open_names[name] += 1
            elif not opened:
                self.oddities["unopened"] += 1
            else:
                # An end that names an outer span ends those inside it too: their ends were lost.
                wanted, closed = name if open_names[name] and name else opened[-1][2], None
                while closed != wanted:
                    start_ns, first_place, closed = opened.pop()
                    open_names[closed] -= 1
                    thread.spans.append((start_ns, -at_ns, first_place, closed, _PLAIN, None))
        for start_ns, place, name in opened + endless:
            thread.spans.append((start_ns, -thread.last_ns, place, name, _PLAIN, None))
            self.oddities["unclosed"] += 1
        thread.marks.clear()

    def _nest(self, spans: list[_Span], root: int) -> None:
        tree, nodes, parents = self._tree, self._nodes, self._parents
        around: list[list[int]] = []  # end, node, the time that no child has taken yet, and row
        for start_ns, minus_end_ns, _, name, detail, known_by in spans:
            end_ns = -minus_end_ns
            while around and (past_ns := end_ns - around[-1][0]) > 0:
                inside_ns = around[-1][0] - start_ns
                if past_ns <= _ROUNDING_NS and past_ns < inside_ns:
                    break
                if inside_ns > _ROUNDING_NS:
                    self.oddities["crossing"] += 1
                _, node, own_ns, _ = around.pop()
                tree.own["host"][node] += own_ns if own_ns > 0 else 0
            _, parent, _, parent_row = around[-1] if around else (0, root, 0, NO_SPAN)
            if name is None:
                size_bytes = self._memory_events[known_by][1]
                tree.own["bytes"][parent or tree.child(ROOT, _OUTSIDE)] += size_bytes
                self._allocators[known_by] = parent_row
                continue
            node, row = tree.child(parent, name or "(unnamed)"), len(nodes)
            nodes.append(node)
            parents.append(parent_row)
            if known_by is not None:
                is_launch = self._details[detail].category == LAUNCH
                (self._launches if is_launch else self._ops)[_id(known_by)] = row
            if end_ns > start_ns:
                if around:
                    around[-1][2] -= end_ns - start_ns
                around.append([end_ns, node, end_ns - start_ns, row])
        for _, node, own_ns, _ in around:
            tree.own["host"][node] += max(own_ns, 0)

    def _place(self, kernels: list[_Kernel]) -> None:
        """Put each kernel under what launched it."""
        tree, nodes = self._tree, self._nodes
        for _, duration_ns, name, _, launch, op in kernels:
            if (row := self._launches.get(_id(launch))) is not None:
                parent = nodes[row]
                # A kernel belongs to the op, not to the cudaLaunchKernel inside it. A graph's
                # launch is kept: it is all there is to say where its kernels came from.
                if "GraphLaunch" not in tree.names[parent]:
                    parent = tree.parents[parent] or parent
            else:
                row = self._ops.get(_id(op), NO_SPAN)
                parent = tree.child(ROOT, _UNLAUNCHED) if row == NO_SPAN else nodes[row]
            node = tree.child(parent, name or "(unnamed)")
            tree.own["device"][node] += duration_ns
            nodes.append(node)
            self._parents.append(row)


def _id(value: Any) -> int | str:
    """A key that is the same for 7 and "7"."""
    if type(value) is int:
        return value
    text = str(value)
    return int(text) if text.isdecimal() and len(text) <= len(str(_MAX_US)) else text


def _whole(value: Any, limit: int, otherwise: int) -> int:
    return value if type(value) is int and 0 <= value < limit else otherwise


def _ns(time_us: Any) -> int:
    if type(time_us) is not int:
        time_us = float(time_us)
    if not -_MAX_US < time_us < _MAX_US:
        raise ValueError
    return round(time_us * 1000)


def _clean(name: str) -> str:
    """JSON can spell half of a surrogate pair, which no file or terminal can take."""
    return name.encode(errors="backslashreplace").decode()
