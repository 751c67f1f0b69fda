"""Fits plans to the budget, or else to the memory that is free."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from labkit import units
from labkit.errors import InputError, is_out_of_memory
from labkit.memory import free
from labkit.memory.pool import Pool
from labkit.vae.graph.network import INPUT
from labkit.vae.plan.planner import MAX_SHAPES, Plan, Planner

_FREE_SHARE = 0.9  # other programs and other threads allocate too
_STEPS_PER_DOUBLING = 4  # free memory is rounded down to these, or no plan would be met twice
_HOST_GROWTH = 2  # diffusers takes about twice labkit's memory for the same frame

Tile = tuple[float, float, float]  # the input's frames, height and width


class BudgetTooSmall(InputError):
    """No plan fits."""


class Room(NamedTuple):
    """What a host says of memory. It counts where the user has set no budget."""

    # Its users turn tiles on to save memory, so a plan takes about what one of them would.
    tile: Tile | None = None
    free_bytes: Callable[[torch.device], int] | None = None
    pins: bool = True  # whether its memory may be pinned for spills, with a budget too
    holds: bool = True  # whether CUDA graphs may keep their working memory between calls


class Fitter:
    def __init__(
        self,
        planner: Planner,
        budget_bytes: int | None,
        room: Room,
        pool: Pool,
        result_dtype: torch.dtype,
    ) -> None:
        self._planner, self._budget_bytes, self._room = planner, budget_bytes, room
        self._tile_bytes = functools.lru_cache(MAX_SHAPES)(
            functools.partial(_tile_bytes, planner, room.tile)
        )
        self._pool, self._result_dtype = pool, result_dtype
        self.plans = functools.lru_cache(MAX_SHAPES)(planner.plan)
        self.roomy: set[torch.Size] = set()  # shapes that a GPU's free memory has held

    def plan(self, size: torch.Size) -> Plan:
        if self._budget_bytes is None:
            return self._plan_for_free_memory(size)
        plan = self.plans(size, self._budget_bytes)
        if plan is None:
            height, width = max(size[-2:], self._planner.returned_size(size)[-2:])
            least_bytes = self._planner.least_bytes(size)
            raise BudgetTooSmall(
                f"the memory budget is too small: the least is {least_bytes} bytes "
                f"({math.ceil(least_bytes / 2**20 * 100) / 100:.2f} MiB) for a {width}×{height} "
                f"{'clip' if len(size) == 5 else 'image'} in {self._planner.precision.name}"
            )
        return plan

    def allowed_bytes(self, size: torch.Size) -> float:
        if self._budget_bytes is not None:
            return self._budget_bytes
        result_bytes = self._planner.returned_size(size).numel() * self._result_dtype.itemsize
        free_bytes = (self._room.free_bytes or free.free_bytes)(self._planner.device)
        free_bytes += self._pool._idle_bytes()
        return min(_FREE_SHARE * free_bytes - result_bytes, self._tile_bytes(size))

    def wanted_bytes(self, size: torch.Size) -> int:
        """The free memory with which `plan` holds nothing back, if each part is handed over."""
        if self._budget_bytes is None:
            plan = self._at_least(size, self._tile_bytes(size))
        else:
            plan = self.plan(size)
        piece = self._planner.returned_size(torch.Size((plan.batch, *size[1:])))
        return int((plan.size_bytes + piece.numel() * self._result_dtype.itemsize) / _FREE_SHARE)

    def attempts(self, size: torch.Size, plan: Plan) -> Iterator["Attempt"]:
        """`plan`, and for each that runs out of memory one of half its size, down to the least."""
        is_least = False
        while True:
            yield Attempt(plan, is_least)
            is_least = plan.size_bytes // 2 <= self._planner.least_bytes(size)
            why = f"it ran out of memory with a plan for {units.size(plan.size_bytes)}"
            plan = self._at_least(size, plan.size_bytes // 2)._replace(graph=False, why=why)

    def _plan_for_free_memory(self, size: torch.Size) -> Plan:
        plan = self.plans(size, math.inf)
        assert plan is not None
        # Asking a GPU's driver takes as long as a small call's launches. If memory has run short
        # since, the allocation fails cleanly. Where it is the host's, the process would be killed.
        if size in self.roomy:
            return plan
        allowed_bytes = self.allowed_bytes(size)
        if plan.size_bytes > allowed_bytes:
            if allowed_bytes == self._tile_bytes(size):
                limit = f"the VAE's tile size allows {units.size(allowed_bytes)}"
            else:
                limit = f"{units.size(max(allowed_bytes, 0))} is free"
                steps = math.floor(math.log2(max(allowed_bytes, 1)) * _STEPS_PER_DOUBLING)
                allowed_bytes = int(2 ** (steps / _STEPS_PER_DOUBLING))
            plan = self._at_least(size, allowed_bytes)
            # Others need that memory between calls, so no graph may keep it.
            return plan._replace(graph=False, why=f"{plan.why}; {limit}")
        if not free.shares_host_memory(self._planner.device) and len(self.roomy) < MAX_SHAPES:
            self.roomy.add(size)
        return plan

    def _at_least(self, size: torch.Size, allowed_bytes: float) -> Plan:
        """For limits that are only guesses. Below the least, that is still worth a try."""
        plan = self.plans(size, allowed_bytes) or self.plans(size, self._planner.least_bytes(size))
        if plan is None:
            raise torch.OutOfMemoryError("out of memory: there is no CPU memory left to spill to")
        return plan


def _tile_bytes(planner: Planner, tile: Tile | None, size: torch.Size) -> float:
    if tile is None:
        return math.inf
    sides = [max(1, int(min(pair))) for pair in zip(size[2:], tile[2 - len(size) :], strict=True)]
    scale = planner.graph.scales[INPUT]
    sides[-2:] = (max(1, side // scale) * scale for side in sides[-2:])
    plan = planner.plan(torch.Size((1, size[1], *sides)), math.inf)
    assert plan is not None
    # At the very least, strips are single rows, and nearly everything is computed many times over.
    return _HOST_GROWTH * max(plan.size_bytes, planner.least_bytes(size))


class Attempt:
    """As a context, it swallows running out of memory, unless no smaller plan is left."""

    def __init__(self, plan: Plan, is_least: bool) -> None:
        self.plan, self._is_least = plan, is_least

    def __enter__(self) -> Plan:
        return self.plan

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, Exception) and not self._is_least and is_out_of_memory(error)
