"""Pictures of all of a board's results. In a live notebook they follow the measurements."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from labkit.errors import InputError, require_choice
from labkit.results.compare.comparison import Comparison
from labkit.timing.timer import QUIET
from labkit.ui import markup
from labkit.ui.figures import charts, heat_map, plotting, sweep_plots
from labkit.ui.lab.board import Board


def _against_size(comparison: Comparison) -> dict[str, Any]:
    if not any(case.range for case in comparison._judged):
        return {"text/html": markup.muted("No parameter of these cases tells their size.")}
    return plotting.bundle(charts.speedup_against_size(comparison))


class Overviews:
    _board: Board

    def plot(
        self, x: str | None = None, y: str = "time", *, where: Mapping[str, object] | None = None
    ) -> None:
        """Plot time or throughput against a parameter of the cases, with a line for each variant.

        Other parameters that vary get panels of their own, up to nine.

        Args:
            x: The parameter on the horizontal axis. None means the one that gives the longest
                lines.
            y: "time", "TFLOP/s", "GB/s" or "throughput". The last means TFLOP/s if arithmetic
                limits any case, and otherwise GB/s. All but "time" need the suite's `work`.
            where: The parameter values of the cases to keep, such as `{"dtype": "bf16"}`. A list
                keeps several values. None keeps every case.
        """
        require_choice("y", y, sweep_plots.QUANTITIES)
        names = dict.fromkeys(key for entry in self._board.entries.values() for key in entry.case)
        if x is not None:
            require_choice("x", x, names)
        if not isinstance(where, Mapping | None):
            raise InputError(f"where is a dict of parameters and their values, not {where!r}")
        for name in where or {}:
            require_choice("a parameter in where", name, names)
        if where and not sweep_plots.matching(self._board, where):
            raise InputError(f"no case has {where!r}")
        self._follow(lambda: sweep_plots.against(self._board, x, y, where))

    def roofline(self) -> None:
        """Plot each result's TFLOP/s against its FLOP per byte, under the device's measured limits.

        This needs a suite whose `work` counts both operations and bytes.
        """
        self._follow(lambda: sweep_plots.under_the_roofline(self._board))

    def tuning(self, variant: str | None = None) -> None:
        """Show the time of every setting of a tuned `Variant`, relative to each case's best.

        Args:
            variant: The name of the variant. None shows every variant that is tuned.
        """
        if variant is not None:
            require_choice("variant", variant, self._board.variants)
        self._follow(lambda: sweep_plots.settings(self._board, variant))

    def heat_map(self, candidate: str | None = None) -> None:
        """Show a heat map of the speed-ups, by the cases' parameters and by size range.

        Args:
            candidate: The name of the variant to compare with the baseline. None means the last
                variant that is not the baseline.
        """
        self._follow_speedups(candidate, lambda each: {"text/html": heat_map.heat_map(each)})

    def speedup_against_size(self, candidate: str | None = None) -> None:
        """Plot each case's speed-up against its number of elements.

        Args:
            candidate: The name of the variant to compare with the baseline. None means the last
                variant that is not the baseline.
        """
        self._follow_speedups(candidate, _against_size)

    def _show_unasked(self) -> None:
        """Below the widget, as a report has them below its table."""
        self._follow(lambda: sweep_plots.unasked(self._board))

    def _is_live(self) -> bool:
        return False

    def _follow_speedups(
        self, candidate: str | None, draw: Callable[[Comparison], dict[str, Any]]
    ) -> None:
        """`candidate` is the variant to hold against the baseline: by default, the last."""
        board = self._board
        if not (others := [name for name in board.variants if name != board.baseline]):
            raise InputError("a speed-up needs a variant beside the baseline")
        name = others[-1] if candidate is None else candidate
        require_choice("candidate", name, others)

        def picture() -> sweep_plots.Outputs:
            comparison = board.comparisons().get(name)
            nothing = markup.style() + markup.muted("No case has a speed-up yet.")
            return [{"text/html": nothing} if comparison is None else draw(comparison)]

        self._follow(picture)

    def _follow(self, picture: Callable[[], sweep_plots.Outputs]) -> None:
        with QUIET:
            if not self._is_live():
                for part in picture():
                    display(part, raw=True)
                return
            output = widgets.Output(layout={"max_width": "1100px"})

            def refresh() -> None:
                output.outputs = tuple(map(plotting.output, picture()))

            refresh()
            self._board.watchers.append(refresh)
            display(output)
