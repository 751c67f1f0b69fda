"""The `labkit doctor` command and its options."""

from pathlib import Path
from typing import Annotated

import typer

from labkit.cli.vae_options import Device


def command(
    device: Device = None,
    store: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check this store, not the default one.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Say what will run fast on this machine, and what to install.

    It changes nothing. The exit status is 1 if some part of labkit cannot run at all.

    \b
    Examples:
      labkit doctor
      labkit doctor --device cuda:1
    """
    from labkit.cli.handlers.doctor.report import doctor

    doctor(device, store, as_json=json)
