"""The `labkit encode` command and its options."""

from pathlib import Path
from typing import Annotated

import typer

from labkit.cli.vae_options import Config, Device, MemoryBudget, Precision, Vae


def command(
    source: Annotated[Path, typer.Argument(help="An image, a video, or a folder of them.")],
    vae: Vae,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .latent or .safetensors file, or a folder.")
    ],
    config: Config = None,
    precision: Precision = "auto",
    memory_budget: MemoryBudget = None,
    device: Device = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Spread the files over a Ray cluster, or `local`."),
    ] = None,
    resume: Annotated[bool, typer.Option(help="Keep the latents that are up to date.")] = True,
    force: Annotated[
        bool, typer.Option("--force", help="Also replace files that are not a source's own latent.")
    ] = False,
) -> None:
    """Encode images and videos to latents. If any file of a folder fails, it exits 1."""
    from labkit.cli.handlers.encode.run import encode
    from labkit.cli.handlers.encode.worker import Options

    options = Options(
        vae=vae, config=config, precision=precision, memory_budget=memory_budget, device=device,
        force=force, resume=resume,
    )  # fmt: skip
    encode(source, output, options, ray)
