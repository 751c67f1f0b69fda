"""The `labkit bisect` command and its options."""

from typing import Annotated

import typer

from labkit.cli import suite_options


def command(
    file: Annotated[str, typer.Argument(help="A .py file that makes a labkit.Suite.")],
    good: Annotated[str, typer.Argument(help="A commit, branch or tag that was fast.")],
    bad: Annotated[str, typer.Argument(help="A later commit, branch or tag that is slow.")],
    case: suite_options.Cases = None,
    variant: suite_options.Variants = None,
    quick: suite_options.Quick = False,
    build: suite_options.Build = None,
    timeout: suite_options.Timeout = None,
    threshold: suite_options.Threshold = None,
    json: Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")] = False,
) -> None:
    """Find the git commit that made a suite slower.

    Each commit is measured in a temporary copy, so your files are not touched.

    \b
    Example:
      labkit bisect my_op.py v1.2 main
    """
    from labkit.cli.handlers.against import threshold_percent
    from labkit.cli.handlers.commits.bisect import bisect
    from labkit.cli.handlers.commits.versions import versions_of

    versions = versions_of(
        file, quick=quick, variants=variant or [], build=build, timeout_s=timeout
    )
    bisect(versions, good, bad, case or [], threshold_percent(threshold), json)
