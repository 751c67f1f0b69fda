"""Choices that time solvers: Find, and dynamic hybrid."""

import math
from dataclasses import dataclass, field

from labkit import units
from labkit.errors import one_line
from labkit.ops.conv import select
from labkit.ops.conv.database import Database
from labkit.ops.conv.operands import Operands
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver
from labkit.ops.conv.verify import Verifier
from labkit.profiles.peak_memory import peak_call
from labkit.timing import timer
from labkit.timing.probe import Probe
from labkit.timing.series import Series

# Enough to tell apart solvers whose difference matters. A slow one still gets three rounds.
_SETTINGS = timer.Settings(max_time_s=0.1)


@dataclass
class Found:
    winner: Solver | None = None
    times_s: dict[str, float] = field(default_factory=dict)  # empty if the winner was stored
    rejected: dict[str, str] = field(default_factory=dict)  # with the reasons


def find(problem: Problem, database: Database, limit_bytes: float = math.inf) -> Found:
    """Time every applicable solver that fits, and store the fastest that is right."""
    solvers = select.candidates(problem, limit_bytes, prefer_dynamic=False)
    return _race(problem, solvers, database, limit_bytes)


def hybrid(problem: Problem, database: Database, limit_bytes: float = math.inf) -> Found:
    """The stored winner. On a miss, as `find`, among the dynamic solvers."""
    if (winner := select.stored(problem, database, limit_bytes)) is not None:
        return Found(winner)
    solvers = select.candidates(problem, limit_bytes, prefer_dynamic=True)
    return _race(problem, solvers, database, limit_bytes)


MODES = {"hybrid": hybrid, "find": find}


def _race(problem: Problem, solvers: list[Solver], database: Database, limit_bytes: float) -> Found:
    found, entrants = Found(), dict[Series, Solver]()
    with timer.exclusive(problem.device) as probe:
        operands = Operands(problem)
        for solver in solvers:
            try:
                outcome = _qualify(solver, operands, probe, limit_bytes)
            except Exception as error:  # such as out of memory, or a kernel that does not compile
                outcome = one_line(error)
            if isinstance(outcome, str):
                found.rejected[solver.name] = outcome
            else:
                entrants[outcome] = solver

        def drop(series: Series, error: BaseException) -> None:
            found.rejected[entrants[series].name] = one_line(error)

        timings = timer.alternate(list(entrants), probe, _SETTINGS, on_error=drop)
    found.times_s = {entrants[series].name: timing.median for series, timing in timings.items()}
    if timings:
        found.winner = entrants[min(timings, key=lambda series: timings[series].median)]
        database.record(problem, found.winner.name, found.times_s[found.winner.name])
    return found


def _qualify(solver: Solver, operands: Operands, probe: Probe, limit_bytes: float) -> Series | str:
    """The solver, checked and warm; or why it may not run."""
    # A buffer may still hold another solver's answer, which must not pass for this one's.
    operands.redraw()
    series = Series(operands.bind(solver), probe, trusted=True)
    if reason := Verifier(operands).why_wrong(series.first_output):  # type: ignore[arg-type]
        return reason
    series.warm(timer.resolve_filler(probe, _SETTINGS), _SETTINGS.cache)
    if limit_bytes < math.inf and solver.may_need_workspace:
        used_bytes = _measured_workspace_bytes(solver, operands)
        if used_bytes > limit_bytes:
            return f"with its library's own scratch memory, it takes {units.size(used_bytes)}"
    return series


def _measured_workspace_bytes(solver: Solver, operands: Operands) -> float:
    problem = operands.problem
    packed = solver.pack(problem, operands.weight)
    _, peak_bytes = peak_call(lambda: operands.run_bare(solver, packed), problem.device)
    return peak_bytes - (0 if problem.into else problem.out_elements * problem.dtype.itemsize)
