"""The table as a widget: selecting a row shows its samples and its profiles."""

from collections.abc import Iterable

import ipywidgets as widgets

from labkit.results.cases import label
from labkit.ui import controls, markup
from labkit.ui.figures import charts, plotting
from labkit.ui.lab import board_html
from labkit.ui.lab.board import Board
from labkit.ui.lab.flame_tabs import flames
from labkit.ui.lab.pager import Pager
from labkit.ui.lab.summary import verdict
from labkit.ui.lab.summary.panel import SummaryPanel
from labkit.ui.studies import solver_table


class Browser:
    """After construction, call its methods only on the worker."""

    _HAS_ACTIONS = False  # whether rows have buttons

    def __init__(self, board: Board) -> None:
        self._board = board
        self._rows: dict[str, tuple[widgets.HBox, widgets.HTML]] = {}
        self._selected: str | None = None
        self._verdict, self._about = widgets.HTML(), widgets.HTML()
        self._panel = SummaryPanel(board, self._filler)
        self._pager = Pager(board, self._draw_page)
        self._table = widgets.VBox()
        self._skipped = widgets.HTML(solver_table.skipped(board))
        self._details = widgets.HTML()
        self._plot = widgets.Output()
        self._flames = widgets.HTML()
        self._head = widgets.HTML()
        above = [self._verdict, self._about, *self._controls(), self._pager.widget]
        below = [self._skipped, self._panel.widget, self._details, self._plot, self._flames]
        parts = [*above, self._head, self._table, *below]
        self.widget = widgets.VBox(parts, layout={"max_width": "1100px"}).add_class("lk")
        self.widget.add_class("lk-board")
        self.refresh()

    def refresh(self) -> None:
        self._draw_page()
        self._summarize()
        if measured := [key for key, entry in self._board.entries.items() if entry.latest]:
            self._select(measured[0])

    def _controls(self) -> list[widgets.Widget]:
        return []

    def _filler(self, size_range: str) -> widgets.Button | None:
        return None

    def _actions(self, key: str) -> list[widgets.Widget]:
        return []

    def _summarize(self) -> None:
        self._verdict.value = verdict.line(self._board)
        self._panel.refresh()
        for watcher in self._board.watchers:
            watcher()

    def _draw_page(self) -> None:
        head = board_html.head(self._board, has_actions=self._HAS_ACTIONS)
        self._head.value = markup.style() + head
        keys = self._pager.shown()
        for key in keys:
            if key not in self._rows:
                self._rows[key] = self._new_row(key)
            self._draw_row(key)
        self._table.children = tuple(self._rows[key][0] for key in keys)

    def _new_row(self, key: str) -> tuple[widgets.HBox, widgets.HTML]:
        text = label(self._board.entries[key].case)
        name = controls.button(text, lambda: self._pick(key), tooltip="Plot its samples")
        cells = widgets.HTML().add_class("lk-grow")
        row = widgets.HBox([name.add_class("lk-case"), cells])
        if self._HAS_ACTIONS:
            row.children += (widgets.HBox(self._actions(key)).add_class("lk-actions"),)
        if key == self._selected:
            row.add_class("lk-selected")
        return row.add_class("lk-row"), cells

    def _draw_row(self, key: str) -> None:
        if key in self._rows:
            self._rows[key][1].value = board_html.cells(self._board, self._board.entries[key])
        self._about.value = board_html.about(self._board)

    def _drop_rows(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._rows.pop(key, None)
        self._draw_page()
        if self._selected not in self._board.entries:
            self._selected, self._plot.outputs = None, ()
            self._details.value = self._flames.value = ""

    def _pick(self, key: str) -> None:
        if key in self._board.entries:  # it may have been removed while the click waited
            self._select(key)

    def _select(self, key: str) -> None:
        if self._selected in self._rows:
            self._rows[self._selected][0].remove_class("lk-selected")
        self._selected = key
        if key in self._rows:
            self._rows[key][0].add_class("lk-selected")
        entry = self._board.entries[key]
        self._details.value = board_html.details(self._board, entry)
        self._flames.value = flames(self._board, entry)
        figure = charts.samples(self._board, entry)
        self._plot.outputs = () if figure is None else (plotting.output(plotting.bundle(figure)),)
