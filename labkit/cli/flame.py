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
            metavar="FILE",
            help="A file to write: .html, .json (speedscope), .json.gz (Chrome), .folded.",
        ),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="WEIGHT", help="Rank by `device` time, `host` time or `bytes`."),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print every frame as JSON.")] = False,
) -> None:
    """Show where a profiler's trace spends its time.

    It prints the costliest frames. An .html output has a flame graph, a timeline and the memory.

    \b
    Example:
      labkit flame trace.json.gz -o flame.html
    """
    from labkit.cli.handlers.flame import flame

    flame(file, output, by, as_json=json)
