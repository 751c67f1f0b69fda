"""Find the best solver for each of a decode's convolutions, and say what was found."""

import math
import warnings
from collections import Counter

import pandas as pd
from tqdm.auto import tqdm

from labkit.ops.conv import _find, _select
from labkit.ops.conv._database import Database
from labkit.ops.conv._problem import Problem


def tune(
    problems: Counter[Problem], database: Database, mode: str, limit_bytes: float, progress: bool
) -> pd.DataFrame:
    for problem in problems:  # a limit that is too low is refused now, not after minutes
        _select.candidates(problem, limit_bytes, prefer_dynamic=False)
    rows = []
    # It draws only between problems, so never while one is timed.
    with tqdm(problems, "Tuning", unit="shape", disable=not progress, miniters=1) as bar:
        for problem in bar:
            bar.set_postfix_str(str(problem))
            before = _select.immediate(problem, database)
            found = _find.MODES[mode](problem, database, limit_bytes)
            if found.winner is None:
                reasons = "; ".join(f"{name}: {why}" for name, why in found.rejected.items())
                warnings.warn(f"{problem} stays with {before.name}. {reasons}", stacklevel=3)
            solver = found.winner or before
            rows.append({
                "shape": str(problem),
                "calls": problems[problem],
                "solver": solver.name,
                "time_s": found.times_s.get(solver.name, math.nan),
                "workspace_bytes": solver.workspace_bytes(problem),
                "before": before.name,
                "before_s": found.times_s.get(before.name, math.nan),
                "rejected": found.rejected,
            })  # fmt: skip
    return pd.DataFrame(rows)
