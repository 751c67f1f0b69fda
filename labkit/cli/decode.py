"""The `labkit decode` command and its options."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    latent: Annotated[Path, typer.Argument(help="A .latent, .safetensors, .npy or .pt file.")],
    vae: Annotated[
        str,
        typer.Option(help="A VAE's file or a full checkpoint, a diffusers folder, or a hub id."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .png or an .mp4. Several are numbered.")
    ],
    scaling: Annotated[
        str | None,
        typer.Option(
            help="What the latent was saved with: none, the VAE's config, or that of sd, sdxl, "
            "sd3, flux or wan."
        ),
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="WIDTHxHEIGHT", help="A packed latent's picture.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(help="For a VAE's single file: a config.json, folder or hub id.")
    ] = None,
    precision: Annotated[str, typer.Option(help="auto is fp32. bf16 is faster on a GPU.")] = "auto",
    memory_budget: Annotated[str | None, typer.Option(help="Such as 2GiB.")] = None,
    device: Annotated[str | None, typer.Option(help="By default the GPU, if any.")] = None,
    fps: Annotated[float | None, typer.Option(help="By default 16, or 24 for Wan 2.2 5B.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
) -> None:
    """Decode a saved latent to pictures or a video."""
    from labkit.cli.handlers.decode import decode

    decode(
        latent, vae, output, scaling=scaling, size=size, config=config,
        precision=precision, memory_budget=memory_budget, device=device, fps=fps, force=force,
    )  # fmt: skip
