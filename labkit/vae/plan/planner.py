"""Plans, and what the planners for images and for clips share."""

import contextlib
import functools
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from labkit.ops.conv import select
from labkit.ops.conv.database import Database
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver
from labkit.vae.graph import fuse, prologues
from labkit.vae.graph.network import Graph
from labkit.vae.graph.op import Mode, Shape
from labkit.vae.graph.ops.conv import Conv
from labkit.vae.plan import memory
from labkit.vae.plan.program import Program
from labkit.vae.plan.schedule import Schedule
from labkit.vae.precision import Precision
from labkit.vae.tuning_key import Subject, tuning_key

MAX_SHAPES = 64
# The batch is a grid's last dimension in the kernels, and the drivers stop that at 65,535.
MAX_BATCH = 4096
# One 1024×1024 image fills any GPU, so a larger batch would only take more memory.
_BATCH_LATENT_PIXELS = 128 * 128


class Stage(NamedTuple):
    """A graph that a clip goes through, with its buffers in the plan's block."""

    graph: Graph
    side: int | None  # of a tile, in latent pixels; None for whole frames
    scratch_elements: int
    offsets: tuple[int, ...]  # of the working buffers, which all stages begin at the block's start
    sizes_bytes: tuple[int, ...]  # of their places
    working_bytes: int
    cache_bytes: int  # of each
    clip_frames: int = 1  # as `Mode` has it
    history_bytes: int = 0  # beside the block, for each cache
    caches: int = 1  # with fewer than tiles and items, each segment builds its cache up again


class Chunks(NamedTuple):
    """How a clip goes through its stages. Lengths are in latent frames."""

    length: int
    stages: tuple[Stage, ...]
    temporary_bytes: int  # what an allocator takes beside the block
    segment: int | None = None  # what all tiles and items finish before any goes on; None for all
    between_bytes: int = 0  # of one item's segment, between two stages

    @property
    def block_bytes(self) -> int:
        caches_bytes = sum(stage.caches * stage.cache_bytes for stage in self.stages)
        return max(stage.working_bytes for stage in self.stages) + caches_bytes + self.between_bytes


class Plan(NamedTuple):
    batch: int  # items at once
    size_bytes: int  # the most that it adds on the device
    large_weights: bool  # whether solvers may pack weights that are several times the plain ones
    schedule: Schedule | None = None  # for strips
    graph: bool = False  # whether to replay a CUDA graph
    why: str = ""
    chunks: Chunks | None = None
    tile: int | None = None  # in pixels of the image


class Policy:
    """The choices that change only the speed. A study overrides one to measure what it gains."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def context(self) -> contextlib.AbstractContextManager[None]:
        """Around all planning and running."""
        return contextlib.nullcontext()

    def fuse(self, graph: Graph) -> Graph:
        return fuse.fuse(graph)

    def solver(self, problem: Problem, large_weights: bool) -> Solver:
        choose = select.immediate if large_weights else select.frugal
        return choose(problem, self.database, math.inf)

    def pools(self, device: torch.device, copies: bool) -> bool:
        """Whether whole frames get a planned block. `copies` says that some solver would have to
        copy into it, which a CPU hardly notices, but a GPU does.
        """
        return device.type == "cpu" or not copies

    def batch(self, latent_pixels: int) -> int:
        return max(1, _BATCH_LATENT_PIXELS // latent_pixels)

    def tuned(self, subject: Subject) -> str | None:
        return self.database.winner(subject)


class Planner(ABC):
    """For a packed graph. Sizes are those of the caller's input.

    `budget_bytes` is the user's, if any. The methods take what a call may use just now.
    """

    def __init__(
        self,
        graph: Graph,
        precision: Precision,
        device: torch.device,
        policy: Policy,
        budget_bytes: int | None,
    ) -> None:
        self.graph, self.precision, self.device = graph, precision, device
        self.mode = Mode(device, precision.half_sums)
        self._policy, self._budget_bytes = policy, budget_bytes
        self._footprints = {
            large: memory.Footprint(functools.partial(policy.solver, large_weights=large))
            for large in (True, False)
        }

    @abstractmethod
    def by_rule(self, size: torch.Size, allowed_bytes: float) -> Plan | None: ...

    @abstractmethod
    def least_bytes(self, size: torch.Size) -> int: ...

    @abstractmethod
    def programs(self, size: torch.Size, plan: Plan) -> Iterator[tuple[Program, int]]:
        """Those that the plan runs, and how often."""

    @abstractmethod
    def _worth_timing(self, size: torch.Size) -> list[tuple[str, int]]: ...

    @abstractmethod
    def named(self, kind: str, number: int, size: torch.Size, allowed_bytes: float) -> Plan | None:
        """Such as a "tile" of 512. None if it does not fit, or is not of this planner's kinds."""

    def plan(self, size: torch.Size, allowed_bytes: float) -> Plan | None:
        """None if nothing fits."""
        tuned = re.fullmatch(r"(\w+) ([1-9]\d{0,5})", self._policy.tuned(self.subject(size)) or "")
        if tuned and (plan := self.named(tuned[1], int(tuned[2]), size, allowed_bytes)):
            return plan._replace(why="tuning found it the fastest")
        return self.by_rule(size, allowed_bytes)

    def candidates(self, size: torch.Size, allowed_bytes: float) -> dict[str, Plan]:
        """What tuning times, by the name that it stores. The rule's own choice comes first."""
        usual = self.by_rule(size, allowed_bytes)
        names = {} if usual is None else {usual._replace(why=""): ""}
        for kind, number in self._worth_timing(size):
            if plan := self.named(kind, number, size, allowed_bytes):
                plan = plan._replace(why="")
                names[plan] = names.get(plan) or f"{kind} {number}"
        return {name or "by rule": plan for plan, name in names.items()}

    def returned_size(self, size: torch.Size) -> torch.Size:
        """Of what a call hands over, which no budget counts."""
        return self.graph.output_size(size)

    def problems(self, size: torch.Size, plan: Plan) -> Counter[Problem]:
        """How often this plan meets each convolution."""
        found: Counter[Problem] = Counter()
        for steps, count in self.programs(size, plan):
            for problem, _ in memory.convolutions(steps):
                found[problem] += count
        return found

    def subject(self, size: torch.Size) -> Subject:
        key = tuning_key(self.graph, self.precision.name, size, self._budget_bytes)
        return Subject(self.device, key)

    def with_prologues(self, fused: Graph) -> Graph:
        """For whole frames with large weights."""
        if not self.precision.allows_winograd:
            return fused
        return prologues.with_prologues(fused, self._gains_by_prologue)

    def _gains_by_prologue(self, conv: Conv, prologue: str) -> bool:
        """Solvers that fuse one are chosen by the channels, so any size will do to ask."""
        outputs, inputs, *_, size = conv.weight.shape
        problem = Problem(
            device=self.device, dtype=conv.weight.dtype, height=64, width=64, inputs=inputs,
            outputs=outputs, filter=(size, size), stride=(conv.stride, conv.stride),
            upsample=conv.upsample, padding_mode=conv.padding_mode,
            into=True, prologue=prologue, taps=conv.taps,
            epilogue="rms" if conv.finishes else "norm", half_sums=self.mode.half_sums,
        )  # fmt: skip
        return self._policy.solver(problem, True).fuses_prologue

    def shape(self, frames: int, height: int, width: int) -> Shape:
        """Of the graph's input."""
        return Shape(frames, height, width, self.graph.channels, torch.float32)


def halvings(count: int) -> Iterator[int]:
    while count > 1:
        yield count
        count = -(-count // 2)
    yield 1
