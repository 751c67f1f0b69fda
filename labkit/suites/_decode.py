"""The `decode` suite: diffusers, `torch.compile` and labkit on one VAE."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from labkit import _device
from labkit._errors import switch
from labkit.bench._definition import Work
from labkit.bench._reproduce import reproducible
from labkit.bench._suite import Suite
from labkit.results._cases import Case
from labkit.suites import _options, _peers
from labkit.suites._peers import Peers

_SIZES = {"cpu": "64x64 96x64 128x128", "cuda": "512x512 1024x1024 1216x832 2048x2048"}
_QUICK_SIZES = {"cpu": "32x32 48x32", "cuda": "256x256"}
_NO_COMPILE = " torch.compile is left out; compile=True adds it."


@reproducible
def decode(
    *,
    sizes: _options.Shapes | None = None,
    dtype: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    compile: bool | None = None,
    device: _device.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Wall time per decode, at image sizes such as "1024x1024 1216x832" (width first).

    `checkpoint` is a file, diffusers folder or hub id. `compile` adds `torch.compile`, which needs
    about a minute for each size; by default it is on for a GPU, unless `quick`.
    """
    where, quick = _device.resolve(device), switch("quick", quick)
    like: dict[str, Any] = {"width": 512, "height": 512, "dtype": _options.dtype_name(dtype, where)}
    if checkpoint is not None:
        like["checkpoint"] = os.fspath(checkpoint)  # another checkpoint is another case
    default_sizes = (_QUICK_SIZES if quick else _SIZES)[where.type]
    cases = _options.cases_from(default_sizes if sizes is None else sizes, like)
    compile = compiles(compile, where, quick=quick)
    model = functools.lru_cache(maxsize=1)(lambda source: _peers.Model(source, where))
    if checkpoint is not None:
        model(like["checkpoint"])  # a wrong path is refused now, not in every row

    def inputs(
        width: int, height: int, dtype: str, batch: int = 1, checkpoint: str | None = None
    ) -> tuple[Peers, Tensor]:
        latent = model(checkpoint).latent(batch, height, width).to(_options.torch_dtype(dtype))
        return Peers(model(checkpoint), latent.dtype), latent

    def work(
        width: int, height: int, dtype: str, batch: int = 1, checkpoint: str | None = None
    ) -> Work:
        return model(checkpoint).work(batch, height, width, _options.torch_dtype(dtype))

    note, time_s = _peers.weights_note(checkpoint), _options.max_time_s(quick)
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
    variants = {"diffusers": _peers.by_diffusers, "torch.compile": _compiled, "labkit": _labkit}
    if not compile:
        del variants["torch.compile"]
    return Suite(
        name,
        cases,
        inputs,
        variants,
        reference=_peers.reference,
        tolerance=lambda dtype, **_: _peers.tolerance(dtype, device),
        work=work,
        metric="wall",
        note=f"{note} Errors are against diffusers in fp32.{'' if compile else _NO_COMPILE}",
        device=device,
        max_time_s=max_time_s,
    )


@torch.no_grad()
def _compiled(peers: Peers, latent: Tensor) -> Tensor:
    latent = _peers.channels_last(latent)
    if peers.compiled is not None:
        return peers.compiled(latent)
    # Past dynamo's default of 8 sizes, it would refuse to compile another.
    with torch._dynamo.config.patch(recompile_limit=256):
        peers.compiled = peers.model.compiled(latent.dtype)
        return peers.compiled(latent)


def _labkit(peers: Peers, latent: Tensor) -> Tensor:
    return _peers.by_engine(peers.decoder(), latent)
