"""Choices that run nothing: Immediate mode, and the workspace query."""

import math

from labkit import units
from labkit.errors import InputError
from labkit.ops.conv.database import Database
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.registry import SOLVERS
from labkit.ops.conv.solver import Solver


def immediate(problem: Problem, database: Database, limit_bytes: float = math.inf) -> Solver:
    """The stored winner, or else the best guess among the solvers that compile nothing new."""
    return stored(problem, database, limit_bytes) or min(
        candidates(problem, limit_bytes, prefer_dynamic=True),
        key=lambda solver: solver.cost(problem),
    )


def frugal(problem: Problem, database: Database, limit_bytes: float) -> Solver:
    """As `immediate`, among the solvers whose packed weights are about the size of the plain."""
    solver = stored(problem, database, limit_bytes)
    if solver is not None and not solver.weight_growth:
        return solver
    fitting = candidates(problem, limit_bytes, prefer_dynamic=False)
    return min(fitting, key=lambda s: (s.weight_growth, not s.dynamic, s.cost(problem)))


def stored(problem: Problem, database: Database, limit_bytes: float) -> Solver | None:
    solver = SOLVERS.get(database.winner(problem) or "")  # another release may have other solvers
    return solver if solver is not None and _fits(solver, problem, limit_bytes) else None


def candidates(problem: Problem, limit_bytes: float, *, prefer_dynamic: bool) -> list[Solver]:
    """At least one solver. With `prefer_dynamic`, only dynamic ones, unless there are none."""
    fitting = [solver for solver in SOLVERS.values() if _fits(solver, problem, limit_bytes)]
    if not fitting:
        least_bytes = min(
            solver.workspace_bytes(problem)
            for solver in SOLVERS.values()
            if solver.is_applicable(problem)
        )
        raise InputError(
            f"no solver does {problem} within {units.size(limit_bytes)} of workspace: "
            f"the least is {least_bytes} bytes"
        )
    return [solver for solver in fitting if solver.dynamic or not prefer_dynamic] or fitting


def fusing_bytes(problem: Problem) -> int:
    """The most workspace of the solvers that fuse its prologue, or 0 if none can."""
    fusing = (each for each in SOLVERS.values() if each.fuses_prologue)
    return max((s.workspace_bytes(problem) for s in fusing if s.is_applicable(problem)), default=0)


def workspace_bytes(problem: Problem, database: Database, mode: str, *, skip: bool = True) -> int:
    """The most that a solver open to this mode needs.

    `skip=False` asks the solvers that never need workspace too, to measure what the skip saves.
    """
    most_bytes, every = 0, mode == "find"
    for solver in SOLVERS.values():
        if skip and not solver.may_need_workspace:
            continue
        if solver.is_applicable(problem) and (
            every or solver.dynamic or _is_open_anyway(solver, problem, database)
        ):
            most_bytes = max(most_bytes, solver.workspace_bytes(problem))
    return most_bytes


def _is_open_anyway(solver: Solver, problem: Problem, database: Database) -> bool:
    """One that is not dynamic runs if it has won before, or if no dynamic one can."""
    return solver.name == database.winner(problem) or not any(
        other.dynamic and other.is_applicable(problem) for other in SOLVERS.values()
    )


def _fits(solver: Solver, problem: Problem, limit_bytes: float) -> bool:
    return solver.is_applicable(problem) and solver.workspace_bytes(problem) <= limit_bytes
