"""The `labkit replay` command and its options."""

from typing import Annotated

import typer


def command(
    file: Annotated[
        str, typer.Argument(help="A minimalloc CSV, a GPGMM capture, or a shipped trace's name.")
    ],
    device: Annotated[str | None, typer.Option(help="By default the GPU, if any.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Few rounds.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Replay an allocation trace against the pool's policies and PyTorch's allocator."""
    from labkit.cli.handlers.replay import replay

    replay(file, device, quick=quick, as_json=json)
