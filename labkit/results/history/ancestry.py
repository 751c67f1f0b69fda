"""Puts results in the order of their commits, whatever order they were measured in."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from labkit import git
from labkit.results.result_rows import Row


def in_order(table: pd.DataFrame, by_run: Mapping[str, int]) -> pd.DataFrame:
    """`table` is sorted by series, and then by time. A run of no known commit keeps its place."""
    rank = table["run"].map(by_run).to_numpy(float)
    known, order = np.flatnonzero(~np.isnan(rank)), np.arange(len(table))
    order[known] = known[np.lexsort((rank[known], table["series"].to_numpy()[known]))]
    return table.iloc[order]


def ranks(environments: Mapping[str, Row]) -> dict[str, int]:
    """By run. If none recorded where its commit stands, the working directory's git may know."""
    commits = {run: str(each["commit"]) for run, each in environments.items() if each.get("commit")}
    keys: dict[str, tuple[int, ...]] = {
        commits[run]: tuple(map(int, environments[run]["ancestry"]))
        for run in commits
        if environments[run].get("ancestry")
    }
    keys |= git.ancestry(None, set(commits.values()) - keys.keys())
    places = {key: place for place, key in enumerate(sorted(set(keys.values())))}
    return {run: places[keys[commit]] for run, commit in commits.items() if commit in keys}
