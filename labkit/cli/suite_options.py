"""The options that `labkit run` and `labkit bisect` share."""

from typing import Annotated

import typer

Cases = Annotated[
    list[str] | None, typer.Option(metavar="ID", help="Only this case. May be repeated.")
]
Variants = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Only this variant, and the baseline. May be repeated."),
]
Quick = Annotated[bool, typer.Option("--quick", help="Few, small cases.")]
Timeout = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="When isolated, what counts as a hang.")
]
Threshold = Annotated[
    float | None, typer.Option(metavar="PERCENT", help="The least regression. By default 5.")
]
Build = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="Builds each commit, in a temporary copy of its files."),
]
