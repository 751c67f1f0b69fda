"""The runs on a GPU that come with labkit."""

import json
import math
from typing import Any

import pandas as pd
from IPython.display import HTML, display

from labkit import _shipped, suites
from labkit._errors import InputError
from labkit.bench import _reproduce
from labkit.bench._replay import Outcome
from labkit.results._store import Store
from labkit.timing._timer import QUIET
from labkit.ui import _replay, _scorecard, _show
from labkit.ui._board import Board
from labkit.ui._browser import Browser
from labkit.ui._overviews import Overviews


class Recorded(Overviews):
    """A suite's run."""

    def __init__(self, name: str) -> None:
        store = Store(_shipped.RECORDED / "gpu.sqlite")
        results = store.results(str(name))
        if results.empty:
            raise InputError(f"no run of {name!r} comes with labkit")
        self._name, last = name, results.iloc[-1]
        variants = list(results["variant"].unique())
        self._board = Board(store, variants, last["baseline"], last["note"], True)
        if name in suites.__all__:
            self._board.command = lambda _: _reproduce.of_shipped(name)
        self._board.add_cases(results["params"])
        self._board.add_results(results)

    def steadiness(self) -> None:
        """Show the recorded reruns, with and without stabilization."""
        path = _shipped.RECORDED / f"{self._name}-steadiness.csv"
        if not path.exists():
            raise InputError(f"no reruns of {self._name} were recorded")
        _show.steadiness(pd.read_csv(path), recorded=True)

    def _ipython_display_(self) -> None:
        with QUIET:
            if _show.is_headless(None):
                _show.static(self._board)
            else:
                display(Browser(self._board).widget)


def replays() -> HTML:
    tables = []
    for name in _shipped.traces():
        facts = _read(f"replay-{name}.json")
        tables.append(_replay.table(Outcome(name, facts, facts["policies"]), recorded=True))
    return HTML("".join(tables))


def scorecard() -> HTML:
    recorded = _read("scorecard.json")
    card = pd.DataFrame(recorded.pop("rows"))
    card.attrs = recorded
    return HTML(_scorecard.tables(card, recorded=True))


def _read(name: str) -> dict[str, Any]:
    def with_nan(row: dict[str, Any]) -> dict[str, Any]:
        return {key: math.nan if value is None else value for key, value in row.items()}

    return json.loads((_shipped.RECORDED / name).read_bytes(), object_hook=with_nan)
