"""Pictures of all of a board's speed-ups. In a live notebook they follow the measurements."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from labkit.errors import InputError, require_choice
from labkit.results.compare.comparison import Comparison
from labkit.timing.timer import QUIET
from labkit.ui import markup
from labkit.ui.figures import charts, heat_map, plotting
from labkit.ui.lab.board import Board


def _against_size(comparison: Comparison) -> dict[str, Any]:
    if not any(case.range for case in comparison._judged):
        return {"text/html": markup.muted("No parameter of these cases tells their size.")}
    return plotting.bundle(charts.speedup_against_size(comparison))


class Overviews:
    """`candidate` is the variant to hold against the baseline: by default, the last."""

    _board: Board

    def heat_map(self, candidate: str | None = None) -> None:
        """Show the speed-up for each setting of the cases' parameters, in each size range."""
        self._follow(candidate, lambda each: {"text/html": heat_map.heat_map(each)})

    def speedup_against_size(self, candidate: str | None = None) -> None:
        """Plot each case's speed-up against its number of elements."""
        self._follow(candidate, _against_size)

    def _is_live(self) -> bool:
        return False

    def _follow(self, candidate: str | None, draw: Callable[[Comparison], dict[str, Any]]) -> None:
        board = self._board
        if not (others := [name for name in board.variants if name != board.baseline]):
            raise InputError("a speed-up needs a variant beside the baseline")
        name = others[-1] if candidate is None else candidate
        require_choice("candidate", name, others)

        def picture() -> dict[str, Any]:
            comparison = board.comparisons().get(name)
            nothing = markup.style() + markup.muted("No case has a speed-up yet.")
            return {"text/html": nothing} if comparison is None else draw(comparison)

        with QUIET:
            if not self._is_live():
                display(picture(), raw=True)
                return
            output = widgets.Output(layout={"max_width": "1100px"})

            def refresh() -> None:
                output.outputs = (plotting.output(picture()),)

            refresh()
            board.watchers.append(refresh)
            display(output)
