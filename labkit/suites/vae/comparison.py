"""What the decode, encode and video suites share: diffusers, `torch.compile` and labkit."""

from collections.abc import Callable

import torch
from torch import Tensor

from labkit.bench.definition import Work
from labkit.bench.suite import Suite
from labkit.errors import switch
from labkit.results.cases import Case
from labkit.suites.vae import image_models
from labkit.suites.vae.image_models import CaseState

QUICK_CLIP = {"cpu": (32, 32, 5), "cuda": (256, 256, 9)}

_NO_COMPILE = " torch.compile is left out; compile=True adds it."


def includes_compile(choice: bool | None, device: torch.device, *, quick: bool) -> bool:
    """By default torch.compile runs only on a GPU, and not in a quick run."""
    return device.type == "cuda" and not quick if choice is None else switch("compile", choice)


def suite(
    name: str,
    cases: list[Case],
    inputs: Callable[..., tuple[CaseState, Tensor]],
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
def _compiled(state: CaseState, x: Tensor) -> Tensor:
    x = image_models.channels_last(x)
    if state.compiled is not None:
        return state.compiled(x)
    # Past dynamo's default of 8 sizes, it would refuse to compile another.
    with torch._dynamo.config.patch(recompile_limit=256):
        state.compiled = state.model.compiled(x.dtype)
        return state.compiled(x)


def _labkit(state: CaseState, x: Tensor) -> Tensor:
    return image_models.by_engine(state.coder(), x)
