"""Plans for VAEs with GroupNorm: whole frames, or strips."""

import dataclasses
import functools
import math
from collections import Counter

import torch

from labkit import units
from labkit.decode import _footprint
from labkit.decode._buffers import list_buffers
from labkit.decode._layers import Layers, layers_of
from labkit.decode._plan import (
    MAX_BATCH,
    Plan,
    Planner,
    Solvers,
    halvings,
    weight_bytes,
    why_frames,
)
from labkit.decode._problems import problems, strip_problems
from labkit.decode._schedule import Scheduler, one_pixel_bytes, widest_pixel_bytes
from labkit.memory import free
from labkit.memory.planner import peak_live_bytes
from labkit.ops.conv.problem import Problem

TILES = (256, 512, 768, 1024, 1280)

# malloc maps a block of 32 MiB or more anew each time, and its page faults cost more than its use.
_CPU_STRIP_BYTES = 2**24
# Winograd halves the time. With less than this share of a frame's memory, recomputing doubles it.
_WORTH_LARGE_WEIGHTS = 0.25
_HOST_SHARE = 0.5  # of free RAM, for spilling


class ImagePlanner(Planner):
    _TUNABLE = ("batch", "tile")

    @functools.cached_property
    def layers(self) -> Layers:
        return layers_of(self._steps)

    @property
    def _wraps(self) -> bool:
        return self.layers[-1].wraps

    @functools.cached_property
    def pooled(self) -> bool:
        """Some solvers have to copy into a block. A CPU hardly notices, but a GPU does."""
        if self.device.type == "cpu" or not self._techniques.pooling:
            return self._techniques.pooling
        choose, pixel = self.chooser(Solvers()), (1, self.layers[0].channels, 1, 1)
        return all(
            (solver := choose(problem)).workspace_bytes(problem)
            <= solver.workspace_bytes(dataclasses.replace(problem, into=False))
            for problem in problems(
                self._steps, pixel, self.device, self.precision.first_dtype, into=True
            )
        )

    def by_rule(self, shape: torch.Size, allowed_bytes: float) -> Plan | None:
        fastest = self._fastest_batch(shape)
        for large_weights in (True, False):
            for batch in halvings(fastest):
                if plan := self._frames(shape, allowed_bytes, batch, large_weights):
                    return plan._replace(why=why_frames(shape[0], fastest, batch))
            if plan := self._strips(shape, allowed_bytes, self._tile(), large_weights):
                frame = units.size(self._frame_bytes(shape, 1, Solvers(large_weights)))
                why = f"a whole frame would take {frame}"
                return plan._replace(why="only strips pad circularly" if self._wraps else why)
        return None

    def for_one_pixel(self, plan: Plan) -> Plan:
        schedule = plan.schedule and plan.schedule._replace(
            arena_bytes=one_pixel_bytes(self.layers)
        )
        return Plan(1, 0, plan.solvers, schedule)

    def least_bytes(self, shape: torch.Size) -> int:
        strips_bytes = self._scheduler(shape).least_bytes
        if self._wraps:
            return strips_bytes
        return min(self._frame_bytes(shape, 1, Solvers(False)), strips_bytes)

    def problems(self, shape: torch.Size, plan: Plan) -> Counter[Problem]:
        if plan.schedule is None:
            return super().problems(shape, plan)
        found: Counter[Problem] = Counter()
        half_sums = self.precision.half_sums
        for sweep in plan.schedule.sweeps * shape[0]:
            found.update(strip_problems(self.layers, sweep, shape, self.device, half_sums))
        return found

    def _identity(self, shape: torch.Size) -> tuple[object, list[int]]:
        return [(layer.scale, layer.channels) for layer in self.layers], list(shape)

    def _wanted(self, shape: torch.Size) -> list[tuple[str, int]]:
        side = math.sqrt(shape[2] * shape[3]) * self.layers[-1].scale
        wanted = [("batch", batch) for batch in halvings(min(shape[0], MAX_BATCH))]
        tiles = sorted({*TILES, self._tile()}, reverse=True)
        return wanted + [("tile", tile) for tile in tiles if tile < side]

    def _named(self, kind: str, size: int, shape: torch.Size, allowed_bytes: float) -> Plan | None:
        make = self._frames if kind == "batch" else self._strips
        return make(shape, allowed_bytes, size, True) or make(shape, allowed_bytes, size, False)

    def _frames(
        self, shape: torch.Size, allowed_bytes: float, batch: int, large_weights: bool
    ) -> Plan | None:
        if self._wraps:
            return None
        size_bytes = self._frame_bytes(shape, batch, Solvers(large_weights))
        if size_bytes > allowed_bytes:
            return None
        graph = self._may_graph(shape, batch)
        return Plan(batch, size_bytes, Solvers(large_weights), graph=graph)

    def _strips(
        self, shape: torch.Size, allowed_bytes: float, tile: int, large_weights: bool
    ) -> Plan | None:
        solvers, extra_bytes = Solvers(False, 0), 0
        if large_weights:
            solved = self._solved(self._steps, (1, *shape[1:]), Solvers())
            workspace_bytes = max(solver.workspace_bytes(problem) for problem, solver in solved)
            solvers, packed_bytes = Solvers(True, workspace_bytes), weight_bytes(solved)
            extra_bytes = packed_bytes + _footprint.reserved_bytes(workspace_bytes, self.device)
            worth_bytes = _WORTH_LARGE_WEIGHTS * self._frame_bytes(shape, 1, Solvers(False))
            if not packed_bytes or allowed_bytes - extra_bytes < worth_bytes:
                return None
        scheduler = self._scheduler(shape)
        # A graph has an image of its own, and so has the call that captures it.
        last = self.layers[-1]
        graph_bytes = 2 * 4 * shape[2] * shape[3] * last.scale**2 * last.channels
        if self._may_graph(shape, 1):
            schedule = scheduler.fastest(allowed_bytes - extra_bytes - graph_bytes, tile)
            if schedule is not None and not schedule.host_bytes:
                size_bytes = schedule.size_bytes + extra_bytes + graph_bytes
                return Plan(1, size_bytes, solvers, schedule, graph=True, tile=schedule.tile)
        schedule = scheduler.fastest(allowed_bytes - extra_bytes, tile)
        return schedule and Plan(
            1, schedule.size_bytes + extra_bytes, solvers, schedule, tile=schedule.tile
        )

    def _frame_bytes(self, shape: torch.Size, batch: int, solvers: Solvers) -> int:
        part = torch.Size((batch, *shape[1:]))
        solved = self._solved(self._steps, part, solvers)
        live_bytes = _footprint.frame_bytes(self.layers, part, solved, self.device)
        size_bytes = weight_bytes(solved)
        if self.pooled:
            size_bytes += self.buffers(part).layout.size_bytes
        else:
            buffers = list_buffers(self._steps, part, self.precision.first_dtype, self.device)[1]
            live_bytes += peak_live_bytes(buffers)
        return size_bytes + _footprint.reserved_bytes(live_bytes, self.device)

    def _scheduler(self, shape: torch.Size) -> Scheduler:
        spills = not free.shares_host_memory(self.device)
        host_bytes = _HOST_SHARE * free.free_host_bytes() if spills else 0
        return Scheduler(self.layers, shape, self.device, host_bytes)

    def _tile(self) -> int:
        if self.device.type == "cpu":
            return math.isqrt(_CPU_STRIP_BYTES // widest_pixel_bytes(self.layers))
        return TILES[-1]
