"""The `labkit run` command and its options."""

from pathlib import Path
from typing import Annotated

import typer

from labkit.cli import suite_options


def command(
    suite: Annotated[
        str,
        typer.Argument(
            help="chunks, conv, decode, encode, interpolate, matmul, memory, techniques, tiling, "
            "video, or a .py file."
        ),
    ],
    case: suite_options.Cases = None,
    variant: suite_options.Variants = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option("-p", metavar="NAME VALUE", help="An option of a shipped suite."),
    ] = None,
    quick: suite_options.Quick = False,
    store: Annotated[Path | None, typer.Option(help="The SQLite file to record in.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Store profiles too.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON.")] = False,
    isolate: Annotated[
        bool, typer.Option("--isolate", help="A variant that crashes or hangs costs only its row.")
    ] = False,
    timeout: suite_options.Timeout = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="BASELINE",
            help="A pin, a run's id, a store, or else a git commit. A regression exits 1.",
        ),
    ] = None,
    threshold: suite_options.Threshold = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Against a commit, print only before and after.")
    ] = False,
    commits: Annotated[
        str | None, typer.Option(metavar="A..B", help="Measure each of these git commits.")
    ] = None,
    build: suite_options.Build = None,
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
        variants=variant or [], as_markdown=markdown, commits=commits, build=build,
        parameters=dict(each.partition("=")[::2] for each in parameter or []),
    )  # fmt: skip
    run_suite(suite, options)
