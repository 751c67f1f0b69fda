"""The options that `labkit decode` and `labkit encode` share."""

from typing import Annotated

import typer

Vae = Annotated[
    str, typer.Option(help="A VAE's file or a full checkpoint, a diffusers folder, or a hub id.")
]
Config = Annotated[
    str | None, typer.Option(help="For a VAE's single file: a config.json, folder or hub id.")
]
Precision = Annotated[str, typer.Option(help="auto is fp32. bf16 is faster on a GPU.")]
MemoryBudget = Annotated[str | None, typer.Option(help="Such as 2GiB.")]
Device = Annotated[str | None, typer.Option(help="By default the GPU, if any.")]
