"""The options that `labkit run` and `labkit bisect` share."""

from typing import Annotated

import typer

Cases = Annotated[
    list[str] | None, typer.Option(metavar="ID", help="Measure only this case. May be repeated.")
]
Variants = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help="Measure only this variant and the baseline. May be repeated."
    ),
]
Quick = Annotated[bool, typer.Option("--quick", help="Measure only a few cases, and briefly.")]
Timeout = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="Stop an isolated variant that takes longer than this."),
]
Threshold = Annotated[
    float | None,
    typer.Option(
        metavar="PERCENT",
        help="The smallest slowdown that counts as a regression. The default is 5.",
    ),
]
Build = Annotated[
    str | None,
    typer.Option(
        metavar="COMMAND", help="Build each commit with this command, in a temporary copy."
    ),
]
