"""`profile.ops` in a notebook: the ranked ops, each with a button that opens its suite."""

import functools
import json
from html import escape
from typing import Any

import ipywidgets as widgets
import pandas as pd
from IPython.display import HTML, display

from labkit import units
from labkit.errors import FAILURES, one_line
from labkit.profiles.ops import op_table
from labkit.profiles.profile import Profile
from labkit.results.formatting import plural
from labkit.ui import cell_output, controls, markup
from labkit.ui.lab.lab import Lab

_PAGE_ROWS = 10
_OPEN = "Open suite"
_NOT_TENSORS = ("", "Scalar", "ScalarList", "GenericList")


def show(profile: Profile | None, ops: pd.DataFrame) -> None:
    if profile is None or not ops.equals(op_table(profile._calls, profile.weight)):
        display(ops)  # it has been pickled, or edited in place
        return
    if not cell_output.is_headless(None):
        display(_OpTable(profile, ops).widget)
        return
    rows = ops.head(_PAGE_ROWS).to_dict("records")
    html = _heading(profile, len(rows), ops)
    for row in rows:
        cells = f'<div class="lk-grow">{_cells(profile, row)}</div>'
        html += f'<div class="lk-row">{_name(row)}{cells}</div>'
    display(HTML(f'<div class="{markup.ROOT} lk-board">{html}</div>'))


class _OpTable:
    """An op's suite opens under its row. After construction, its methods run on the worker."""

    def __init__(self, profile: Profile, ops: pd.DataFrame) -> None:
        self._profile, self._ops, self._clicks = profile, ops, controls.Clicks()
        self._has_shapes = not profile._why_no_shapes()  # or no suite can be made
        self._heading, self._table = widgets.HTML(), widgets.VBox()
        self._more = controls.button("More ops", self._add_rows, self._clicks)
        self._rows: list[widgets.HBox] = []
        self._suites: dict[str, widgets.VBox] = {}  # kept, since one may still be measuring
        self._opened: int | None = None
        parts = [self._heading, self._table, self._more]
        self.widget = widgets.VBox(parts, layout={"max_width": "1100px"})
        self.widget.add_class("lk").add_class("lk-board")
        self._add_rows()

    def _add_rows(self) -> None:
        shown = min(len(self._rows) + _PAGE_ROWS, len(self._ops))
        self._rows += map(self._row, range(len(self._rows), shown))
        self._heading.value = _heading(self._profile, shown, self._ops)
        controls.show(self._more, shown < len(self._ops))
        self._draw()

    def _row(self, index: int) -> widgets.HBox:
        row = self._ops.iloc[index].to_dict()
        cells = widgets.HTML(_cells(self._profile, row)).add_class("lk-grow")
        job = functools.partial(self._toggle, index, row, cells)
        button = controls.button(_OPEN, job, self._clicks, layout={"width": "96px"})
        controls.show(button, self._has_shapes)
        return widgets.HBox([widgets.HTML(_name(row)), cells, button]).add_class("lk-row")

    def _toggle(self, index: int, row: dict[str, Any], cells: widgets.HTML) -> None:
        try:
            if row["name"] not in self._suites:
                self._suites[row["name"]] = self._suite(row["name"])
        except FAILURES as error:
            cells.value = _cells(self._profile, row) + markup.problem(one_line(error))
            return
        self._opened = None if self._opened == index else index
        self._draw()

    def _suite(self, name: str) -> widgets.VBox:
        suite = self._profile.suite(name)
        call = f'profile.suite({json.dumps(name)}, {{"mine": mine}})'
        code = f"def mine({suite._parameters}): ...\nlabkit.Lab({call})"
        hint = markup.muted("To put your own beside it, in a new cell:")
        top = widgets.HTML(f'{hint}<pre class="lk-markdown">{escape(code)}</pre>')
        lab = Lab(suite, headless=False)._browser().widget
        return widgets.VBox([top, lab]).add_class("lk-inset")

    def _draw(self) -> None:
        parts: list[widgets.Widget] = []
        for index, row in enumerate(self._rows):
            is_open = index == self._opened
            row.children[-1].description = "Close" if is_open else _OPEN
            parts += [row, self._suites[self._ops["name"][index]]] if is_open else [row]
        self._table.children = parts


def _heading(profile: Profile, shown: int, ops: pd.DataFrame) -> str:
    what = "bytes allocated" if profile.weight == "bytes" else f"{profile.weight} time"
    count = plural(len(ops), "op") if shown == len(ops) else f"{shown} of {len(ops):,} ops"
    legend = markup.muted("Self leaves out the ops that an op calls, and total has them.")
    return f'{markup.style()}<div class="lk-about"><b>{count}, by self {what}</b><br>{legend}</div>'


def _name(row: dict[str, Any]) -> str:
    return f'<div class="lk-case">{escape(row["name"])}</div>'


def _cells(profile: Profile, row: dict[str, Any]) -> str:
    def amount(value: float) -> str:
        return units.size(value) if profile.weight == "bytes" else units.seconds(value / 1e6)

    share = row["self"] / profile.total if profile.total else 0.0
    facts = (
        f"{units.percent(share)} · total {amount(row['total'])} · {plural(row['calls'], 'call')}"
    )
    return (
        f'<div class="lk-top"><span class="lk-time">{amount(row["self"])}</span>'
        f"{markup.muted(facts)}</div>"
        f'<div class="lk-bar" style="width:{share:.1%};background:{markup.colour(1)}"></div>'
        f"<div>{markup.muted(_inputs(row))}</div>"
    )


def _inputs(row: dict[str, Any]) -> str:
    def sides(shape: Any) -> str:
        return "×".join(map(str, shape)) if all(type(n) is int for n in shape) else str(shape)

    tensors = zip(row["dtypes"], row["shapes"], strict=False)
    return ", ".join(
        f"{dtype.removeprefix('c10::')}[{sides(shape)}]"
        for dtype, shape in tensors
        if dtype not in _NOT_TENSORS
    )
