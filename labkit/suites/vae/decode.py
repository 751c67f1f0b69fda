"""The `decode` suite: diffusers, `torch.compile` and labkit on one VAE."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from labkit import devices
from labkit.bench.definition import Work
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import switch
from labkit.results.cases import Case
from labkit.suites import suite_options
from labkit.suites.vae import image_models
from labkit.suites.vae.image_models import Peers

_SIZES = {"cpu": "64x64 96x64 128x128", "cuda": "512x512 1024x1024 1216x832 2048x2048"}
_QUICK_SIZES = {"cpu": "32x32 48x32", "cuda": "256x256"}
_NO_COMPILE = " torch.compile is left out; compile=True adds it."


@reproducible
def decode(
    *,
    sizes: suite_options.Shapes | None = None,
    dtype: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    compile: bool | None = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Wall time per decode, at image sizes such as "1024x1024 1216x832" (width first).

    `checkpoint` is a file, diffusers folder or hub id. `compile` adds `torch.compile`, which needs
    about a minute for each size; by default it is on for a GPU, unless `quick`.
    """
    where, quick = devices.resolve(device), switch("quick", quick)
    like: dict[str, Any] = {
        "width": 512,
        "height": 512,
        "dtype": suite_options.dtype_name(dtype, where),
    }
    if checkpoint is not None:
        like["checkpoint"] = os.fspath(checkpoint)  # another checkpoint is another case
    default_sizes = (_QUICK_SIZES if quick else _SIZES)[where.type]
    cases = suite_options.cases_from(default_sizes if sizes is None else sizes, like)
    compile = compiles(compile, where, quick=quick)
    model = functools.lru_cache(maxsize=1)(lambda source: image_models.Model(source, where))
    if checkpoint is not None:
        model(like["checkpoint"])  # a wrong path is refused now, not in every row

    def inputs(
        width: int, height: int, dtype: str, batch: int = 1, checkpoint: str | None = None
    ) -> tuple[Peers, Tensor]:
        latent = model(checkpoint).latent(batch, height, width).to(suite_options.torch_dtype(dtype))
        return Peers(model(checkpoint), latent.dtype), latent

    def work(
        width: int, height: int, dtype: str, batch: int = 1, checkpoint: str | None = None
    ) -> Work:
        return model(checkpoint).work(batch, height, width, suite_options.torch_dtype(dtype))

    note, time_s = image_models.weights_note(checkpoint), suite_options.max_time_s(quick)
    return contest("decode", cases, inputs, work, note, where, time_s, compile=compile)


def compiles(choice: bool | None, device: torch.device, *, quick: bool) -> bool:
    return device.type == "cuda" and not quick if choice is None else switch("compile", choice)


def contest(
    name: str,
    cases: list[Case],
    inputs: Callable[..., tuple[Peers, Tensor]],
    work: Callable[..., Work],
    note: str,
    device: torch.device,
    max_time_s: float,
    *,
    compile: bool,
) -> Suite:
    variants = {
        "diffusers": image_models.by_diffusers,
        "torch.compile": _compiled,
        "labkit": _labkit,
    }
    if not compile:
        del variants["torch.compile"]
    return Suite(
        name,
        cases,
        inputs,
        variants,
        reference=image_models.reference,
        tolerance=lambda dtype, **_: image_models.tolerance(dtype, device),
        work=work,
        metric="wall",
        note=f"{note} Errors are against diffusers in fp32.{'' if compile else _NO_COMPILE}",
        device=device,
        max_time_s=max_time_s,
    )


@torch.no_grad()
def _compiled(peers: Peers, latent: Tensor) -> Tensor:
    latent = image_models.channels_last(latent)
    if peers.compiled is not None:
        return peers.compiled(latent)
    # Past dynamo's default of 8 sizes, it would refuse to compile another.
    with torch._dynamo.config.patch(recompile_limit=256):
        peers.compiled = peers.model.compiled(latent.dtype)
        return peers.compiled(latent)


def _labkit(peers: Peers, latent: Tensor) -> Tensor:
    return image_models.by_engine(peers.decoder(), latent)
