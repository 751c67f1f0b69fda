"""The `labkit encode` command and its options."""

from pathlib import Path
from typing import Annotated

import typer

from labkit.cli.vae_options import Config, Device, MemoryBudget, Precision, Vae


def command(
    source: Annotated[Path, typer.Argument(help="An image, a video, or a folder of them.")],
    vae: Vae,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="PATH", help="A .latent or .safetensors file, or a folder."
        ),
    ],
    config: Config = None,
    precision: Precision = "auto",
    memory_budget: MemoryBudget = None,
    device: Device = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Spread the files over a Ray cluster. `local` starts one here."
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option(help="Skip the files whose latents are up to date.")
    ] = True,
    force: Annotated[
        bool, typer.Option("--force", help="Replace files that were not made from the same source.")
    ] = False,
) -> None:
    """Encode an image, a video or a folder of them to latents.

    If a file in a folder fails, the others are still encoded, and the exit status is 1.

    \b
    Examples:
      labkit encode cat.jpg --vae stabilityai/sd-vae-ft-mse -o cat.latent
      labkit encode photos --vae vae.safetensors -o latents
    """
    from labkit.cli.handlers.encode.run import encode
    from labkit.cli.handlers.encode.worker import Options

    options = Options(
        vae=vae, config=config, precision=precision, memory_budget=memory_budget, device=device,
        force=force, resume=resume,
    )  # fmt: skip
    encode(source, output, options, ray)
