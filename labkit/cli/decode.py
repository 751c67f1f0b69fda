"""The `labkit decode` command and its options."""

from pathlib import Path
from typing import Annotated

import typer

from labkit.cli.vae_options import Config, Device, MemoryBudget, Precision, Vae


def command(
    latent: Annotated[Path, typer.Argument(help="A .latent, .safetensors, .npy or .pt file.")],
    vae: Vae,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .png or an .mp4. Several are numbered.")
    ],
    scaling: Annotated[
        str | None,
        typer.Option(
            help="What the latent was saved with: none, the VAE's config, or that of sd, sdxl, "
            "sd3, flux, wan, qwen2.1, hunyuan1.5 or sana."
        ),
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="WIDTHxHEIGHT", help="A packed latent's picture.")
    ] = None,
    timestep: Annotated[
        float | None,
        typer.Option(help="For an LTX VAE that takes one: from 0 to 1, and by default 0.05."),
    ] = None,
    config: Config = None,
    precision: Precision = "auto",
    memory_budget: MemoryBudget = None,
    device: Device = None,
    fps: Annotated[
        float | None,
        typer.Option(help="By default the source video's, else the family's usual rate."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
) -> None:
    """Decode a saved latent to pictures or a video."""
    from labkit.cli.handlers.decode import decode

    decode(
        latent, vae, output, scaling=scaling, size=size, timestep=timestep, config=config,
        precision=precision, memory_budget=memory_budget, device=device, fps=fps, force=force,
    )  # fmt: skip
