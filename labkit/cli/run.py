"""The `labkit run` command and its options."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    suite: Annotated[
        str,
        typer.Argument(
            help="chunks, conv, decode, encode, interpolate, matmul, memory, techniques, tiling, "
            "video, or a .py file."
        ),
    ],
    case: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this case. May be repeated.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Few, small cases.")] = False,
    store: Annotated[Path | None, typer.Option(help="The SQLite file to record in.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Store profiles too.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON.")] = False,
    isolate: Annotated[
        bool, typer.Option("--isolate", help="A variant that crashes or hangs costs only its row.")
    ] = False,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="When isolated, what counts as a hang.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="BASELINE", help="A pin, a run's id or a store. A regression exits 1."
        ),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="The least regression. By default 5.")
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Spread the cases over a Ray cluster, or `local`."),
    ] = None,
    resume: Annotated[
        bool | None, typer.Option(help="Finish this run if it was interrupted. On with --ray.")
    ] = None,
) -> None:
    """Measure a suite and record it. A wrong or failed result exits 1."""
    from labkit.cli.handlers.run import Options, run_suite

    options = Options(
        ids=case or [], store=store, quick=quick, profile=profile, as_json=json, isolate=isolate,
        timeout_s=timeout, against=against, threshold_percent=threshold, ray=ray, resume=resume,
    )  # fmt: skip
    run_suite(suite, options)
