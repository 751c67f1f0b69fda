"""Chrome trace events, Kineto's included, as a recording. Times are whole nanoseconds here."""

import functools
import itertools
import operator
import struct
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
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
    rows_of,
)
from labkit.profiles.formats.trace_events import Event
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
_MAX_US = _MAX_BYTES = 2.0**63
_MAX_DEVICES, _MAX_ID_CHARS = 2**15, 20
_UNLAUNCHED, _OUTSIDE = "(launch not recorded)", "(outside any op)"
_WARNINGS = {
    "timeless": "Events with no valid time are left out: {}.",
    "unopened": "Ends with no beginning are left out: {}.",
    "unclosed": "Spans that never end are counted up to their thread's last event: {}.",
    "crossing": "Spans that overlap another without nesting in it are shown beside it: {}.",
}

_Where = tuple[str, str]  # the ids of a process and of a thread
_Mark = tuple[int, str, int, str]  # time, phase, place in the file, name
# The number of each category's detail without inputs. A span that is not Kineto's is plain.
_BARE_DETAILS = {name: i for i, name in enumerate(sorted({"", *_DEVICE.values(), *_HOST.values()}))}
_PLAIN = _BARE_DETAILS[""]
_NUMBERS = np.dtype(
    [(name, "f8") for name in ("lane", "start_ns", "duration_ns", "place", "detail")]
)
_pack_numbers = struct.Struct("5d").pack


class _Spans:
    """In columns: as tuples, a million spans take three times the memory."""

    def __init__(self) -> None:
        self.lanes: dict[_Where, int] = defaultdict(itertools.count().__next__)
        self.numbers = bytearray()  # those of `_NUMBERS`, for one span after another
        self.names: list[str | None] = []  # an allocation has none
        # What kernels know a span by, what a kernel knows, or an allocation's memory event.
        self.ids: list[Any] = []

    def add(self, numbers: tuple[float, ...], name: str | None, known_by: Any = None) -> None:
        self.numbers += _pack_numbers(*numbers)
        self.names.append(name)
        self.ids.append(known_by)

    def sort(self) -> np.ndarray:
        """By lane, with each span after those around it. Gives the numbers."""
        table = np.frombuffer(self.numbers, _NUMBERS)
        order = np.lexsort(
            (table["place"], -table["duration_ns"], table["start_ns"], table["lane"])
        )
        self.numbers, rows = bytearray(), order.tolist()
        self.names, self.ids = [self.names[i] for i in rows], [self.ids[i] for i in rows]
        return table[order]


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
        self._host, self._device = _Spans(), _Spans()
        self._marks: dict[int, list[_Mark]] = defaultdict(list)  # by lane
        # Times count from the first one read, since a float has no room for an epoch's nanoseconds.
        self._zero_ns: int | None = None
        self._thread_names: dict[_Where, str] = {}
        self._details = [Detail(category) for category in _BARE_DETAILS]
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
            self._mark(where, self._time_ns(event), phase, place, name)
        elif phase in ("i", "I") and event.get("name") == "[memory]":
            self._add_memory(self._time_ns(event), args, where, place)
        elif phase == "M" and event.get("name") == "thread_name" and args.get("name"):
            self._thread_names[where] = self._name(str(args["name"]))
        elif (
            phase == "M"
            and event.get("name") == WARNINGS_EVENT
            and type(args.get("warnings")) is list
        ):
            self.warnings += [_clean(str(text)) for text in args["warnings"]]

    def _time_ns(self, event: Event) -> int:
        at_ns = _ns(event["ts"])
        if self._zero_ns is None:
            self._zero_ns = at_ns
        return at_ns - self._zero_ns

    def _add_complete(self, event: Event, args: Event, where: _Where, place: int) -> None:
        category = str(event.get("cat")).lower()
        if category in _REPEATS and (category != "trace" or where[0] in ("Spans", "Traces")):
            return
        name, start_ns = self._name(str(event.get("name") or "")), self._time_ns(event)
        # For what was running when it stopped, Chrome writes no duration and Perfetto -1.
        if (duration_us := event.get("dur")) in (None, -1):
            self._mark(where, start_ns, "X", place, name)
            return
        if (duration_ns := _ns(duration_us)) < 0:
            raise ValueError
        launch, op = args.get("correlation"), args.get("External id") or args.get("external id")
        # Other tracers have a category "kernel" too, for the operating system's.
        if category in _DEVICE and (launch is not None or "stream" in args or not args):
            detail = _BARE_DETAILS[_DEVICE[category]]
            numbers = self._device.lanes[where], start_ns, duration_ns, place, detail
            self._device.add(numbers, name, (launch, op))
            return
        known_by, category = None, _HOST.get(category, "")
        if category in (OP, ANNOTATION):
            self._has_ops, known_by = True, op or None
        elif category == LAUNCH:
            known_by = launch
        has_inputs = category == OP and ("Input Dims" in args or "Input dims" in args)
        detail = self._op_detail(args) if has_inputs else _BARE_DETAILS[category]
        numbers = self._host.lanes[where], start_ns, duration_ns, place, detail
        self._host.add(numbers, name, known_by)

    def _op_detail(self, args: Event) -> int:
        inputs = [args.get(name) for name in INPUT_KEYS]
        inputs[0] = inputs[0] or args.get("Input dims")  # as the first Kineto spelled it
        inputs = [each if type(each) is list else [] for each in inputs]
        if not any(inputs):
            return _BARE_DETAILS[OP]
        number = self._detail_numbers.setdefault(repr(inputs), len(self._details))
        if number == len(self._details):
            self._details.append(Detail(*frozen([OP, *inputs])))
        return number

    def _add_memory(self, at_ns: int, args: Event, where: _Where, place: int) -> None:
        size_bytes = int(float(args["Bytes"]) // 1)
        if not 0 < abs(size_bytes) < _MAX_BYTES:
            return
        if size_bytes > 0:
            numbers = self._host.lanes[where], at_ns, 0, place, _PLAIN
            self._host.add(numbers, None, len(self._memory_events))
        address = UNKNOWN
        if "Addr" in args:
            address = self._addresses.setdefault(_id(args["Addr"]), len(self._addresses))
        self._memory_events.append(
            (
                at_ns,
                size_bytes,
                _whole(args.get("Total Allocated"), _MAX_BYTES, UNKNOWN),
                _whole(args.get("Total Reserved"), _MAX_BYTES, UNKNOWN),
                _whole(args.get("Device Type"), _MAX_DEVICES, 0),
                _whole(args.get("Device Id"), _MAX_DEVICES, UNKNOWN),
                address,
                where,
            )
        )

    def _mark(self, where: _Where, at_ns: int, phase: str, place: int, name: str) -> None:
        self._marks[self._host.lanes[where]].append((at_ns, phase, place, name))

    def finish(self) -> Recording:
        tree, host, device = self._tree, self._host, self._device
        self._pair_marks()
        lanes = [self._lane(where, is_stream=False) for where in host.lanes]
        lanes += [self._lane(where, is_stream=True) for where in device.lanes]
        # PyTorch's threads are named by their ids, which would keep two runs from lining up.
        by_thread = len(lanes) > 1 and not self._has_ops and not device.lanes
        on_host, on_device = host.sort(), device.sort()
        self._nest(on_host, [tree.child(ROOT, lane.name) if by_thread else ROOT for lane in lanes])
        self._place(on_device)
        for weight in {"host", "device"} & set(tree.own):
            own = tree.own[weight]
            for node, ns in own.items():
                own[node] = ns / 1000
        on_device["lane"] += len(host.lanes)
        is_span = np.array([name is not None for name in host.names], bool)
        del host.names, host.ids, device.names, device.ids, self._launches, self._ops
        spans, events = np.empty(len(self._nodes), SPAN), self._memory_array()
        spans["node"], spans["parent"] = self._nodes, self._parents
        for column in ("lane", "start_ns", "duration_ns", "detail"):
            spans[column] = np.append(on_host[column][is_span], on_device[column])
        first_ns = min(spans["start_ns"].min(initial=np.inf), events["at_ns"].min(initial=np.inf))
        spans["start_ns"] -= first_ns
        events["at_ns"] -= first_ns
        return Recording(tree, lanes, self._details, spans, events)

    def _lane(self, where: _Where, *, is_stream: bool) -> Lane:
        unnamed = (
            f"stream {where[1].removeprefix('stream ')}" if is_stream else f"thread {where[1]}"
        )
        return Lane(_clean(where[0]), self._thread_names.get(where) or _clean(unnamed), is_stream)

    def _memory_array(self) -> np.ndarray:
        lanes = self._host.lanes
        rows = (
            (*figures, lanes.get(where, 0), self._allocators.get(row, NO_SPAN))
            for row, (*figures, where) in enumerate(self._memory_events)
        )
        events = np.fromiter(rows, MEMORY_EVENT)
        return events[np.argsort(events["at_ns"], kind="stable")]

    def _pair_marks(self) -> None:
        """Turn begin and end marks into spans."""
        if not self._marks:
            return
        table, ends_ns = (
            np.frombuffer(bytes(self._host.numbers), _NUMBERS),
            np.full(len(self._host.lanes), -np.inf),
        )
        np.maximum.at(ends_ns, table["lane"].astype(int), table["start_ns"] + table["duration_ns"])
        while self._marks:
            lane, marks = self._marks.popitem()
            marks.sort(key=operator.itemgetter(0))
            self._pair(lane, marks, max(ends_ns[lane], marks[-1][0]))

    def _pair(self, lane: int, marks: list[_Mark], last_ns: float) -> None:
        opened: list[tuple[int, int, str]] = []
        endless: list[tuple[int, int, str]] = []
        open_names: Counter[str] = Counter()
        for at_ns, phase, place, name in marks:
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
                    self._host.add((lane, start_ns, at_ns - start_ns, first_place, _PLAIN), closed)
        for start_ns, place, name in opened + endless:
            self._host.add((lane, start_ns, max(last_ns - start_ns, 0), place, _PLAIN), name)
            self.oddities["unclosed"] += 1

    def _nest(self, numbers: np.ndarray, roots: list[int]) -> None:
        """Put each of the host's spans under the one around it."""
        tree, nodes, parents = self._tree, self._nodes, self._parents
        rows_by_id = [
            self._launches if each.category == LAUNCH else self._ops for each in self._details
        ]
        around: list[list[Any]] = []  # end, node, the time that no child has taken yet, and row

        def close() -> None:
            _, node, own_ns, _ = around.pop()
            tree.own["host"][node] += own_ns if own_ns > 0 else 0

        last_lane, root = None, ROOT
        for (lane, start_ns, duration_ns, _, detail), name, known_by in zip(
            rows_of(numbers), self._host.names, self._host.ids, strict=True
        ):
            if lane != last_lane:
                last_lane, root = lane, roots[int(lane)]
                while around:
                    close()
            end_ns = start_ns + duration_ns
            while around and (past_ns := end_ns - around[-1][0]) > 0:
                inside_ns = around[-1][0] - start_ns
                if past_ns <= _ROUNDING_NS and past_ns < inside_ns:
                    break
                if inside_ns > _ROUNDING_NS:
                    self.oddities["crossing"] += 1
                close()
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
                rows_by_id[int(detail)][known_by if type(known_by) is int else _id(known_by)] = row
            if duration_ns:
                if around:
                    around[-1][2] -= duration_ns
                around.append([end_ns, node, duration_ns, row])
        while around:
            close()

    def _place(self, numbers: np.ndarray) -> None:
        """Put each kernel under what launched it."""
        tree, nodes = self._tree, self._nodes
        for duration_ns, name, (launch, op) in zip(
            numbers["duration_ns"].tolist(), self._device.names, self._device.ids, strict=True
        ):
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
    return int(text) if text.isdecimal() and len(text) <= _MAX_ID_CHARS else text


def _whole(value: Any, limit: float, otherwise: int) -> int:
    try:
        return int(number) if 0 <= (number := float(value)) < limit else otherwise
    except (OverflowError, TypeError, ValueError):
        return otherwise


def _ns(time_us: Any) -> int:
    if type(time_us) is not float and type(time_us) is not int:
        time_us = float(time_us)
    if not -_MAX_US < time_us < _MAX_US:
        raise ValueError
    return round(time_us * 1000)


def _clean(name: str) -> str:
    """JSON can spell half of a surrogate pair, which no file or terminal can take."""
    return name.encode(errors="backslashreplace").decode()
