"""The `labkit encode` command and its options."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    source: Annotated[Path, typer.Argument(help="An image, a video, or a folder of them.")],
    vae: Annotated[
        str,
        typer.Option(help="A VAE's file or a full checkpoint, a diffusers folder, or a hub id."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .latent or .safetensors file, or a folder.")
    ],
    config: Annotated[
        str | None, typer.Option(help="For a VAE's single file: a config.json, folder or hub id.")
    ] = None,
    precision: Annotated[str, typer.Option(help="auto is fp32. bf16 is faster on a GPU.")] = "auto",
    memory_budget: Annotated[str | None, typer.Option(help="Such as 2GiB.")] = None,
    device: Annotated[str | None, typer.Option(help="By default the GPU, if any.")] = None,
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
