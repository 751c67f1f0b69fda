"""The runs on a GPU that come with labkit."""

import json
import math
from collections.abc import Callable
from typing import Any

import pandas as pd
from IPython.display import HTML, display

from labkit import package_data, suites
from labkit.bench import reproduce
from labkit.bench.studies.replay import Outcome
from labkit.errors import InputError
from labkit.profiles.formats.read import read_profile
from labkit.profiles.profile import Profile
from labkit.results.store.store import Store
from labkit.timing.timer import QUIET
from labkit.ui import cell_output
from labkit.ui.lab.board import Board
from labkit.ui.lab.browser import Browser
from labkit.ui.lab.overviews import Overviews
from labkit.ui.studies import replay_view, scorecard_view


class Recorded(Overviews):
    """A suite's results from a GPU that come with labkit, as `Lab.recorded` returns them.

    As the last line of a notebook cell, it shows the same table as a `Lab`, without the buttons
    that measure. It has the same methods for plots.
    """

    def __init__(self, name: str) -> None:
        store = Store(package_data.RECORDED / "gpu.sqlite")
        results = store.results(str(name))
        if results.empty:
            raise InputError(f"no run of {name!r} comes with labkit")
        self._name, last = name, results.iloc[-1]
        variants = list(results["variant"].unique())
        self._board = Board(store, variants, last["baseline"], last["note"], True)
        if name in suites.__all__:
            self._board.command = lambda _: reproduce.of_shipped(name)
        self._board.add_cases(results["params"])
        self._board.add_results(results)

    def steadiness(self) -> None:
        """Show how well the recorded reruns agree, with and without holding the clock steady.

        Raises:
            ValueError: If no reruns were recorded for this suite. Only "matmul" has them.
        """
        path = package_data.RECORDED / f"{self._name}-steadiness.csv"
        if not path.exists():
            raise InputError(f"no reruns of {self._name} were recorded")
        cell_output.steadiness(pd.read_csv(path), recorded=True)

    def __repr__(self) -> str:
        return f"<labkit's recorded run of {self._name!r}>"

    def _ipython_display_(self) -> None:
        with QUIET:
            if cell_output.is_headless(None):
                cell_output.static(self._board)
            else:
                display(Browser(self._board).widget)
                self._show_unasked()


def replays() -> HTML:
    tables = []
    for name in package_data.traces():
        facts = _read(f"replay-{name}.json")
        tables.append(replay_view.table(Outcome(name, facts, facts["policies"]), recorded=True))
    return HTML("".join(tables))


def scorecard() -> HTML:
    recorded = _read("scorecard.json")
    card = pd.DataFrame(recorded.pop("rows"))
    card.attrs = recorded
    return HTML(scorecard_view.tables(card, recorded=True))


def model() -> Profile:
    return read_profile(package_data.RECORDED / "model.json.gz")


STUDIES: dict[str, Callable[[], HTML | Profile]] = {
    "scorecard": scorecard,
    "replays": replays,
    "model": model,
}


def _read(name: str) -> dict[str, Any]:
    def with_nan(row: dict[str, Any]) -> dict[str, Any]:
        return {key: math.nan if value is None else value for key, value in row.items()}

    return json.loads((package_data.RECORDED / name).read_bytes(), object_hook=with_nan)
