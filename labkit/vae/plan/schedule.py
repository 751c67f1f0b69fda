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
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from labkit.memory.planner import Buffer, aligned, lay_out
from labkit.memory.pool import ALIGNMENT_BYTES
from labkit.ops.running_norm import MAX_PARTS
from labkit.vae.graph.network import INPUT, Graph, Node
from labkit.vae.graph.op import Mode, Shape, Value
from labkit.vae.plan import memory, program
from labkit.vae.plan.rates import rates
from labkit.vae.plan.strips import Sweep, ancestors

_LEAST_ROWS = 4  # at the finest resolution. Fewer would save little beside the carries
_MODEST_SHARE, _NEXT_TO_NOTHING = 0.95, 0.03  # of a schedule's memory, and of its time
# The host's memory is not free either: pinning takes 0.4 s a GiB, here shared among 50 calls.
_HOST_BYTE_S = 0.4 / 2**30 / 50
_TILE_ROWS = 8  # a GPU's convolutions take as long for part of a tile as for a whole one
_MAX_KEPT = 2  # so that each has one end of the arena

Kept = frozenset[tuple[Value, bool]]  # each tensor, and whether it is on the host
_Rows = Callable[[Sweep, bool], int]  # of a strip, with or without staging


class Leg(NamedTuple):
    """One sweep."""

    kept: Kept
    position: int  # of its last node in the graph
    # Where that one's output goes: nowhere, as only its summary is wanted; or into the "arena",
    # the "host", the "result", or in place "over" a kept tensor.
    into: str = ""
    over: Value | None = None
    left: Kept = frozenset()  # what is kept after it
    is_staged: bool = False  # whether its spilled tensors cross the bus beside the ops


class Schedule(NamedTuple):
    legs: tuple[tuple[Leg, Sweep, int], ...]  # with the rows of the last tensor in a strip
    arena_bytes: int
    host_bytes: int
    host_offsets: tuple[int, ...]  # in those, for each leg that goes into the "host"
    is_pinned: bool
    size_bytes: int  # on the device, the arena included
    tile: int  # the side of a square of the widest pixels, with as many bytes as its largest strip
    time_s: float  # a rough guess

    @property
    def steps(self) -> int:
        return sum(len(sweep.nodes) * sweep.count(rows) for _, sweep, rows in self.legs)


class Host(NamedTuple):
    """What a schedule may spill."""

    size_bytes: float = 0
    pinned_bytes: float = 0  # if it spills more than these, all is in pageable memory


class Scheduler:
    """For one item of one size."""

    def __init__(
        self, graph: Graph, x: Shape, mode: Mode, footprint: memory.Footprint, host: Host
    ) -> None:
        self._graph, self._mode, self._footprint = graph, mode, footprint
        self._shapes, self._host = graph.shapes(x), host
        whole = {value for node in graph.nodes for value in node.whole_inputs}
        self._barriers = [
            index
            for index, node in enumerate(graph.nodes)
            if node.summary is not None or node.outputs[0] in whole or node is graph.nodes[-1]
        ]
        self._whole = whole & self._graph.scales.keys()
        self._finest = max(graph.scales.values())
        self._pixel_bytes = widest_pixel_bytes(graph)
        self._rates = rates(mode.device, self._shapes[graph.output].dtype)
        steps = program.program(graph, x, mode, pooled=False)
        self._work_s = {step.op: self._rates.work_s(step) for step in steps}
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
        self._sizes: dict[tuple[Sweep, int], tuple[float, int, int]] = {}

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
        launch_s = 0 if is_replayed else self._rates.launch_s
        best = self._fastest(budget_bytes, tile, launch_s, math.inf)
        if best is None:
            return None
        bound_s = best.time_s * (1 + _NEXT_TO_NOTHING)
        return self._fastest(_MODEST_SHARE * best.size_bytes, tile, launch_s, bound_s) or best

    def _fastest(
        self, budget_bytes: float, tile: int, launch_s: float, bound_s: float
    ) -> Schedule | None:
        best = None
        for arena_bytes in reversed(self._arenas()):
            if arena_bytes + self._reserved(0) > budget_bytes:
                continue
            limits = budget_bytes - arena_bytes, tile**2 * self._pixel_bytes
            rows = functools.cache(functools.partial(self._rows, *limits))
            cost = functools.partial(self._time_s, rows, launch_s)
            time_s, legs = self._shortest(arena_bytes, cost, operator.add, bound_s, self._least_s)
            if legs:
                bound_s, best = time_s, (legs, time_s, launch_s, *limits)
        return best and self._schedule(*best)

    def sweep(self, leg: Leg) -> Sweep:
        last = self._graph.nodes[leg.position]
        spilled = {value for value, is_on_host in leg.kept | leg.left if is_on_host}
        outside = spilled | {INPUT}
        # An op's output may not share its rows with one of its inputs.
        if leg.into == "result" or leg.over in last.inputs:
            outside.add(last.outputs[0])
        key = leg.kept, leg.position, bool(leg.into), last.outputs[0] in outside, frozenset(spilled)
        if key not in self._sweeps:
            self._sweeps[key] = Sweep(
                self._graph, self._shapes, last, {INPUT, *dict(leg.kept)}, outside, spilled,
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
            self._bounds_s[leg] = max(own_s, *self._bus_s(leg)), rest_s
        return self._bounds_s[leg]

    def _legs_from(self, kept: Kept, done: int) -> list[tuple[Leg, int]]:
        """Each with the arena that it needs."""
        if (kept, done) not in self._legs:
            barrier = self._barriers[bisect.bisect(self._barriers, done)]
            self._legs[kept, done] = [
                (leg, self._held_bytes(leg, on_host=False))
                for index in range(done + 1, barrier + 1)
                for leg in self._legs_to(kept, index, index == barrier)
                if self._held_bytes(leg, on_host=True) <= self._host.size_bytes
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
        may_spill = self._host.size_bytes > 0 and target not in self._whole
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

    def _size(self, sweep: Sweep, rows: int, is_staged: bool = False) -> tuple[float, int]:
        """The live bytes of a sweep, and those of its largest strip."""
        if (sweep, rows) not in self._sizes:
            steps = sweep.tallest(rows, self._mode)
            self._sizes[sweep, rows] = (
                self._footprint.live_bytes(steps) + sweep.held_bytes(steps) + self._summary_bytes,
                sweep.staging_bytes(steps),
                max(step.site.outputs[0].size_bytes for step in steps if step.site),
            )
        live_bytes, staging_bytes, strip_bytes = self._sizes[sweep, rows]
        return live_bytes + (staging_bytes if is_staged else 0), strip_bytes

    def _rows(self, room_bytes: float, tile_bytes: int, sweep: Sweep, is_staged: bool) -> int:
        """About those of the tallest strips that fit, or 0. Memory is nearly linear in them."""
        least, size = self._least_rows(sweep), functools.partial(self._size, is_staged=is_staged)
        if not sweep.is_possible or self._reserved(size(sweep, least)[0]) > room_bytes:
            return 0
        taller = max(least + 1, min(16 * least, sweep.height))
        (live, strip), (more_live, more_strip) = (size(sweep, n) for n in (least, taller))
        shares = (
            (room_bytes - self._reserved(live))
            / max(1, self._reserved(more_live) - self._reserved(live)),
            (tile_bytes - strip) / max(1, more_strip - strip),
        )
        most = least + max(0, min(shares)) * (taller - least)
        heights = self._heights(sweep)
        return heights[bisect.bisect(heights, most) - 1]

    def _fitting_rows(
        self, room_bytes: float, tile_bytes: int, sweep: Sweep, is_staged: bool
    ) -> int:
        """Those of the fewest strips that fit, all of one height."""
        least = self._least_rows(sweep)

        def fits(rows: int) -> bool:
            live_bytes, strip_bytes = self._size(sweep, rows, is_staged)
            return self._reserved(live_bytes) <= room_bytes and strip_bytes <= tile_bytes

        # The rows that this finds have been seen to fit, even if sizes fall unevenly.
        heights = list({sweep.count(n): n for n in reversed(self._heights(sweep))}.values())
        found = bisect.bisect_left(heights, True, key=fits)
        return heights[found] if found < len(heights) else least

    def _heights(self, sweep: Sweep) -> Sequence[int]:
        """The rows that a strip may have, in ascending order. The last is for a single strip."""
        whole = sweep.height if sweep.count(sweep.height) == 1 else sweep.height + sweep.lag
        least = self._least_rows(sweep)
        has_filters = any(node.op.windows.height.size > 1 for node in sweep.nodes)
        if self._mode.device.type != "cuda" or not has_filters:
            return range(least, max(least, whole) + 1)
        return _tiled_heights(least, max(least, whole))

    def _time_s(self, rows: _Rows, launch_s: float, leg: Leg) -> float:
        return min(self._variant_s(rows, launch_s, each) for each in self._variants(leg))

    def _variants(self, leg: Leg) -> list[Leg]:
        """Staging hides the bus behind the ops, and leaves less memory for the strips."""
        may_stage = self.sweep(leg).spilled and self._is_pinned(leg)
        return [leg, leg._replace(is_staged=True)] if may_stage else [leg]

    def _variant_s(self, rows: _Rows, launch_s: float, leg: Leg) -> float:
        sweep = self.sweep(leg)
        if not (height := rows(sweep, leg.is_staged)):
            return math.inf
        device_s, count = 0.0, sweep.count(height)
        for node in sweep.nodes:
            once_s, each_s = self._work_s.get(node.op) or self._copy_s(node)
            device_s += once_s + count * (self._rates.gap_s + each_s)
        launches_s, bus_s = count * len(sweep.nodes) * launch_s, self._bus_s(leg)
        if leg.is_staged:  # nothing hides the first strip's way in, or the last one's way out
            time_s = max(device_s, launches_s, *bus_s) + sum(bus_s) / count
        elif self._is_pinned(leg):
            time_s = max(device_s + sum(bus_s), launches_s)
        else:  # the host waits for each pageable copy
            time_s = max(device_s, launches_s) + sum(bus_s)
        return time_s + (self._target(leg).size_bytes * _HOST_BYTE_S if leg.into == "host" else 0)

    def _bus_s(self, leg: Leg) -> tuple[float, float]:
        """To the device, and back."""
        rates, target = self._rates, self._graph.nodes[leg.position].outputs[0]
        rate = rates.pinned_bytes_per_s if self._is_pinned(leg) else rates.pageable_bytes_per_s
        read = [self._shapes[value] for value, is_on_host in leg.kept if is_on_host]
        written_bytes = self._target(leg).size_bytes if (target, True) in leg.left else 0
        return sum(shape.size_bytes for shape in read) / rate, written_bytes / rate

    def _is_pinned(self, leg: Leg) -> bool:
        return self._held_bytes(leg, on_host=True) <= self._host.pinned_bytes

    def _target(self, leg: Leg) -> Shape:
        return self._shapes[self._graph.nodes[leg.position].outputs[0]]

    def _copy_s(self, node: Node) -> tuple[float, float]:
        value = max(*node.inputs, *node.outputs)
        return 2 * self._shapes[value].size_bytes / self._rates.bytes_per_s, 0

    def _schedule(
        self, legs: list[Leg], time_s: float, launch_s: float, room_bytes: float, tile_bytes: int
    ) -> Schedule:
        rows = functools.partial(self._rows, room_bytes, tile_bytes)
        cost = functools.partial(self._variant_s, rows, launch_s)
        legs = [min(self._variants(leg), key=cost) for leg in legs]
        found = [
            (leg, sweep, self._fitting_rows(room_bytes, tile_bytes, sweep, leg.is_staged))
            for leg, sweep in zip(legs, map(self.sweep, legs), strict=True)
        ]
        sizes = [self._size(sweep, rows, leg.is_staged) for leg, sweep, rows in found]
        arena_bytes = max(self._held_bytes(leg, on_host=False) for leg in legs)
        host = lay_out(self._host_buffers(legs), ALIGNMENT_BYTES)
        return Schedule(
            tuple(found),
            arena_bytes,
            host.size_bytes,
            tuple(host.offsets),
            0 < host.size_bytes <= self._host.pinned_bytes,
            arena_bytes + self._reserved(max(live_bytes for live_bytes, _ in sizes)),
            max(1, math.isqrt(max(strip_bytes for _, strip_bytes in sizes) // self._pixel_bytes)),
            time_s,
        )

    def _host_buffers(self, legs: list[Leg]) -> list[Buffer]:
        """Each lasts as long as its tensor, and those that are written over that in turn."""
        buffers: list[Buffer] = []
        owners: dict[Value | None, int] = {}
        for index, leg in enumerate(legs):
            target = self._graph.nodes[leg.position].outputs[0]
            if leg.into == "host":
                owners[target] = len(buffers)
                buffers.append(Buffer(index, index + 1, self._target(leg).size_bytes))
            elif leg.over in owners:
                owners[target] = owners[leg.over]
            for place in {owners[value] for value, is_on_host in leg.kept if is_on_host}:
                buffers[place] = buffers[place]._replace(upper=index + 1)
        return buffers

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


@functools.lru_cache(256)
def _tiled_heights(least: int, whole: int) -> list[int]:
    """Whole tiles where a strip has room for one, and from eight tiles up, whole pairs of them."""
    pair = 2 * _TILE_ROWS
    heights = (*range(_TILE_ROWS), *range(0, 4 * pair, _TILE_ROWS), *range(4 * pair, whole, pair))
    return sorted({least, whole, *(rows for rows in heights if least < rows < whole)})


def _needed(graph: Graph, kept: frozenset[Value]) -> set[Value]:
    """Those of the kept tensors that the rest of the graph reads."""
    nodes = ancestors(graph, graph.nodes[-1], kept)
    return {value for node in nodes for value in node.inputs if value in kept}
