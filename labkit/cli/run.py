"""The `labkit run` command and its options."""

from pathlib import Path
from typing import Annotated

import typer

from labkit.cli import suite_options
from labkit.cli.completion import names_or_files

# Named here, since importing the suites would make the help wait for torch.
_SHIPPED = (
    "chunks", "conv", "decode", "encode", "interpolate", "matmul", "memory", "techniques",
    "tiling", "video",
)  # fmt: skip


def command(
    suite: Annotated[
        str,
        typer.Argument(
            help=f"A .py file that makes a labkit.Suite, or one of {', '.join(_SHIPPED)}.",
            autocompletion=names_or_files(_SHIPPED, ".py"),
        ),
    ],
    case: suite_options.Cases = None,
    variant: suite_options.Variants = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option(
            "-p", metavar="NAME VALUE", help="Set an option of a shipped suite. May be repeated."
        ),
    ] = None,
    quick: suite_options.Quick = False,
    store: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record in this store, not the default one.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also record a profile of each variant.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    isolate: Annotated[
        bool,
        typer.Option("--isolate", help="Run in another process, to survive crashes and hangs."),
    ] = False,
    timeout: suite_options.Timeout = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="BASELINE",
            help="Compare with a pinned run, a run's id, a store or a git commit.",
        ),
    ] = None,
    threshold: suite_options.Threshold = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the comparison with a commit as Markdown.")
    ] = False,
    commits: Annotated[
        str | None, typer.Option(metavar="A..B", help="Measure each of these git commits.")
    ] = None,
    build: suite_options.Build = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Spread the cases over a Ray cluster. `local` starts one here."
        ),
    ] = None,
    resume: Annotated[
        bool | None,
        typer.Option(help="Continue an interrupted run. This is the default with --ray."),
    ] = None,
) -> None:
    """Check and time a suite, and record the results.

    A suite runs several implementations (variants) on several inputs (cases).
    The exit status is 1 if a variant is wrong, fails or has regressed.

    \b
    Examples:
      labkit run decode --quick
      labkit run matmul -p shapes 512x512x512
      labkit run my_op.py --against main
    """
    from labkit.cli.handlers.run import Options, run_suite

    options = Options(
        ids=case or [], store=store, quick=quick, profile=profile, as_json=json, isolate=isolate,
        timeout_s=timeout, against=against, threshold_percent=threshold, ray=ray, resume=resume,
        variants=variant or [], as_markdown=markdown, commits=commits, build=build,
        parameters=dict(each.partition("=")[::2] for each in parameter or []),
    )  # fmt: skip
    run_suite(suite, options)
