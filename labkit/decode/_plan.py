"""How to run a latent of a given shape through the executor, within a memory budget."""

import functools
import json
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from labkit import devices
from labkit.decode import _shapes, _techniques
from labkit.decode._buffers import plan_buffers
from labkit.decode._precision import Precision
from labkit.decode._problems import problems
from labkit.decode._schedule import Schedule
from labkit.decode._steps import Steps
from labkit.ops.conv import select
from labkit.ops.conv.database import Database
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver

MAX_SHAPES = 64
# The batch is a grid's last dimension in the kernels, and the drivers stop that at 65,535.
MAX_BATCH = 4096

# One 1024×1024 image fills any GPU, so a larger batch would only take more memory.
_BATCH_LATENT_PIXELS = 128 * 128
# A graph keeps its working memory between calls. Past about 1280×1280 that is gigabytes, and the
# kernels last long enough to hide their launches anyway.
_GRAPH_LATENT_PIXELS = 160 * 160

Solved = list[tuple[Problem, Solver]]


class Solvers(NamedTuple):
    """Which a plan leaves open."""

    large_weights: bool = True
    workspace_bytes: float = math.inf


class Chunks(NamedTuple):
    """How a causal VAE goes through a clip. Lengths are in latent frames."""

    length: int
    side: int | None  # of a tile, in latent pixels; None for whole frames
    segment: int | None  # what all tiles and items finish before any goes on; None for the clip
    caches: int  # with fewer than tiles and items, each segment builds its cache up again
    queries: int  # in a chunk of attention
    offsets: tuple[int, ...]  # of the working buffers in the block. The caches follow them
    working_bytes: int
    cache_bytes: int  # of each
    temporary_bytes: int  # what an allocator takes beside the block

    @property
    def block_bytes(self) -> int:
        return self.working_bytes + self.caches * self.cache_bytes


class Plan(NamedTuple):
    batch: int  # items decoded at once
    size_bytes: int  # the most that it adds on the device
    solvers: Solvers
    schedule: Schedule | None = None  # for strips
    graph: bool = False  # whether to replay a captured graph, once the shape has been seen before
    why: str = ""
    chunks: Chunks | None = None
    tile: int | None = None  # in pixels of the image


class Subject(NamedTuple):
    """A decode, as the tuning database knows it."""

    device: torch.device
    key: str


class Planner(ABC):
    """`budget_bytes` is the user's, if any. The methods take what a call may use just now."""

    _TUNABLE: tuple[str, ...]  # the kinds of plan that `_named` makes

    def __init__(
        self,
        steps: Steps,
        precision: Precision,
        device: torch.device,
        database: Database,
        budget_bytes: int | None,
        techniques: _techniques.Techniques,
    ) -> None:
        self.buffers = functools.lru_cache(MAX_SHAPES)(
            functools.partial(plan_buffers, steps, dtype=precision.first_dtype, device=device)
        )
        self._steps, self.precision, self.device = steps, precision, device
        self._database, self._budget_bytes, self._techniques = database, budget_bytes, techniques

    @property
    def pooled(self) -> bool:
        """Whether a whole frame's buffers are planned into one block."""
        return True

    @abstractmethod
    def by_rule(self, shape: torch.Size, allowed_bytes: float) -> Plan | None: ...

    @abstractmethod
    def least_bytes(self, shape: torch.Size) -> int: ...

    @abstractmethod
    def _wanted(self, shape: torch.Size) -> list[tuple[str, int]]:
        """What is worth timing."""

    @abstractmethod
    def _named(
        self, kind: str, size: int, shape: torch.Size, allowed_bytes: float
    ) -> Plan | None: ...

    @abstractmethod
    def _identity(self, shape: torch.Size) -> tuple[object, list[int]]:
        """What tuning tells apart: of the VAE, and of the shape."""

    def chooser(self, solvers: Solvers) -> Callable[[Problem], Solver]:
        if not self._techniques.solvers:
            return functools.partial(_techniques.vendors, folds=self._techniques.fusion)
        choose = select.immediate if solvers.large_weights else select.frugal
        return functools.partial(
            choose, database=self._database, limit_bytes=solvers.workspace_bytes
        )

    def plan(self, shape: torch.Size, allowed_bytes: float) -> Plan | None:
        """None if nothing fits."""
        tuned = self._database.winner(self.subject(shape)) if self._techniques.tiles else None
        kind, _, number = (tuned or "").partition(" ")
        is_known = kind in self._TUNABLE and re.fullmatch(r"[1-9][0-9]{0,5}", number)
        if is_known and (plan := self._named(kind, int(number), shape, allowed_bytes)):
            return plan._replace(why="tuning found it the fastest")
        return self.by_rule(shape, allowed_bytes)

    def candidates(self, shape: torch.Size, allowed_bytes: float) -> dict[str, Plan]:
        """What tuning times, by the name that it stores. The rule's own choice comes first."""
        usual = self.by_rule(shape, allowed_bytes)
        names = {} if usual is None else {usual._replace(why=""): ""}
        for kind, number in self._wanted(shape):
            if plan := self._named(kind, number, shape, allowed_bytes):
                plan = plan._replace(why="")
                names[plan] = names.get(plan) or f"{kind} {number}"
        return {name or "by rule": plan for plan, name in names.items()}

    def for_one_pixel(self, plan: Plan) -> Plan:
        """The same calls, on a 1×1 latent."""
        return Plan(1, 0, plan.solvers)

    def returned_shape(self, shape: torch.Size) -> torch.Size:
        """Of what a call hands over, which no budget counts."""
        return _shapes.image_shape(self._steps, shape)

    def subject(self, shape: torch.Size) -> Subject:
        vae, sides = self._identity(shape)
        key = {
            "decode": vae,
            "precision": self.precision.name,
            "shape": sides,
            "budget_bytes": self._budget_bytes,
        }
        return Subject(self.device, json.dumps(key, separators=(",", ":")))

    def problems(self, shape: torch.Size, plan: Plan) -> Counter[Problem]:
        """How often a decode by this plan meets each convolution."""
        found: Counter[Problem] = Counter()
        for start in range(0, shape[0], plan.batch):
            part = min(plan.batch, shape[0] - start), *shape[1:]
            found.update(self._problems(self._steps, part))
        return found

    def _fastest_batch(self, shape: torch.Size) -> int:
        items, _, height, width = shape
        if not self._techniques.batching:
            return min(items, MAX_BATCH)
        return max(1, min(items, MAX_BATCH, _BATCH_LATENT_PIXELS // (height * width)))

    def _solved(self, steps: Steps, shape: Sequence[int], solvers: Solvers) -> Solved:
        choose = functools.cache(self.chooser(solvers))
        return [(problem, choose(problem)) for problem in self._problems(steps, shape)]

    def _problems(self, steps: Steps, shape: Sequence[int]) -> Iterator[Problem]:
        _, _, first_dtype, _, half_sums = self.precision
        return problems(steps, shape, self.device, first_dtype, self.pooled, half_sums)

    def _may_graph(self, shape: torch.Size, batch: int) -> bool:
        # Under capture, cudaMallocAsync's addresses are not mapped yet, and Triton refuses them.
        if not devices.has_native_allocator(self.device):
            return False
        if shape[2] * shape[3] > _GRAPH_LATENT_PIXELS:
            return False
        # Under a budget, a second shape would need memory of its own.
        return self._budget_bytes is None or shape[0] % batch == 0


def weight_bytes(solved: Solved) -> int:
    """What packing adds beyond the one copy of the weights that a budget leaves out."""
    return int(sum(4 * p.depth * p.outputs * solver.weight_growth for p, solver in solved))


def halvings(count: int) -> Iterator[int]:
    while count > 1:
        yield count
        count = -(-count // 2)
    yield 1


def why_frames(items: int, fastest: int, batch: int) -> str:
    if batch < fastest:
        return f"whole frames fit, {batch} at a time"
    return "whole frames fit" + f", and more than {batch} at a time gain nothing" * (batch < items)
