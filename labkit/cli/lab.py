"""The `labkit lab` command and its options."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    context: typer.Context,
    folder: Annotated[Path, typer.Option("--dir", help="Where the working copy lives.")] = Path(
        "labkit-notebooks"
    ),
) -> None:
    """Open JupyterLab on a working copy of the notebooks. Other options go to JupyterLab."""
    from labkit.ui.launch import launch

    launch(folder, context.args)
