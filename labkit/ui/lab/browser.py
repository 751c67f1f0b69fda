"""The table as a widget: selecting a row shows its samples and its profiles."""

from collections.abc import Callable

import ipywidgets as widgets

from labkit.results.cases import Case, label
from labkit.ui import markup, worker
from labkit.ui.figures import charts, plotting
from labkit.ui.lab import board_html
from labkit.ui.lab.board import Board
from labkit.ui.lab.flame_tabs import flames
from labkit.ui.lab.pager import Pager
from labkit.ui.lab.summary_panel import SummaryPanel
from labkit.ui.studies import solver_table


class Browser:
    """After construction, call its methods only on the worker."""

    _ACTIONS: tuple[str, ...] = ()  # each row's buttons

    def __init__(self, board: Board) -> None:
        self._board = board
        self._rows: dict[str, tuple[widgets.HBox, widgets.HTML]] = {}
        self._selected: str | None = None
        self._about = widgets.HTML()
        self._panel = SummaryPanel(board, self._measurer())
        self._pager = Pager(board, self._draw_page)
        self._table = widgets.VBox()
        self._skipped = widgets.HTML(solver_table.skipped(board))
        self._details = widgets.HTML()
        self._plot = widgets.Output()
        self._flames = widgets.HTML()
        self._head = widgets.HTML()
        below = [self._skipped, self._details, self._plot, self._flames]
        above = [self._about, self._panel.widget, *self._controls(), self._pager.widget]
        parts = [*above, self._head, self._table, *below]
        self.widget = widgets.VBox(parts, layout={"max_width": "1100px"}).add_class("lk")
        self.refresh()

    def refresh(self) -> None:
        self._draw_page()
        self._summarize()
        if measured := [key for key, entry in self._board.entries.items() if entry.latest]:
            self._select(measured[0])

    def _controls(self) -> list[widgets.Widget]:
        return []

    def _measurer(self) -> Callable[[list[Case]], None] | None:
        return None

    def _actions(self, key: str) -> list[widgets.Widget]:
        return []

    def _summarize(self) -> None:
        self._panel.refresh()
        for watcher in self._board.watchers:
            watcher()

    def _draw_page(self) -> None:
        self._head.value = markup.style() + board_html.head(self._board, actions=len(self._ACTIONS))
        keys = self._pager.shown()
        for key in keys:
            if key not in self._rows:
                self._rows[key] = self._new_row(key)
            self._draw_row(key)
        self._table.children = tuple(self._rows[key][0] for key in keys)

    def _new_row(self, key: str) -> tuple[widgets.HBox, widgets.HTML]:
        text = label(self._board.entries[key].case)
        name = widgets.Button(description=text, tooltip="Plot its samples")
        name.on_click(lambda _: worker.submit(lambda: self._select(key)))
        cells = widgets.HTML().add_class("lk-grow")
        row = widgets.HBox([name.add_class("lk-case"), cells, *self._actions(key)])
        if key == self._selected:
            row.add_class("lk-selected")
        return row.add_class("lk-row"), cells

    def _draw_row(self, key: str) -> None:
        if key in self._rows:
            self._rows[key][1].value = board_html.cells(self._board, self._board.entries[key])
        self._about.value = board_html.about(self._board)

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
