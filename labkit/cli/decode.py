"""The `labkit decode` command and its options."""

from pathlib import Path
from typing import Annotated

import typer

from labkit.cli.vae_options import Config, Device, MemoryBudget, Precision, Vae


def command(
    latent: Annotated[Path, typer.Argument(help="A .latent, .safetensors, .npy or .pt file.")],
    vae: Vae,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .png or an .mp4 file. Several outputs get numbered names.",
        ),
    ],
    scaling: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The scaling that was applied to the latent: `none`, `config` for the VAE's own, "
            "or that of sd, sdxl, sd3, flux, wan, qwen2.1, hunyuan1.5 or sana.",
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            metavar="WIDTHxHEIGHT",
            help="The image's size, for a latent that is packed into tokens.",
        ),
    ] = None,
    timestep: Annotated[
        float | None,
        typer.Option(
            metavar="T", help="The timestep of an LTX VAE, from 0 to 1. The default is 0.05."
        ),
    ] = None,
    config: Config = None,
    precision: Precision = "auto",
    memory_budget: MemoryBudget = None,
    device: Device = None,
    fps: Annotated[
        float | None,
        typer.Option(
            metavar="RATE",
            help="Frames per second. The default is the source's, or the model's usual.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
) -> None:
    """Decode a saved latent to PNG images or an MP4 video.

    \b
    Examples:
      labkit decode cat.latent --vae stabilityai/sd-vae-ft-mse -o cat.png
      labkit decode clip.latent --vae wan.safetensors -o clip.mp4
    """
    from labkit.cli.handlers.decode import decode

    decode(
        latent, vae, output, scaling=scaling, size=size, timestep=timestep, config=config,
        precision=precision, memory_budget=memory_budget, device=device, fps=fps, force=force,
    )  # fmt: skip
