"""How to run a latent of a given shape through the executor, within a memory budget."""

import dataclasses
import functools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from labkit import _units
from labkit.decode import _footprint, _techniques
from labkit.decode._buffers import list_buffers, plan_buffers
from labkit.decode._layers import layers_of
from labkit.decode._precision import Precision
from labkit.decode._problems import problems, strip_problems
from labkit.decode._schedule import Schedule, Scheduler, one_pixel_bytes, widest_pixel_bytes
from labkit.decode._steps import Steps
from labkit.memory import _free
from labkit.memory._planner import peak_live_bytes
from labkit.ops.conv import _select
from labkit.ops.conv._database import Database
from labkit.ops.conv._problem import Problem
from labkit.ops.conv._solver import Solver

TILES = (256, 512, 768, 1024, 1280)
MAX_SHAPES = 64

# One 1024×1024 image fills any GPU, so a larger batch would only take more memory.
_BATCH_LATENT_PIXELS = 128 * 128
# The batch is a grid's last dimension in the kernels, and the drivers stop that at 65,535.
_MAX_BATCH = 4096
# A graph keeps its working memory between calls. Past about 1280×1280 that is gigabytes, and the
# kernels last long enough to hide their launches anyway.
_GRAPH_LATENT_PIXELS = 160 * 160
# malloc maps a block of 32 MiB or more anew each time, and its page faults cost more than its use.
_CPU_STRIP_BYTES = 2**24
# Winograd halves the time. With less than this share of a frame's memory, recomputing doubles it.
_WORTH_LARGE_WEIGHTS = 0.25
_HOST_SHARE = 0.5  # of free RAM, for spilling


class Solvers(NamedTuple):
    """Which a plan leaves open."""

    large_weights: bool = True
    workspace_bytes: float = math.inf


class Plan(NamedTuple):
    batch: int  # items decoded at once
    size_bytes: int  # the most that it adds on the device
    solvers: Solvers
    schedule: Schedule | None = None  # None for whole frames
    graph: bool = False  # whether to replay a captured graph, once the shape has been seen before
    why: str = ""


class Subject(NamedTuple):
    """A decode, as the tuning database knows it."""

    device: torch.device
    key: str


class Planner:
    """`budget_bytes` is the user's, if any. The methods take what a call may use just now."""

    def __init__(
        self,
        steps: Steps,
        precision: Precision,
        device: torch.device,
        database: Database,
        budget_bytes: int | None,
        techniques: _techniques.Techniques,
    ) -> None:
        self.layers = layers_of(steps)
        self._wraps = self.layers[-1].wraps
        self.buffers = functools.lru_cache(MAX_SHAPES)(
            functools.partial(plan_buffers, steps, dtype=precision.first_dtype, device=device)
        )
        self._steps, self._precision, self._device = steps, precision, device
        self._database, self._budget_bytes, self._techniques = database, budget_bytes, techniques

    @functools.cached_property
    def pooled(self) -> bool:
        """Whether a whole frame's buffers are planned into one block.

        Some solvers have to copy their result there. A CPU hardly notices, but a GPU is bound by
        its memory.
        """
        if self._device.type == "cpu" or not self._techniques.pooling:
            return self._techniques.pooling
        choose, pixel = self.chooser(Solvers()), (1, self.layers[0].channels, 1, 1)
        return all(
            (solver := choose(problem)).workspace_bytes(problem)
            <= solver.workspace_bytes(dataclasses.replace(problem, into=False))
            for problem in problems(
                self._steps, pixel, self._device, self._precision.first_dtype, into=True
            )
        )

    def chooser(self, solvers: Solvers) -> Callable[[Problem], Solver]:
        if not self._techniques.solvers:
            return functools.partial(_techniques.vendors, folds=self._techniques.fusion)
        select = _select.immediate if solvers.large_weights else _select.frugal
        return functools.partial(
            select, database=self._database, limit_bytes=solvers.workspace_bytes
        )

    def plan(self, shape: torch.Size, allowed_bytes: float) -> Plan | None:
        """None if nothing fits."""
        tuned = self._database.winner(self.subject(shape)) if self._techniques.tiles else None
        kind, _, number = (tuned or "").partition(" ")
        is_known = kind in ("batch", "tile") and re.fullmatch(r"[1-9][0-9]{0,5}", number)
        if is_known and (plan := self._named(kind, int(number), shape, allowed_bytes)):
            return plan._replace(why="tuning found it the fastest")
        return self.by_rule(shape, allowed_bytes)

    def by_rule(self, shape: torch.Size, allowed_bytes: float) -> Plan | None:
        items, _, height, width = shape
        fastest = max(1, min(items, _MAX_BATCH, _BATCH_LATENT_PIXELS // (height * width)))
        if not self._techniques.batching:
            fastest = min(items, _MAX_BATCH)
        for large_weights in (True, False):
            for batch in _halvings(fastest):
                if plan := self._frames(shape, allowed_bytes, batch, large_weights):
                    return plan._replace(why=_why_frames(items, fastest, batch))
            if plan := self._strips(shape, allowed_bytes, self._tile(), large_weights):
                frame = _units.size(self._frame_bytes(shape, 1, Solvers(large_weights)))
                why = f"a whole frame would take {frame}"
                return plan._replace(why="only strips pad circularly" if self._wraps else why)
        return None

    def candidates(self, shape: torch.Size, allowed_bytes: float) -> dict[str, Plan]:
        """What tuning times, by the name that it stores. The rule's own choice comes first."""
        side = math.sqrt(shape[2] * shape[3]) * self.layers[-1].scale
        wanted = [("batch", batch) for batch in _halvings(min(shape[0], _MAX_BATCH))]
        tiles = sorted({*TILES, self._tile()}, reverse=True)
        wanted += [("tile", tile) for tile in tiles if tile < side]
        usual = self.by_rule(shape, allowed_bytes)
        names = {} if usual is None else {usual._replace(why=""): ""}
        for kind, number in wanted:
            if plan := self._named(kind, number, shape, allowed_bytes):
                names[plan] = names.get(plan) or f"{kind} {number}"
        return {name or "by rule": plan for plan, name in names.items()}

    def for_one_pixel(self, plan: Plan) -> Plan:
        """The same calls, on a 1×1 latent."""
        schedule = plan.schedule and plan.schedule._replace(
            arena_bytes=one_pixel_bytes(self.layers)
        )
        return Plan(1, 0, plan.solvers, schedule)

    def least_bytes(self, shape: torch.Size) -> int:
        strips_bytes = self._scheduler(shape).least_bytes
        if self._wraps:
            return strips_bytes
        return min(self._frame_bytes(shape, 1, Solvers(False)), strips_bytes)

    def subject(self, shape: torch.Size) -> Subject:
        key = {
            "decode": [(layer.scale, layer.channels) for layer in self.layers],
            "precision": self._precision.name,
            "shape": list(shape),
            "budget_bytes": self._budget_bytes,
        }
        return Subject(self._device, json.dumps(key, separators=(",", ":")))

    def problems(self, shape: torch.Size, plan: Plan) -> Counter[Problem]:
        """How often a decode by this plan meets each convolution."""
        found: Counter[Problem] = Counter()
        half_sums = self._precision.half_sums
        for start in range(0, shape[0], plan.batch):
            if plan.schedule is None:
                found.update(self._frame_problems(shape, min(plan.batch, shape[0] - start)))
                continue
            for sweep in plan.schedule.sweeps:
                found.update(strip_problems(self.layers, sweep, shape, self._device, half_sums))
        return found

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
            solved = self._solved(shape, 1, Solvers())
            workspace_bytes = max(solver.workspace_bytes(problem) for problem, solver in solved)
            solvers, weight_bytes = Solvers(True, workspace_bytes), _weight_bytes(solved)
            extra_bytes = weight_bytes + _footprint.reserved_bytes(workspace_bytes, self._device)
            worth_bytes = _WORTH_LARGE_WEIGHTS * self._frame_bytes(shape, 1, Solvers(False))
            if not weight_bytes or allowed_bytes - extra_bytes < worth_bytes:
                return None
        scheduler = self._scheduler(shape)
        # A graph has an image of its own, and so has the call that captures it.
        last = self.layers[-1]
        graph_bytes = 2 * 4 * shape[2] * shape[3] * last.scale**2 * last.channels
        if self._may_graph(shape, 1):
            schedule = scheduler.fastest(allowed_bytes - extra_bytes - graph_bytes, tile)
            if schedule is not None and not schedule.host_bytes:
                size_bytes = schedule.size_bytes + extra_bytes + graph_bytes
                return Plan(1, size_bytes, solvers, schedule, graph=True)
        schedule = scheduler.fastest(allowed_bytes - extra_bytes, tile)
        return schedule and Plan(1, schedule.size_bytes + extra_bytes, solvers, schedule)

    def _frame_bytes(self, shape: torch.Size, batch: int, solvers: Solvers) -> int:
        part, solved = torch.Size((batch, *shape[1:])), self._solved(shape, batch, solvers)
        live_bytes = _footprint.frame_bytes(self.layers, part, solved, self._device)
        size_bytes = _weight_bytes(solved)
        if self.pooled:
            size_bytes += self.buffers(part).layout.size_bytes
        else:
            buffers = list_buffers(self._steps, part, self._precision.first_dtype, self._device)[1]
            live_bytes += peak_live_bytes(buffers)
        return size_bytes + _footprint.reserved_bytes(live_bytes, self._device)

    def _solved(
        self, shape: torch.Size, batch: int, solvers: Solvers
    ) -> list[tuple[Problem, Solver]]:
        choose = functools.cache(self.chooser(solvers))
        return [(problem, choose(problem)) for problem in self._frame_problems(shape, batch)]

    def _frame_problems(self, shape: torch.Size, batch: int) -> Iterator[Problem]:
        _, _, first_dtype, _, half_sums = self._precision
        part = batch, *shape[1:]
        return problems(self._steps, part, self._device, first_dtype, self.pooled, half_sums)

    def _scheduler(self, shape: torch.Size) -> Scheduler:
        spills = not _free.shares_host_memory(self._device)
        host_bytes = _HOST_SHARE * _free.free_host_bytes() if spills else 0
        return Scheduler(self.layers, shape, self._device, host_bytes)

    def _tile(self) -> int:
        if self._device.type == "cpu":
            return math.isqrt(_CPU_STRIP_BYTES // widest_pixel_bytes(self.layers))
        return TILES[-1]

    def _may_graph(self, shape: torch.Size, batch: int) -> bool:
        if self._device.type != "cuda" or shape[2] * shape[3] > _GRAPH_LATENT_PIXELS:
            return False
        # Under a budget, a second shape would need memory of its own.
        return self._budget_bytes is None or shape[0] % batch == 0


def _weight_bytes(solved: list[tuple[Problem, Solver]]) -> int:
    """What packing adds beyond the one copy of the weights that a budget leaves out."""
    return int(sum(4 * p.depth * p.outputs * solver.weight_growth for p, solver in solved))


def _halvings(count: int) -> Iterator[int]:
    while count > 1:
        yield count
        count = -(-count // 2)
    yield 1


def _why_frames(items: int, fastest: int, batch: int) -> str:
    if batch < fastest:
        return f"whole frames fit, {batch} at a time"
    return "whole frames fit" + f", and more than {batch} at a time gain nothing" * (batch < items)
