"""The `labkit comfyui` command and its options."""

from pathlib import Path
from typing import Annotated

import typer

from labkit.cli.console import say


def command(path: Annotated[Path, typer.Argument(help="ComfyUI's folder.")]) -> None:
    """Install labkit's VAE nodes into ComfyUI.

    \b
    Example:
      labkit comfyui ~/ComfyUI
    """
    from labkit.hosts.comfyui.install import REQUIREMENTS, install

    say(f"Wrote {install(path)}. Restart ComfyUI, and search its nodes for labkit.")
    say(f"If ComfyUI has a Python of its own, run there: pip install {' '.join(REQUIREMENTS)}")
