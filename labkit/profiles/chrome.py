"""Chrome trace events, Kineto's included, as a call tree. Times are whole nanoseconds here."""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from labkit.profiles.trace_events import Event
from labkit.profiles.tree import ROOT, Tree

# Kineto's categories, in lower case. It has renamed them over the years.
_DEVICE = {"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_LAUNCHES = {"cuda_runtime", "cuda_driver", "runtime"}
_OPS = {"cpu_op", "operator", "user_annotation"}
_REPEATS = {"trace", "cuda_sync", "gpu_user_annotation", "overhead"}  # spans over others' time

# A start and a duration are rounded apart, so a child may seem to outlast its parent by this.
_ROUNDING_NS = 1000
_MAX_US = 2**63
_UNLAUNCHED, _OUTSIDE = "(launch not recorded)", "(outside any op)"
_WARNINGS = {
    "timeless": "Events with no valid time are left out: {}.",
    "unopened": "Ends with no beginning are left out: {}.",
    "unclosed": "Spans that never end are counted up to their thread's last event: {}.",
    "crossing": "Spans that overlap another without nesting in it are shown beside it: {}.",
}

# Start, minus the end, place in the file, name, and what device events know it by. Sorted as it
# is, that puts each span after those around it. An allocation has no name, and then its bytes.
_Span = tuple[int, int, int, str | None, Any]


@dataclass
class _Thread:
    spans: list[_Span] = field(default_factory=list)
    marks: list[tuple[int, str, int, str]] = field(default_factory=list)  # time, phase, place, name
    last_ns: int = -_MAX_US * 1000


def read_events(events: Iterable[Event]) -> tuple[Tree, list[str]]:
    reader = _Reader()
    for place, event in enumerate(events):
        try:
            reader.add(event, place)
        except (KeyError, OverflowError, TypeError, ValueError):
            reader.oddities["timeless"] += 1
    tree = reader.finish()
    return tree, [_WARNINGS[kind].format(n) for kind, n in reader.oddities.items() if n]


class _Reader:
    def __init__(self) -> None:
        self.oddities: Counter[str] = Counter()
        self._tree = Tree()
        self._threads: dict[tuple[str, str], _Thread] = defaultdict(_Thread)
        self._thread_names: dict[tuple[str, str], str] = {}
        self._on_device: list[tuple[str, int, Hashable, Hashable]] = []
        self._launchers: dict[Hashable, int] = {}
        self._has_ops = False
        self._name = functools.cache(_clean)  # a million events share a few names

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
            if 0 < (size_bytes := int(float(args["Bytes"]) // 1)) < _MAX_US:
                at_ns = _ns(event["ts"])
                self._threads[where].spans.append((at_ns, -at_ns, place, None, size_bytes))
        elif phase == "M" and event.get("name") == "thread_name" and args.get("name"):
            self._thread_names[where] = self._name(str(args["name"]))

    def _add_complete(self, event: Event, args: Event, where: tuple[str, str], place: int) -> None:
        category = str(event.get("cat")).lower()
        if category in _REPEATS and (category != "trace" or where[0] in ("Spans", "Traces")):
            return
        name, start_ns = self._name(str(event.get("name") or "")), _ns(event["ts"])
        # For what was running when it stopped, Chrome writes no duration and Perfetto -1.
        if event.get("dur") in (None, -1):
            self._mark(where, start_ns, "X", place, name)
            return
        if (duration_ns := _ns(event["dur"])) < 0:
            raise ValueError
        launch, op = args.get("correlation"), args.get("External id", args.get("external id"))
        # Other tracers have a category "kernel" too, for the operating system's.
        if category in _DEVICE and (launch is not None or "stream" in args or not args):
            self._on_device.append((name or "(unnamed)", duration_ns, str(launch), (str(op),)))
            return
        known_by: Hashable = None
        if category in _LAUNCHES and launch is not None:
            known_by = str(launch)
        elif category in _OPS:
            self._has_ops = True
            known_by = (str(op),) if op else None
        thread, end_ns = self._threads[where], start_ns + duration_ns
        thread.spans.append((start_ns, -end_ns, place, name, known_by))
        thread.last_ns = max(thread.last_ns, end_ns)

    def _mark(self, where: tuple[str, str], at_ns: int, phase: str, place: int, name: str) -> None:
        thread = self._threads[where]
        thread.marks.append((at_ns, phase, place, name))
        thread.last_ns = max(thread.last_ns, at_ns)

    def finish(self) -> Tree:
        tree = self._tree
        # PyTorch's threads are named by their ids, which would keep two runs from lining up.
        by_thread = len(self._threads) > 1 and not self._has_ops and not self._on_device
        for where, thread in self._threads.items():
            self._pair(thread)
            name = self._thread_names.get(where) or _clean(f"thread {where[1]}")
            self._nest(thread.spans, tree.child(ROOT, name) if by_thread else ROOT)
            thread.spans.clear()
        for name, duration_ns, launch, op in self._on_device:
            parent = self._launchers.get(launch) or self._launchers.get(op)
            node = tree.child(parent or tree.child(ROOT, _UNLAUNCHED), name)
            tree.own["device"][node] += duration_ns
        for weight in {"host", "device"} & set(tree.own):
            tree.own[weight].update({node: ns / 1000 for node, ns in tree.own[weight].items()})
        return tree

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
                    thread.spans.append((start_ns, -at_ns, first_place, closed, None))
        for start_ns, place, name in opened + endless:
            thread.spans.append((start_ns, -thread.last_ns, place, name, None))
            self.oddities["unclosed"] += 1
        thread.marks.clear()

    def _nest(self, spans: list[_Span], root: int) -> None:
        tree = self._tree
        around: list[list[int]] = []  # end, node, and the time that no child has taken yet
        spans.sort()
        for start_ns, minus_end_ns, _, name, extra in spans:
            end_ns = -minus_end_ns
            while around and (past_ns := end_ns - around[-1][0]) > 0:
                inside_ns = around[-1][0] - start_ns
                if past_ns <= _ROUNDING_NS and past_ns < inside_ns:
                    break
                self.oddities["crossing"] += inside_ns > _ROUNDING_NS
                _, node, own_ns = around.pop()
                tree.own["host"][node] += max(own_ns, 0)
            parent = around[-1][1] if around else root
            if name is None:
                tree.own["bytes"][parent or tree.child(ROOT, _OUTSIDE)] += extra
                continue
            node = tree.child(parent, name or "(unnamed)")
            if extra is not None:
                # A kernel belongs to the op, not to the cudaLaunchKernel inside it. A graph's
                # launch is kept: it is all there is to say where its kernels came from.
                skipped = type(extra) is str and parent != ROOT and "GraphLaunch" not in name
                self._launchers[extra] = parent if skipped else node
            if end_ns > start_ns:
                if around:
                    around[-1][2] -= end_ns - start_ns
                around.append([end_ns, node, end_ns - start_ns])
        for _, node, own_ns in around:
            tree.own["host"][node] += max(own_ns, 0)


def _ns(time_us: Any) -> int:
    if type(time_us) is not int:
        time_us = float(time_us)
    if not -_MAX_US < time_us < _MAX_US:
        raise ValueError
    return round(time_us * 1000)


def _clean(name: str) -> str:
    """JSON can spell half of a surrogate pair, which no file or terminal can take."""
    return name.encode(errors="backslashreplace").decode()
