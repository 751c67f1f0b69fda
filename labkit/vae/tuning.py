"""Find a network's best tile, batch or chunk, and the best solver for each of its convolutions."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
from torch import Tensor
from tqdm.auto import tqdm

from labkit.errors import is_out_of_memory
from labkit.notices import LabkitWarning
from labkit.ops.conv import find, select
from labkit.ops.conv.database import Database
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.solver import Solver
from labkit.timing import timer
from labkit.timing.result import Timing
from labkit.vae.plan.planner import Plan, Policy
from labkit.vae.run.engine import Engine

_SETTINGS = timer.Settings(max_time_s=0.5)


class _Race(NamedTuple):
    before: Solver
    found: find.Found


def tune(
    engine: Engine,
    x: Tensor,
    policy: Policy,
    mode: str,
    limit_bytes: float,
    progress: bool,
) -> pd.DataFrame:
    x = engine.sample_of(x)
    planner, shape, database = engine.planner, x.shape, policy.database
    # A budget or a limit that is too low is refused now, not after minutes.
    for problem in planner.problems(shape, engine.fitter.plan(shape)):
        select.candidates(problem, limit_bytes, prefer_dynamic=False)
    plans = tune_plan(engine, x, database, mode, progress)
    races: dict[Problem, _Race] = {}
    # A winner's workspace can leave less for the strips, whose convolutions then have other shapes.
    while True:
        engine.forget_plans()
        plan = engine.fitter.plan(shape)
        problems = engine.planner.problems(shape, plan)
        choose = functools.partial(policy.solver, large_weights=plan.large_weights)
        if not (new := [problem for problem in problems if problem not in races]):
            break
        races |= _tune_solvers(new, choose, database, mode, limit_bytes, progress)
    table = pd.DataFrame(
        _row(problem, calls, choose(problem), races[problem]) for problem, calls in problems.items()
    )
    table.attrs["plans"] = plans
    return table


def tune_plan(
    engine: Engine, x: Tensor, database: Database, mode: str, progress: bool
) -> list[dict[str, object]]:
    """Time the tiles, batches or chunks that fit, and store the fastest. Gives a row for each."""
    planner, shape = engine.planner, x.shape
    subject, allowed_bytes = planner.subject(shape), engine.fitter.allowed_bytes(shape)
    plans = planner.candidates(shape, allowed_bytes)
    timings: dict[str, Timing] = {}
    if len(plans) > 1 and (mode == "find" or database.winner(subject) is None):
        # One after another, not in turn: together, their graphs would not fit the budget.
        for name in tqdm(plans, "Tuning", unit="plan", disable=not progress, miniters=1):
            if (timing := _time(engine, x, plans[name])) is not None:
                timings[name] = timing
            engine.release()
    if not timings:
        return []
    best, first = min(timings, key=lambda name: timings[name].median), next(iter(timings))
    if not timings[best].interval[1] < timings[first].interval[0]:  # it may be only noise
        best = first
    database.record(subject, best, timings[best].median)
    return [
        {
            "plan": name,
            "time_s": timing.median,
            "size_bytes": plans[name].size_bytes,
            "chosen": name == best,
        }
        for name, timing in timings.items()
    ]


def _time(engine: Engine, x: Tensor, plan: Plan) -> Timing | None:
    run = functools.partial(engine.run, x, plan)
    try:
        # By wall time: many small strips are bound by their launches.
        return timer.alone(run, engine.identity.device, _SETTINGS, wall=True)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None


def _tune_solvers(
    problems: list[Problem],
    choose: Callable[[Problem], Solver],
    database: Database,
    mode: str,
    limit_bytes: float,
    progress: bool,
) -> dict[Problem, _Race]:
    races = {}
    # It draws only between problems, so never while one is timed.
    with tqdm(problems, "Tuning", unit="shape", disable=not progress, miniters=1) as bar:
        for problem in bar:
            bar.set_postfix_str(str(problem))
            before = choose(problem)
            found = find.MODES[mode](problem, database, limit_bytes)
            if found.winner is None:
                reasons = "; ".join(f"{name}: {why}" for name, why in found.rejected.items())
                text = f"{problem} stays with {before.name}. {reasons}"
                warnings.warn(text, LabkitWarning, stacklevel=5)
            races[problem] = _Race(before, found)
    return races


def _row(problem: Problem, calls: int, solver: Solver, race: _Race) -> dict[str, object]:
    """`solver` is the plan's choice, which may have had no room for the winner."""
    return {
        "shape": str(problem),
        "calls": calls,
        "solver": solver.name,
        "time_s": race.found.times_s.get(solver.name, math.nan),
        "workspace_bytes": solver.workspace_bytes(problem),
        "before": race.before.name,
        "before_s": race.found.times_s.get(race.before.name, math.nan),
        "rejected": race.found.rejected,
    }
