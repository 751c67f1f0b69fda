"""Tables and lines in a terminal. What is printed is text: never markup or an escape code."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from labkit.errors import printable

_PIPE_COLUMNS = 140


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Every string passes here, be it a line, a heading or a cell."""
        return super().render_str(printable(text), **options)


def open_console() -> Console:
    console = _Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_COLUMNS
    return console


def new_table(names: Iterable[str], figures: Iterable[str]) -> Table:
    return Table(
        *(Column(name, overflow="fold") for name in names),
        *(Column(name, justify="right", overflow="fold") for name in figures),
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
    )


def say(text: str, *, err: bool = False) -> None:
    print(printable(text), file=sys.stderr if err else sys.stdout, flush=True)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """What a suite prints, from Python or from C, must not end up inside the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
