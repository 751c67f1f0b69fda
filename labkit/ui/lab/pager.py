"""A filter and pages for a table of many cases: a browser slows to a crawl with a row for each."""

import re
from collections.abc import Callable

import ipywidgets as widgets

from labkit.results.cases import Case, label
from labkit.results.compare.case_size import is_about, size_of
from labkit.ui import controls, markup, worker
from labkit.ui.lab.board import Board

_PAGE_ROWS, _SOLVER_PAGE_ROWS = 8, 16  # a solver table's rows are lower


class Pager:
    """After construction, call its methods only on the worker."""

    def __init__(self, board: Board, redraw: Callable[[], None]) -> None:
        self._board, self._redraw, self._page = board, redraw, 0
        self._rows = _SOLVER_PAGE_ROWS if board.is_solver_table else _PAGE_ROWS
        self._filter = widgets.Text(
            placeholder="Filter by words of a case", continuous_update=False
        )
        self._filter.observe(lambda _: worker.submit(lambda: self._turn(-self._page)), "value")
        self._previous, self._next = self._button("Previous", -1), self._button("Next", 1)
        self._place = widgets.HTML().add_class("lk-grow")
        self.widget = widgets.HBox()

    def matching(self) -> list[str]:
        typed = self._filter.value if self._board.is_long else ""
        entries = self._board.entries.items()
        return [key for key, entry in entries if keeps(typed, label(entry.case), entry.case)]

    def shown(self) -> list[str]:
        controls.show(self.widget, self._board.is_long)
        if not self._board.is_long:
            return list(self._board.entries)
        self.widget.children = self._filter, self._place, self._previous, self._next
        self.widget.add_class("lk-toolbar")
        keys = self.matching()
        last = max(0, len(keys) - 1) // self._rows
        self._page = min(max(self._page, 0), last)
        self._previous.disabled, self._next.disabled = self._page == 0, self._page == last
        start = self._page * self._rows
        page = keys[start : start + self._rows]
        place = f"{start + 1}–{start + len(page)} of {len(keys)}" if page else "No case matches."
        self._place.value = markup.muted(place)
        return page

    def reveal(self, key: str) -> None:
        def turn() -> None:
            if key in (keys := self.matching()):
                self._turn(keys.index(key) // self._rows - self._page)

        if not self._board.is_long:
            return
        if key not in self.matching():
            self._filter.value = ""
        worker.submit(turn)  # after the turn to the first page that emptying the filter queues

    def _turn(self, pages: int) -> None:
        self._page += pages
        self._redraw()

    def _button(self, text: str, pages: int) -> widgets.Button:
        return controls.button(text, lambda: self._turn(pages))


def keeps(typed: str, name: str, case: Case) -> bool:
    """Each word is whole, so that "linear" does not find "bilinear". "50M" finds a size."""
    absent = _words(typed) - _words(name) if typed else ()
    return all(is_about(word, size_of(case).elements) for word in absent)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\s·=,:]+", text.casefold().replace("×", "x")))
