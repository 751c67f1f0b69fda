"""The `labkit report` command and its options."""

from pathlib import Path
from typing import Annotated

import typer

from labkit import package_data
from labkit.cli.completion import names_or_files
from labkit.cli.console import say
from labkit.errors import Failure


def command(
    notebook: Annotated[
        str,
        typer.Argument(
            help="An .ipynb file, a .py file that makes a labkit.Suite, or one of "
            f"{', '.join(package_data.notebooks())}.",
            autocompletion=names_or_files(package_data.notebooks(), ".ipynb", ".py"),
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The page to write. The default is the notebook's name with .html.",
        ),
    ] = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option("-p", metavar="NAME VALUE", help="Set a notebook parameter. May be repeated."),
    ] = None,
) -> None:
    """Run a notebook, and save it as an HTML page that works offline.

    \b
    Examples:
      labkit report matmul -p quick True
      labkit report my_op.py -o before.html
    """
    from labkit.reports.report import default_output, report

    pairs = (pair.partition("=") for pair in parameter or [])
    parameters = {name: value for name, _, value in pairs}
    output = output or default_output(notebook)
    failure = report(notebook, parameters, output)
    if failure is not None:
        raise Failure(f"a cell failed: {failure} (see {output})")
    say(f"Wrote {output}")
