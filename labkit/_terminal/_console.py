"""Tables in a terminal. Whatever is printed is text, and never markup."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Column, Table

_PIPE_COLUMNS = 140


def open_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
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


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
