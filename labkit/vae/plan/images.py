"""Plans for a graph without a past: batches of whole frames, or one frame in pieces."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from labkit import devices, units
from labkit.memory import free
from labkit.ops.conv.problem import Problem
from labkit.vae.graph.network import INPUT, Graph
from labkit.vae.plan import memory
from labkit.vae.plan.clips import ClipPlanner
from labkit.vae.plan.planner import MAX_BATCH, MAX_SHAPES, Plan, Planner, halvings
from labkit.vae.plan.program import Program, program
from labkit.vae.plan.schedule import Host, Schedule, Scheduler, widest_pixel_bytes

TILES = (256, 512, 768, 1024, 1280)

# malloc maps a block of 32 MiB or more anew each time, and its page faults cost more than its use.
_CPU_STRIP_BYTES = 2**24
# Winograd halves the time. With less than this share of a frame's memory, recomputing doubles it.
_WORTH_LARGE_WEIGHTS = 0.25
_HOST_SHARE = 0.5  # of free RAM, for spilling
_PINNED_SHARE = 0.25  # likewise. The system can neither swap nor move those pages
# A CUDA graph keeps its working memory between calls. Past about 1280×1280 that is gigabytes, and
# the kernels last long enough to hide their launches anyway.
_GRAPH_LATENT_PIXELS = 160 * 160
# Under a budget, strips are replayed at any size, up to these limits. A replay cannot be cancelled,
# and the driver keeps memory of its own for each step.
_MAX_REPLAYED_S, _MAX_REPLAYED_STEPS = 1.0, 20_000


class ImagePlanner(Planner):
    """Sizes are [items, channels, height, width].

    `holds` says whether CUDA graphs may keep their working memory between calls, and `pins`
    whether spills are pinned.
    """

    def __init__(self, *arguments: Any, holds: bool = True, pins: bool = True) -> None:
        super().__init__(*arguments)
        self.fused = fused = self._policy.fuse(self.graph)
        self._for_frames = {False: fused, True: self.with_prologues(fused)}  # by `large_weights`
        self._programs: dict[tuple[torch.Size, Graph], tuple[Program, memory.Buffers | None]] = {}
        self._scheduler: tuple[object, Scheduler] | None = None
        self._arguments, self._pins = arguments, pins
        self.holds = holds and devices.has_native_allocator(self.device)

    @functools.cached_property
    def _tiles(self) -> ClipPlanner | None:
        """For images so wide that no strip fits. Tiles have no summaries, and don't wrap."""
        is_local = not any(node.summary or node.op.wraps for node in self.graph.nodes)
        return ClipPlanner(*self._arguments, chunk=1) if is_local and self.graph.has_time else None

    @functools.cached_property
    def is_pooled(self) -> bool:
        """Whether a whole frame's buffers are planned into one block."""
        if self._policy.pools(self.device, copies=True):
            return True
        x, choose = self.shape(1, *[self.graph.scales[INPUT]] * 2), self._footprints[True].choose
        steps = program(self._for_frames[True], x, self.mode, pooled=True)
        copies = any(
            (needed_bytes := choose(problem).workspace_bytes(problem))
            and needed_bytes > choose(problem).workspace_bytes(replace(problem, into=False))
            for problem, _ in memory.convolutions(steps)
            if not problem.finishes  # those always write into a given tensor
        )
        return self._policy.pools(self.device, copies)

    def frames(
        self, size: torch.Size, large_weights: bool
    ) -> tuple[Program, memory.Buffers | None]:
        """The program for all of these items at once, and its buffers if it is pooled."""
        graph = self._for_frames[large_weights]
        if (key := (size, graph)) not in self._programs:
            if len(self._programs) == MAX_SHAPES:
                del self._programs[next(iter(self._programs))]
            x = self.shape(size[0], *size[2:])
            steps = program(graph, x, self.mode, pooled=self.is_pooled)
            self._programs[key] = steps, memory.plan_buffers(steps) if self.is_pooled else None
        return self._programs[key]

    def by_rule(self, size: torch.Size, allowed_bytes: float) -> Plan | None:
        fastest = min(size[0], MAX_BATCH, self._policy.batch(self._latent_pixels(size)))
        for large_weights in (True, False):
            for batch in halvings(fastest):
                if plan := self._in_frames(size, allowed_bytes, batch, large_weights):
                    return plan._replace(why=_why_frames(size[0], fastest, batch))
            if plan := self._in_strips(size, allowed_bytes, self._tile(), large_weights):
                frame = units.size(self._frame_bytes(size, 1, large_weights))
                return plan._replace(why=f"a whole frame would take {frame}")
        return None if self._tiles is None else self._tiles.by_rule(_as_clip(size), allowed_bytes)

    def least_bytes(self, size: torch.Size) -> int:
        sizes = [self._frame_bytes(size, 1, False), self._scheduler_for(size, False).least_bytes]
        if self._tiles is not None:
            sizes.append(self._tiles.least_bytes(_as_clip(size)))
        return int(min(sizes))

    def programs(self, size: torch.Size, plan: Plan) -> Iterator[tuple[Program, int]]:
        if self._tiles is not None and plan.chunks is not None:
            yield from self._tiles.programs(_as_clip(size), plan)
            return
        if plan.schedule is not None:
            for _, sweep, rows in plan.schedule.legs:
                yield from ((strip.steps, size[0]) for strip in sweep.strips(rows, self.mode))
            return
        parts = (min(plan.batch, size[0] - start) for start in range(0, size[0], plan.batch))
        for items, count in Counter(parts).items():
            yield self.frames(torch.Size((items, *size[1:])), plan.large_weights)[0], count

    def problems(self, size: torch.Size, plan: Plan) -> Counter[Problem]:
        """Of strips, each op's usual one. Those at the top and bottom are not worth tuning."""
        if plan.schedule is None:
            return super().problems(size, plan)
        found: Counter[Problem] = Counter()
        for _, sweep, rows in plan.schedule.legs:
            by_weight: dict[Tensor, Counter[Problem]] = defaultdict(Counter)
            for strip in sweep.strips(rows, self.mode):
                for problem, weight in memory.convolutions(strip.steps):
                    by_weight[weight][problem] += size[0]
            for counts in by_weight.values():
                _, usual = max(
                    ((n * each.height, each) for each, n in counts.items()), key=itemgetter(0)
                )
                found[usual] += counts[usual]
        return found

    def named(self, kind: str, number: int, size: torch.Size, allowed_bytes: float) -> Plan | None:
        if (make := {"batch": self._in_frames, "tile": self._in_strips}.get(kind)) is None:
            return None
        return make(size, allowed_bytes, number, True) or make(size, allowed_bytes, number, False)

    def _worth_timing(self, size: torch.Size) -> list[tuple[str, int]]:
        side = math.sqrt(self._latent_pixels(size)) * max(self.graph.scales.values())
        batches = [("batch", batch) for batch in halvings(min(size[0], MAX_BATCH))]
        tiles = sorted({*TILES, self._tile()}, reverse=True)
        return batches + [("tile", tile) for tile in tiles if tile < side]

    def _in_frames(
        self, size: torch.Size, allowed_bytes: float, batch: int, large_weights: bool
    ) -> Plan | None:
        size_bytes = self._frame_bytes(size, batch, large_weights)
        with_graph_bytes = size_bytes + self._graph_bytes(size, batch)
        if with_graph_bytes <= allowed_bytes and self._may_graph(size, batch):
            return Plan(batch, with_graph_bytes, large_weights, graph=True)
        return Plan(batch, size_bytes, large_weights) if size_bytes <= allowed_bytes else None

    def _in_strips(
        self, size: torch.Size, allowed_bytes: float, tile: int, large_weights: bool
    ) -> Plan | None:
        if large_weights and self.device.type == "cuda":  # there they are for whole frames
            return None
        steps = self.frames(torch.Size((1, *size[1:])), large_weights)[0]
        weight_bytes = self._footprints[large_weights].weight_bytes(steps)
        if large_weights:
            worth_bytes = _WORTH_LARGE_WEIGHTS * self._frame_bytes(size, 1, False)
            if not weight_bytes or allowed_bytes - weight_bytes < worth_bytes:
                return None
        scheduler = self._scheduler_for(size, large_weights)
        # Without a budget, strips mean that memory is short, and then no graph may keep any.
        may_graph = self.holds and self._budget_bytes is not None
        for graph in (True, False) if may_graph else (False,):
            extra_bytes = weight_bytes + (self._graph_bytes(size, 1) if graph else 0)
            schedule = scheduler.fastest(allowed_bytes - extra_bytes, tile, is_replayed=graph)
            if schedule is not None and (not graph or _may_replay(schedule)):
                size_bytes = schedule.size_bytes + extra_bytes
                return Plan(1, size_bytes, large_weights, schedule, graph, tile=schedule.tile)
        return None

    def _frame_bytes(self, size: torch.Size, batch: int, large_weights: bool) -> int:
        steps, buffers = self.frames(torch.Size((batch, *size[1:])), large_weights)
        footprint = self._footprints[large_weights]
        if buffers is None:
            working_bytes = memory.reserved_bytes(footprint.live_bytes(steps), self.device)
        else:
            scratch_bytes = memory.reserved_bytes(footprint.scratch_bytes(steps), self.device)
            working_bytes = buffers.layout.size_bytes + scratch_bytes
        return working_bytes + footprint.weight_bytes(steps)

    def _graph_bytes(self, size: torch.Size, batch: int) -> int:
        """A CUDA graph has its own input and result, and so has the call that captures it."""
        shapes, cast = self.graph.shapes(self.shape(batch, *size[2:])), self.graph.nodes[0]
        return 2 * (shapes[cast.outputs[0]].size_bytes + shapes[self.graph.output].size_bytes)

    def _may_graph(self, size: torch.Size, batch: int) -> bool:
        if self.device.type != "cuda" or self._latent_pixels(size) > _GRAPH_LATENT_PIXELS:
            return False
        if self._budget_bytes is not None:  # where a second shape would need memory of its own
            return self.holds and size[0] % batch == 0
        return self.holds or self.is_pooled

    def _scheduler_for(self, size: torch.Size, large_weights: bool) -> Scheduler:
        """The last is kept, since one plan asks it several things."""
        spills = not free.shares_host_memory(self.device)
        free_bytes = free.free_host_bytes() if spills else 0
        host = Host(_HOST_SHARE * free_bytes, _PINNED_SHARE * free_bytes if self._pins else 0)
        key = size[2:], large_weights, free_bytes.bit_length()
        if self._scheduler is None or self._scheduler[0] != key:
            x, footprint = self.shape(1, *size[2:]), self._footprints[large_weights]
            self._scheduler = key, Scheduler(self.fused, x, self.mode, footprint, host)
        return self._scheduler[1]

    def _latent_pixels(self, size: torch.Size) -> int:
        scale = self.graph.scales[INPUT]
        return -(-size[2] // scale) * -(-size[3] // scale)

    def _tile(self) -> int:
        if self.device.type == "cpu":
            return math.isqrt(_CPU_STRIP_BYTES // widest_pixel_bytes(self.fused))
        return TILES[-1]


def _may_replay(schedule: Schedule) -> bool:
    """A graph cannot hold a copy from pageable memory."""
    is_pageable = schedule.host_bytes and not schedule.is_pinned
    is_short = schedule.time_s <= _MAX_REPLAYED_S and schedule.steps <= _MAX_REPLAYED_STEPS
    return is_short and not is_pageable


def _as_clip(size: torch.Size) -> torch.Size:
    return torch.Size((*size[:2], 1, *size[-2:]))


def _why_frames(items: int, fastest: int, batch: int) -> str:
    if batch < fastest:
        return f"whole frames fit, {batch} at a time"
    if batch < items:
        return f"whole frames fit, and more than {batch} at a time gain nothing"
    return "whole frames fit"
