"""`labkit history`. Each command imports what it needs, so that `--help` is quick."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from labkit.cli.console import say
from labkit.errors import InputError
from labkit.gc_pause import in_bulk

if TYPE_CHECKING:
    from labkit.results.store.store import Store

app = typer.Typer()

_Store = Annotated[Path | None, typer.Option(help="The SQLite file of results.")]
_Suite = Annotated[str | None, typer.Option(help="Only this suite.")]
_Json = Annotated[bool, typer.Option("--json", help="Print it as JSON.")]


@app.callback(invoke_without_command=True)
def _history(
    context: typer.Context,
    store: _Store = None,
    suite: _Suite = None,
    case: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this case. May be repeated.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Only devices with this in their name.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .html file of plots to write.")
    ] = None,
    by: Annotated[str, typer.Option(help="Plot by time or by commit.")] = "time",
    json: _Json = False,
) -> None:
    """Show each case over time, its steps, and what changed at each."""
    if (command := context.invoked_subcommand) is not None:
        if store or suite or case or device or output or json:
            raise InputError(f"options go after the command: labkit history {command} --store …")
        return
    with in_bulk():
        from labkit.cli.handlers.history import history

        history(_opened(store), suite, case or [], device, output, by, as_json=json)
        gc.freeze()  # or leaving would walk it all once more


@app.command("runs")
def _runs(store: _Store = None, suite: _Suite = None, json: _Json = False) -> None:
    """List the runs, with their ids and pins."""
    from labkit.cli.handlers.history import runs

    runs(_opened(store), suite, as_json=json)


@app.command("pin")
def _pin(
    name: Annotated[str, typer.Argument(help="What `labkit run --against` calls it.")] = "baseline",
    run: Annotated[str | None, typer.Option(metavar="ID", help="By default the latest.")] = None,
    store: _Store = None,
    suite: _Suite = None,
) -> None:
    """Name a run as a baseline."""
    say(f"Pinned run {_opened(store).pin(name, run=run, suite=suite)[:8]} as {name}.")


@app.command("merge")
def _merge(
    files: Annotated[list[Path], typer.Argument(help="Other stores. They are not changed.")],
    store: _Store = None,
) -> None:
    """Add the results of other stores, without duplicates."""
    _add(files, _opened(store, may_be_new=True).merge)


@app.command("import")
def _import(
    files: Annotated[list[Path], typer.Argument(help="Their JSON reports.")],
    store: _Store = None,
    suite: Annotated[str | None, typer.Option(help="By default the program's name.")] = None,
    device: Annotated[str | None, typer.Option(help="By default what the file says.")] = None,
    commit: Annotated[str | None, typer.Option(help="The commit that was measured.")] = None,
) -> None:
    """Add results of Google Benchmark, pytest-benchmark or nvbench."""
    into = _opened(store, may_be_new=True)
    _add(files, lambda file: into.import_json(file, suite=suite, device=device, commit=commit))


@app.command("export")
def _export(
    file: Annotated[Path, typer.Argument(help="A .csv or a .parquet file to write.")],
    store: _Store = None,
    suite: _Suite = None,
) -> None:
    """Write the results as CSV or Parquet."""
    from labkit.results.formatting import plural

    say(f"Wrote {plural(_opened(store).export(file, suite=suite), 'result')} to {file}")


def _opened(path: Path | None, *, may_be_new: bool = False) -> "Store":
    from labkit.results.store.store import Store

    store = Store(path)
    if path is not None and not may_be_new and not store.path.exists():
        raise InputError(f"there is no store {path}")
    return store


def _add(files: list[Path], add: Callable[[Path], int]) -> None:
    from labkit.results.formatting import plural

    for file in files:
        say(f"{file}: {plural(add(file), 'new result')}")
