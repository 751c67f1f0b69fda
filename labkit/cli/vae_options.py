"""The options that choose a VAE and where it runs, which several commands share."""

from typing import Annotated

import typer

Vae = Annotated[
    str,
    typer.Option(
        metavar="PATH", help="A VAE's file or a full checkpoint, a diffusers folder, or a hub id."
    ),
]
Config = Annotated[
    str | None,
    typer.Option(
        metavar="PATH", help="The config of a single-file VAE: a JSON file, a folder or a hub id."
    ),
]
Precision = Annotated[
    str,
    typer.Option(metavar="NAME", help="auto, fp32, tf32, mixed, bf16, fp16 or fp16-accumulate."),
]
MemoryBudget = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="The most device memory to use beside the weights, such as 2GiB."
    ),
]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="cpu, cuda or cuda:N. The default is the GPU, if there is one."
    ),
]
