"""The `labkit flame` command and its options."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    file: Annotated[
        Path, typer.Argument(help="A PyTorch, Chrome or speedscope file, or folded stacks.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="A file to write: .html, .json (speedscope), .json.gz (Chrome), .folded.",
        ),
    ] = None,
    by: Annotated[str | None, typer.Option(help="Weigh by device, host or bytes.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print every frame as JSON.")] = False,
) -> None:
    """Show a trace's top frames, and write its flame graph, timeline and memory."""
    from labkit.cli.handlers.flame import flame

    flame(file, output, by, as_json=json)
