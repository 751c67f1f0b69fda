"""The `labkit replay` command and its options."""

from typing import Annotated

import typer

from labkit import package_data
from labkit.cli.completion import names_or_files
from labkit.cli.vae_options import Device


def command(
    file: Annotated[
        str,
        typer.Argument(
            help="A minimalloc CSV, a GPGMM capture, or one of "
            f"{', '.join(package_data.traces())}.",
            autocompletion=names_or_files(package_data.traces(), ".csv", ".json"),
        ),
    ],
    device: Device = None,
    quick: Annotated[bool, typer.Option("--quick", help="Measure only a few rounds.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Time a trace of allocations in labkit's pool and in PyTorch.

    \b
    Example:
      labkit replay resnet50v2 --quick
    """
    from labkit.cli.handlers.replay import replay

    replay(file, device, quick=quick, as_json=json)
