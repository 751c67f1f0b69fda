"""The `labkit lab` command and its options."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    context: typer.Context,
    folder: Annotated[
        Path,
        typer.Option(
            "--dir", metavar="FOLDER", help="The folder for your copies of the notebooks."
        ),
    ] = Path("labkit-notebooks"),
) -> None:
    """Open labkit's notebooks in JupyterLab.

    You work on copies, which keep your edits. Any other option is passed on to JupyterLab.

    \b
    Examples:
      labkit lab
      labkit lab --dir my-notebooks --no-browser --port 8890
    """
    from labkit.ui.launch import launch

    launch(folder, context.args)
