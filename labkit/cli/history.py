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

_Store = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use this store, not the default one.")
]
_Suite = Annotated[str | None, typer.Option(metavar="NAME", help="Use only this suite's results.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.callback(invoke_without_command=True)
def _history(
    context: typer.Context,
    store: _Store = None,
    suite: _Suite = None,
    case: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Show only this case. May be repeated.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Show only the devices with this in their name."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Also write the plots to an .html file."
        ),
    ] = None,
    by: Annotated[
        str, typer.Option(metavar="AXIS", help="Plot by `time` or by `commit`.")
    ] = "time",
    json: _Json = False,
) -> None:
    """Show recorded times, and when they changed.

    A step is a lasting change in a case's time. Each is listed with what else changed then.

    \b
    Examples:
      labkit history
      labkit history --suite decode -o history.html
    """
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
    """List the recorded runs, with their ids and pinned names.

    \b
    Example:
      labkit history runs --suite decode
    """
    from labkit.cli.handlers.history import runs

    runs(_opened(store), suite, as_json=json)


@app.command("pin")
def _pin(
    name: Annotated[
        str, typer.Argument(help="The name to give to `labkit run --against`.")
    ] = "baseline",
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="The run to pin. The default is the latest.")
    ] = None,
    store: _Store = None,
    suite: _Suite = None,
) -> None:
    """Give a run a name, to compare later runs with it.

    \b
    Examples:
      labkit history pin v1.2
      labkit run my_op.py --against v1.2
    """
    say(f"Pinned run {_opened(store).pin(name, run=run, suite=suite)[:8]} as {name}.")


@app.command("merge")
def _merge(
    files: Annotated[list[Path], typer.Argument(help="Other stores. They are not changed.")],
    store: _Store = None,
) -> None:
    """Add the results of other stores, without duplicates.

    \b
    Example:
      labkit history merge laptop.sqlite server.sqlite
    """
    _add(files, _opened(store, may_be_new=True).merge)


@app.command("import")
def _import(
    files: Annotated[list[Path], typer.Argument(help="The JSON files that those tools wrote.")],
    store: _Store = None,
    suite: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The suite to record them as. The default is the program's name."
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The device that was measured, in place of what the file says."
        ),
    ] = None,
    commit: Annotated[
        str | None, typer.Option(metavar="HASH", help="The commit that was measured.")
    ] = None,
) -> None:
    """Add results from Google Benchmark, pytest-benchmark or nvbench.

    \b
    Example:
      labkit history import benchmark.json --suite kernels
    """
    into = _opened(store, may_be_new=True)
    _add(files, lambda file: into.import_json(file, suite=suite, device=device, commit=commit))


@app.command("export")
def _export(
    file: Annotated[Path, typer.Argument(help="A .csv or a .parquet file to write.")],
    store: _Store = None,
    suite: _Suite = None,
) -> None:
    """Write the results as CSV or Parquet.

    \b
    Example:
      labkit history export results.csv
    """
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
