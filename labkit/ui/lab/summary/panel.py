"""The summary as a folded widget: split it, export it, or fill a size range that has no cases."""

from collections.abc import Callable

import ipywidgets as widgets

from labkit.results.compare.comparison import Comparison
from labkit.results.compare.summary import with_ratio
from labkit.results.compare.warnings import empty_ranges
from labkit.ui import controls, worker
from labkit.ui.lab.board import Board
from labkit.ui.lab.summary import tables, verdict

_BY_SIZE = "size only"


class SummaryPanel:
    """After construction, call its methods only on the worker."""

    def __init__(self, board: Board, filler: Callable[[str], widgets.Button | None]) -> None:
        """`filler` gives the button that fills a size range, if it can be filled."""
        self._board, self._filler = board, filler
        self._comparisons: dict[str, Comparison] = {}
        snug = {"style": {"description_width": "initial"}, "layout": {"width": "auto"}}
        self._candidate = widgets.Dropdown(description="Summary of", **snug)
        self._by = widgets.Dropdown(description="Split by", **snug)
        self._fill = widgets.HBox().add_class("lk-toolbar")
        self._figures = widgets.HTML()
        self._markdown = widgets.HTML()
        for control in (self._candidate, self._by):
            control.observe(self._changed, "value")
        bar = widgets.HBox([self._candidate, self._by]).add_class("lk-toolbar")
        export = controls.Fold("Markdown", [self._markdown])
        self._fold = controls.Fold("Summary", [self._figures, bar, self._fill, export.widget])
        self.widget = self._fold.widget.add_class("lk-summary")

    def refresh(self) -> None:
        self._comparisons, leader = self._board.comparisons(), verdict.leader(self._board)
        controls.show(self.widget, leader is not None)
        if leader is None:
            return
        self._fold.button.description = tables.heading(self._board)
        parameters = (key for entry in self._board.entries.values() for key in entry.case)
        _offer(self._candidate, list(self._comparisons), leader.candidate)
        _offer(self._by, list(dict.fromkeys([_BY_SIZE, *parameters])), _BY_SIZE)
        controls.show(self._candidate, len(self._comparisons) > 1)
        self._draw()

    def _changed(self, _: object) -> None:
        worker.submit(self._draw)

    def _draw(self) -> None:
        if (comparison := self._comparisons.get(self._candidate.value)) is None:
            return
        by = [name for name in comparison._parameters() if name == self._by.value]
        others = list(self._comparisons.values())
        overview = tables.overview(others) if len(others) > 1 else ""
        self._figures.value = overview + tables.panel(comparison, by)
        self._markdown.value = tables.markdown(comparison, by)
        buttons = map(self._filler, empty_ranges(with_ratio(comparison._judged)))
        old, self._fill.children = self._fill.children, tuple(filter(None, buttons))
        for button in old:
            button.close()


def _offer(menu: widgets.Dropdown, options: list[str], default: str) -> None:
    if list(menu.options) != options:
        chosen, menu.options = menu.value, options
        menu.value = chosen if chosen in options else default
