"""The summary as a widget: split it, export it, or fill a size range that has no cases."""

import functools
from collections.abc import Callable

import ipywidgets as widgets

from labkit.results.cases import Case
from labkit.results.compare.case_size import cases_to_fill, range_of, size_of
from labkit.results.compare.comparison import Comparison
from labkit.results.compare.summary import with_ratio
from labkit.results.compare.warnings import empty_ranges
from labkit.results.formatting import plural
from labkit.ui import worker
from labkit.ui.lab import summary_html
from labkit.ui.lab.board import Board

_BY_SIZE = "size only"


class SummaryPanel:
    """After construction, call its methods only on the worker."""

    def __init__(self, board: Board, measure: Callable[[list[Case]], None] | None) -> None:
        self._board, self._measure = board, measure
        self._comparisons: dict[str, Comparison] = {}
        snug = {"style": {"description_width": "initial"}, "layout": {"width": "auto"}}
        self._candidate = widgets.Dropdown(description="Summary of", **snug)
        self._by = widgets.Dropdown(description="Split by", **snug)
        self._export = widgets.ToggleButton(description="Markdown", layout={"width": "92px"})
        self._fill = widgets.HBox()
        self._figures = widgets.HTML()
        self._markdown = widgets.HTML()
        for control in (self._candidate, self._by, self._export):
            control.observe(self._changed, "value")
        bar = widgets.HBox([self._candidate, self._by, self._export, self._fill])
        parts = [self._figures, bar.add_class("lk-toolbar"), self._markdown]
        self.widget = widgets.VBox(parts, layout={"display": "none"}).add_class("lk-summary")

    def refresh(self) -> None:
        self._comparisons = self._board.comparisons()
        self.widget.layout.display = None if self._comparisons else "none"
        if not self._comparisons:
            return
        parameters = (key for entry in self._board.entries.values() for key in entry.case)
        _offer(self._candidate, list(self._comparisons), default=-1)
        _offer(self._by, list(dict.fromkeys([_BY_SIZE, *parameters])), default=0)
        self._candidate.layout.display = None if len(self._comparisons) > 1 else "none"
        self._draw()

    def _changed(self, _: object) -> None:
        worker.submit(self._draw)

    def _draw(self) -> None:
        if (comparison := self._comparisons.get(self._candidate.value)) is None:
            return
        by = [name for name in comparison._parameters() if name == self._by.value]
        others = list(self._comparisons.values())
        overview = summary_html.overview(others) if len(others) > 1 else ""
        self._figures.value = overview + summary_html.panel(comparison, by)
        self._markdown.value = summary_html.markdown(comparison, by) if self._export.value else ""
        empty = empty_ranges(with_ratio(comparison._judged))
        buttons = [self._filler(name) for name in empty] if self._measure else []
        old, self._fill.children = self._fill.children, tuple(filter(None, buttons))
        for button in old:
            button.close()

    def _filler(self, name: str) -> widgets.Button | None:
        """Cases that are listed but not yet measured come before new ones."""
        assert self._measure is not None
        entries = self._board.entries.values()
        listed = [e.case for e in entries if range_of(size_of(e.case).elements) == name]
        if not (cases := listed or cases_to_fill([entry.case for entry in entries], name)):
            return None
        count = plural(len(cases), "case")
        text = f"{'Run' if listed else 'Add'} {count}: {name}"
        button = widgets.Button(description=text, layout={"width": "auto"})
        job = functools.partial(self._measure, cases)
        button.on_click(lambda _: worker.submit(job))
        return button


def _offer(menu: widgets.Dropdown, options: list[str], default: int) -> None:
    if list(menu.options) != options:
        chosen, menu.options = menu.value, options
        menu.value = chosen if chosen in options else options[default]
