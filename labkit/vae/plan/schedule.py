"""Which tensors to keep between sweeps, where, and how tall each sweep's strips are.

An op that needs a tensor or a summary whole is a barrier, so each of those takes a sweep. Keeping
an activation spares later sweeps from computing it again, and leaves less memory for their strips.
The best schedule is the shortest path through the sets of tensors that can be kept.
"""

import bisect
import functools
import heapq
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from labkit import devices
from labkit.memory.planner import aligned
from labkit.memory.pool import ALIGNMENT_BYTES
from labkit.ops.running_norm import MAX_PARTS
from labkit.vae.graph.network import INPUT, Graph, Node
from labkit.vae.graph.op import Mode, Shape, Value
from labkit.vae.plan import memory, program
from labkit.vae.plan.strips import Sweep, ancestors

_LEAST_ROWS = 4  # at the finest resolution. Fewer would save little beside the carries
_MODEST_SHARE, _NEXT_TO_NOTHING = 0.95, 0.03  # of a schedule's memory, and of its time
_REPLAYED_CALL_S = 1e-5  # for an op in a CUDA graph
_MAX_KEPT = 2  # so that each has one end of the arena

Kept = frozenset[tuple[Value, bool]]  # each tensor, and whether it is on the host


class Leg(NamedTuple):
    """One sweep."""

    kept: Kept
    position: int  # of its last node in the graph
    # Where that one's output goes: nowhere, as only its summary is wanted; or into the "arena",
    # the "host", the "result", or in place "over" a kept tensor.
    into: str = ""
    over: Value | None = None
    left: Kept = frozenset()  # what is kept after it


class Schedule(NamedTuple):
    legs: tuple[tuple[Leg, Sweep, int], ...]  # with the rows of the last tensor in a strip
    arena_bytes: int
    host_bytes: int
    size_bytes: int  # on the device, the arena included
    tile: int  # the side of a square of the widest pixels, with as many bytes as its largest strip


class _Rates(NamedTuple):
    """Rough figures. They only rank schedules, which all give the same pixels."""

    flops_per_s: float
    bytes_per_s: float
    call_s: float  # to launch one op on one strip
    host_bytes_per_s: float = 8e9  # across the bus, from pageable memory


class Scheduler:
    """For one item of one size. It spills to the host only if `host_bytes` allows."""

    def __init__(
        self, graph: Graph, x: Shape, mode: Mode, footprint: memory.Footprint, host_bytes: float
    ) -> None:
        self._graph, self._mode, self._footprint = graph, mode, footprint
        self._shapes, self._host_bytes = graph.shapes(x), host_bytes
        whole = {value for node in graph.nodes for value in node.whole_inputs}
        self._barriers = [
            index
            for index, node in enumerate(graph.nodes)
            if node.summary is not None or node.outputs[0] in whole or node is graph.nodes[-1]
        ]
        self._whole = whole & self._graph.scales.keys()
        self._finest = max(graph.scales.values())
        self._pixel_bytes = widest_pixel_bytes(graph)
        self._rates = _rates(mode.device, self._shapes[graph.nodes[-1].inputs[0]].dtype)
        steps = program.program(graph, x, mode, pooled=False)
        self._work_s = {step.op: self._work_of(step) for step in steps}
        # Only these are worth keeping. What follows one is as cheap to make again as to read.
        self._costly = {
            node
            for node, step in zip(graph.nodes, steps, strict=True)
            if len(node.outputs) == 1 and program.flops([step])
        }
        summaries = [self._shapes[n.summary].size_bytes for n in graph.nodes if n.summary]
        self._summary_bytes = sum(summaries) + 6 * MAX_PARTS * max(summaries, default=0)
        self._legs: dict[tuple[Kept, int], list[tuple[Leg, int]]] = {}
        self._bounds_s: dict[Leg, tuple[float, float]] = {}
        self._sweeps: dict[object, Sweep] = {}
        self._sizes: dict[tuple[Sweep, int], tuple[float, int]] = {}

    @functools.cached_property
    def least_bytes(self) -> float:
        """Infinite if no sweeps are possible."""

        def live_bytes(leg: Leg) -> float:
            sweep = self.sweep(leg)
            return self._size(sweep, self._least_rows(sweep))[0] if sweep.is_possible else math.inf

        best_bytes = math.inf
        for arena_bytes in self._arenas():
            if arena_bytes < best_bytes:
                peak_bytes, legs = self._shortest(arena_bytes, live_bytes, max, best_bytes)
                if legs:
                    best_bytes = min(best_bytes, arena_bytes + self._reserved(peak_bytes))
        return best_bytes

    def fastest(self, budget_bytes: float, tile: int, *, is_replayed: bool) -> Schedule | None:
        """No strip has more bytes than `tile` × `tile` of the widest pixels at full resolution.

        It leaves the last of the budget to others, where that would gain next to nothing.
        """
        call_s = _REPLAYED_CALL_S if is_replayed else self._rates.call_s
        time_s, best = self._fastest(budget_bytes, tile, call_s, math.inf)
        if best is None:
            return None
        bound_s = time_s * (1 + _NEXT_TO_NOTHING)
        return self._fastest(_MODEST_SHARE * best.size_bytes, tile, call_s, bound_s)[1] or best

    def _fastest(
        self, budget_bytes: float, tile: int, call_s: float, bound_s: float
    ) -> tuple[float, Schedule | None]:
        best = None
        for arena_bytes in reversed(self._arenas()):
            if arena_bytes + self._reserved(0) > budget_bytes:
                continue
            limits = budget_bytes - arena_bytes, tile**2 * self._pixel_bytes
            rows = functools.cache(functools.partial(self._rows, *limits))
            cost = functools.partial(self._time_s, rows, call_s)
            time_s, legs = self._shortest(arena_bytes, cost, operator.add, bound_s, self._least_s)
            if legs:
                bound_s, best = time_s, (legs, *limits)
        return bound_s, best and self._schedule(*best)

    def sweep(self, leg: Leg) -> Sweep:
        last = self._graph.nodes[leg.position]
        outside = {value for value, is_on_host in leg.kept if is_on_host} | {INPUT}
        # An op's output may not share its rows with one of its inputs.
        if leg.into in ("host", "result") or leg.over in outside or leg.over in last.inputs:
            outside.add(last.outputs[0])
        key = leg.kept, leg.position, bool(leg.into), last.outputs[0] in outside
        if key not in self._sweeps:
            self._sweeps[key] = Sweep(
                self._graph, self._shapes, last, {INPUT, *dict(leg.kept)}, outside,
                stores=bool(leg.into),
            )  # fmt: skip
        return self._sweeps[key]

    def _shortest(
        self,
        arena_bytes: int,
        cost: Callable[[Leg], float],
        join: Callable[[float, float], float],
        bound: float,
        least: Callable[[Leg], tuple[float, float]] = lambda leg: (0, 0),
    ) -> tuple[float, list[Leg]]:
        """By A* search. No legs if there is no path that costs less than `bound`.

        `least` gives lower bounds for a leg and for all that follows it. Working out a leg's
        cost is slow, so that waits until its bound is the best.
        """
        queue: list[tuple[float, int, bool, float, list[Leg]]] = [(0.0, 0, True, 0.0, [])]
        order, seen = itertools.count(1), set()
        while queue and queue[0][0] < bound:
            _, _, is_costed, total, path = heapq.heappop(queue)
            kept, position = (path[-1].left, path[-1].position) if path else (frozenset(), -1)
            if (kept, position) in seen:
                continue
            if not is_costed:
                total = join(total, cost(path[-1]))
                heapq.heappush(queue, (total + least(path[-1])[1], -next(order), True, total, path))
                continue
            if position == len(self._graph.nodes) - 1:
                return total, path
            seen.add((kept, position))
            for leg, needed_bytes in self._legs_from(kept, position):
                if needed_bytes <= arena_bytes:
                    entry = total + sum(least(leg)), -next(order), False, total, [*path, leg]
                    heapq.heappush(queue, entry)
        return math.inf, []

    def _least_s(self, leg: Leg) -> tuple[float, float]:
        """Every op runs at least once."""
        if leg not in self._bounds_s:
            nodes = ancestors(self._graph, self._graph.nodes[leg.position], dict(leg.kept))
            own_s, rest_s = (
                sum(self._work_s[node.op][0] for node in each)
                for each in (nodes, self._graph.nodes[leg.position + 1 :])
            )
            self._bounds_s[leg] = own_s + self._transfer_s(leg), rest_s
        return self._bounds_s[leg]

    def _legs_from(self, kept: Kept, done: int) -> list[tuple[Leg, int]]:
        """Each with the arena that it needs."""
        if (kept, done) not in self._legs:
            barrier = self._barriers[bisect.bisect(self._barriers, done)]
            self._legs[kept, done] = [
                (leg, self._held_bytes(leg, on_host=False))
                for index in range(done + 1, barrier + 1)
                for leg in self._legs_to(kept, index, index == barrier)
                if self._held_bytes(leg, on_host=True) <= self._host_bytes
            ]
        return self._legs[kept, done]

    def _legs_to(self, kept: Kept, index: int, is_barrier: bool) -> Iterator[Leg]:
        node, places = self._graph.nodes[index], dict(kept)
        target, is_crowded = node.outputs[0], len(kept) == _MAX_KEPT
        if node is self._graph.nodes[-1]:
            yield Leg(kept, index, "result")
            return
        if is_barrier and target not in self._whole and not is_crowded:
            yield Leg(kept, index, left=kept)
        if not (is_barrier or node in self._costly):
            return
        needed = _needed(self._graph, frozenset({*places, target}))
        rest = frozenset(each for each in kept if each[0] in needed)
        if len(rest) >= _MAX_KEPT or (rest and is_crowded and target not in self._whole):
            return
        may_spill = self._host_bytes > 0 and target not in self._whole
        overwritten = [
            value
            for value in places.keys() - needed - self._whole
            if self._shapes[value] == self._shapes[target]
            and (may_spill or not places[value])
            and not any(each.op.wraps for each in ancestors(self._graph, node, places))
        ]
        for value in overwritten:
            yield Leg(kept, index, "over", value, rest | {(target, places[value])})
        if list(places.values()).count(False) < _MAX_KEPT:
            yield Leg(kept, index, "arena", left=rest | {(target, False)})
        if may_spill and not any(map(places.get, overwritten)):
            yield Leg(kept, index, "host", left=rest | {(target, True)})

    def _held_bytes(self, leg: Leg, *, on_host: bool) -> int:
        values = [value for value, place in leg.kept if place == on_host]
        if leg.into == ("host" if on_host else "arena"):
            values.append(self._graph.nodes[leg.position].outputs[0])
        return sum(in_arena(self._shapes[value]) for value in values)

    def _arenas(self) -> list[int]:
        """The sizes worth trying: nothing, a tensor, or it and one of a size that follows it."""
        nodes = (node for node in self._graph.nodes[:-1] if node in self._costly or node.summary)
        values = sorted({*(node.outputs[0] for node in nodes), *self._whole})
        sizes = [size for size, _ in itertools.groupby(in_arena(self._shapes[v]) for v in values)]
        pairs = [one + other for at, one in enumerate(sizes) for other in sizes[at : at + 3]]
        return sorted({0, *sizes, *pairs})

    def _least_rows(self, sweep: Sweep) -> int:
        return -(-_LEAST_ROWS * self._graph.scales[sweep.last.outputs[0]] // self._finest)

    def _size(self, sweep: Sweep, rows: int) -> tuple[float, int]:
        """The live bytes of a sweep, and those of its largest strip."""
        if (sweep, rows) not in self._sizes:
            steps = sweep.tallest(rows, self._mode)
            live_bytes = self._footprint.live_bytes(steps) + sweep.held_bytes(steps)
            largest = max(step.site.outputs[0].size_bytes for step in steps if step.site)
            self._sizes[sweep, rows] = live_bytes + self._summary_bytes, largest
        return self._sizes[sweep, rows]

    def _rows(self, room_bytes: float, tile_bytes: int, sweep: Sweep) -> int:
        """About those of the tallest strips that fit, or 0. Memory is nearly linear in them."""
        least = self._least_rows(sweep)
        if not sweep.is_possible or self._reserved(self._size(sweep, least)[0]) > room_bytes:
            return 0
        taller = max(least + 1, min(16 * least, sweep.height))
        (live, strip), (more_live, more_strip) = (self._size(sweep, n) for n in (least, taller))
        shares = (
            (room_bytes - self._reserved(live))
            / max(1, self._reserved(more_live) - self._reserved(live)),
            (tile_bytes - strip) / max(1, more_strip - strip),
        )
        return int(min(least + max(0, min(shares)) * (taller - least), sweep.height + sweep.lag))

    def _fitting_rows(self, room_bytes: float, tile_bytes: int, sweep: Sweep) -> int:
        """Those of the fewest strips that fit, all of one height."""
        least, total = self._least_rows(sweep), sweep.height + sweep.lag

        def fits(count: int) -> bool:
            live_bytes, strip_bytes = self._size(sweep, -(-total // count))
            return self._reserved(live_bytes) <= room_bytes and strip_bytes <= tile_bytes

        # The count that this finds has been seen to fit, even if sizes fall unevenly.
        counts = range(1, total // least + 1)
        found = bisect.bisect_left(counts, True, key=fits)
        return -(-total // counts[found]) if found < len(counts) else least

    def _time_s(self, rows: Callable[[Sweep], int], call_s: float, leg: Leg) -> float:
        if not rows(sweep := self.sweep(leg)):
            return math.inf
        time_s, count = self._transfer_s(leg), sweep.count(rows(sweep))
        for node in sweep.nodes:
            once_s, each_s = self._work_s.get(node.op) or self._copy_s(node)
            time_s += once_s + count * (call_s + each_s)
        return time_s

    def _transfer_s(self, leg: Leg) -> float:
        spilled = [value for value, is_on_host in leg.kept if is_on_host]
        if (target := self._graph.nodes[leg.position].outputs[0], True) in leg.left:
            spilled.append(target)
        spilled_bytes = sum(self._shapes[value].size_bytes for value in spilled)
        return spilled_bytes / self._rates.host_bytes_per_s

    def _work_of(self, step: program.Step) -> tuple[float, float]:
        """The seconds that an op takes on the image, and those that each strip adds."""
        assert step.site is not None
        op, site, rates = step.op, step.site, self._rates
        moved_bytes = sum(shape.size_bytes for shape in (*site.inputs, *site.outputs))
        reread_bytes = sum(site.inputs[index].size_bytes for index in op.whole_inputs)
        reread_bytes += sum(each.nbytes for each in vars(op).values() if torch.is_tensor(each))
        once_s = max(op.flops(site) / rates.flops_per_s, moved_bytes / rates.bytes_per_s)
        return once_s, reread_bytes / rates.bytes_per_s

    def _copy_s(self, node: Node) -> tuple[float, float]:
        value = max(*node.inputs, *node.outputs)
        return 2 * self._shapes[value].size_bytes / self._rates.bytes_per_s, 0

    def _schedule(self, legs: list[Leg], room_bytes: float, tile_bytes: int) -> Schedule:
        found = [
            (leg, sweep, self._fitting_rows(room_bytes, tile_bytes, sweep))
            for leg, sweep in zip(legs, map(self.sweep, legs), strict=True)
        ]
        sizes = [self._size(sweep, rows) for _, sweep, rows in found]
        arena_bytes = max(self._held_bytes(leg, on_host=False) for leg in legs)
        return Schedule(
            tuple(found),
            arena_bytes,
            max(self._held_bytes(leg, on_host=True) for leg in legs),
            arena_bytes + self._reserved(max(live_bytes for live_bytes, _ in sizes)),
            max(1, math.isqrt(max(strip_bytes for _, strip_bytes in sizes) // self._pixel_bytes)),
        )

    def _reserved(self, live_bytes: float) -> int:
        return memory.reserved_bytes(live_bytes, self._mode.device)


def widest_pixel_bytes(graph: Graph) -> int:
    """The largest activation's bytes, for each pixel of the finest resolution."""
    side = graph.scales[INPUT]
    shapes = graph.shapes(Shape(1, side, side, graph.channels, torch.float32))
    largest = max(
        shapes[value].channels * shapes[value].dtype.itemsize * scale**2
        for value, scale in graph.scales.items()
    )
    return -(-largest // max(graph.scales.values()) ** 2)


def in_arena(shape: Shape) -> int:
    return aligned(shape.size_bytes, ALIGNMENT_BYTES)


def _needed(graph: Graph, kept: frozenset[Value]) -> set[Value]:
    """Those of the kept tensors that the rest of the graph reads."""
    nodes = ancestors(graph, graph.nodes[-1], kept)
    return {value for node in nodes for value in node.inputs if value in kept}


def _rates(device: torch.device, dtype: torch.dtype) -> _Rates:
    if device.type != "cuda":
        per_thread = 4e10 if devices.cpu_has_arithmetic(dtype) else 2e9
        return _Rates(per_thread * torch.get_num_threads(), 5e9, 1e-4)
    count = devices.multiprocessors(device)
    return _Rates(count * 8e12 / dtype.itemsize, count * 1.8e10, 7e-5)
