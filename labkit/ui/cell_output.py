"""Put things in a notebook's output, live or headless."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pandas as pd
from IPython import get_ipython
from IPython.display import HTML, display

from labkit.bench.studies.steadiness import summarize
from labkit.results.cases import label
from labkit.timing.timer import QUIET
from labkit.ui import markup, worker
from labkit.ui.figures import charts, plotting, sweep_plots
from labkit.ui.lab import board_html
from labkit.ui.lab.board import Board
from labkit.ui.lab.flame_tabs import flames


@contextlib.contextmanager
def working(text: str) -> Iterator[None]:
    """Say so to whoever is watching, and let nothing else draw or measure meanwhile."""
    notice = None if is_headless(None) else display(HTML(markup.muted(f"{text}…")), display_id=True)
    if notice is not None:
        worker.let_browser_draw()
    try:
        with QUIET:
            yield
    finally:
        if notice is not None:
            notice.update(HTML(""))


def static(board: Board) -> None:
    display(HTML(board_html.table(board)))
    if board.is_solver_table:  # its many shapes would bury what follows
        details = "".join(board_html.details(board, entry) for entry in board.entries.values())
        display(HTML(markup.collapsible("Each shape in full", details)))
    for output in sweep_plots.unasked(board):
        display(output, raw=True)
    crowded = board.is_solver_table or board.is_long
    opened = True  # only the first, so that the page stays short
    for entry in board.entries.values():
        if not crowded and (figure := charts.samples(board, entry)) is not None:
            display(HTML(board_html.details(board, entry)))
            display(plotting.bundle(figure), raw=True)
        if graph := flames(board, entry):
            title = f"Profiles of {label(entry.case)}" if crowded else "Profiles"
            display({"text/html": markup.collapsible(title, graph, opened=opened)}, raw=True)
            opened = False


def steadiness(table: pd.DataFrame, *, recorded: bool) -> None:
    heading = f"{table['device'].iloc[0]} · {table['rerun'].nunique()} reruns of each"
    with QUIET:
        display(HTML(board_html.steadiness(summarize(table), heading, recorded=recorded)))
        display(plotting.bundle(charts.steadiness(table)), raw=True)


def is_headless(choice: bool | None) -> bool:
    if choice is not None:
        return choice
    kernel: Any = getattr(get_ipython(), "kernel", None)
    # A front end with a person at it offers to answer input(). papermill and nbconvert do not.
    return kernel is None or not kernel.get_parent().get("content", {}).get("allow_stdin", False)
