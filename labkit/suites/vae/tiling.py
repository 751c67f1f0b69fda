"""The `tiling` suite: diffusers whole and in blended tiles, and labkit in several budgets."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from labkit import devices, units
from labkit.bench.definition import NotApplicable
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import switch
from labkit.suites import suite_options
from labkit.suites.vae import families, image_models, selection
from labkit.vae.decoder import Decoder

BLENDED = "diffusers tiled"

_SIZES = {"cpu": "512x512", "cuda": "1024x1024"}
_CPU_BUDGETS = "48MiB", "24MiB", "12MiB"
_TILE = 512  # as diffusers tiles SD; for smaller images, half their longer side
_TIME_S = 6.0  # these decodes take up to seconds, and an interval needs several rounds
# Past this, diffusers in fp32 needs more memory than most cards have.
_MOST_REFERENCE_PIXELS = 2048**2
# A default budget with less than this for each pixel is near the least, and would take minutes.
_LEAST_PIXEL_BYTES = 64


@reproducible
def tiling(
    *,
    sizes: suite_options.Shapes | None = None,
    budgets: str | Sequence[int | str] | None = None,
    family: str | None = None,
    dtype: str | None = None,
    checkpoint: image_models.Checkpoint = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Build a suite that compares diffusers' blended tiles with labkit's memory budgets.

    It measures the wall time and the peak memory of one image decode. The baseline is diffusers
    with tiling on. The other variants are diffusers without tiling, labkit without a budget, and
    labkit in each budget.

    Args:
        sizes: Each image's width and height in pixels. Give text such as "1024x1024 2048x2048", or
            a list of such strings or of tuples. None means sizes that suit the device.
        budgets: The memory budgets to try, as text such as "2GiB, 768MiB", or a list of such
            strings or of byte counts. None means budgets that suit the family and the device.
        family: The architecture, with random weights. It is "SD", "Qwen-Image 2.1", "DC-AE" or
            "TAESD". None means the checkpoint's, or else SD on a GPU, and on a CPU the small demo
            VAE that comes with labkit.
        dtype: "fp32", "bf16" or "fp16". None means fp32 on a CPU. On a GPU it means bf16, or fp16
            if the GPU lacks bf16.
        checkpoint: An image VAE with your own weights, as a single file, a diffusers folder or a
            Hugging Face Hub id. None leaves the choice to `family`.
        device: The device to measure on, such as "cpu", "cuda:1" or a `torch.device`. None means
            the current GPU if there is one, and otherwise the CPU.
        quick: If True, the default is one size and one budget, and timing is brief.

    Returns:
        A `Suite`. Nothing is measured until you call its `run` method or open it in a `Lab`.
    """
    where, quick = devices.resolve(device), switch("quick", quick)
    model, vae, family, note = selection.studied(family, checkpoint, where)
    dtype = suite_options.dtype_name(dtype, where)
    like = {"width": 512, "height": 512, "dtype": dtype, "vae": vae}
    default_sizes, default_budgets = _defaults(family, where, quick)
    is_default = budgets is None
    if budgets is None:
        budgets = default_budgets

    def inputs(width: int, height: int, dtype: str, vae: str) -> tuple[_CaseState, Tensor]:
        latent = model.random_input(1, height, width).to(suite_options.torch_dtype(dtype))
        return _CaseState(model, latent.dtype, min(_TILE, max(width, height) // 2)), latent

    variants: dict[str, Callable[..., Tensor]] = {
        BLENDED: _blended,
        "diffusers": image_models.by_diffusers,
        "labkit": functools.partial(_labkit, None),
    }
    for budget_bytes in suite_options.budgets(budgets):
        name = f"labkit in {units.size(budget_bytes)}"
        variants[name] = functools.partial(_unless_slow if is_default else _labkit, budget_bytes)
    suite = Suite(
        "tiling",
        suite_options.cases_from(default_sizes if sizes is None else sizes, like),
        inputs,
        variants,
        reference=_reference,
        tolerance=lambda dtype, **_: image_models.tolerance(dtype, where),
        metric="wall",
        note=f"{note} Errors are against diffusers' whole decode in fp32, or past 2048×2048 "
        "labkit's. Blended tiles are timed whatever their error. Peak memory includes the image.",
        device=where,
        max_time_s=suite_options.max_time_s(quick) if quick else _TIME_S,
    )
    suite._inexact = frozenset([BLENDED])
    return suite


def _defaults(family: str, device: torch.device, quick: bool) -> tuple[str, Sequence[str]]:
    """The sizes and the budgets."""
    sizes, is_sd = _SIZES[device.type], family == families.SD
    if device.type == "cuda":
        budgets = families.FAMILIES[family].budgets
        if quick:
            return sizes, budgets[-1:]
        return f"{sizes} 4096x4096" if is_sd else sizes, budgets
    if not quick:
        return sizes, _CPU_BUDGETS
    # The others need more than the demo VAE, and DC-AE's least tile is 128 pixels a side.
    return ("128x96", ["3MiB"]) if is_sd else ("256x192", _CPU_BUDGETS[-1:])


class _CaseState(image_models.CaseState):
    def __init__(self, model: image_models.Model, dtype: torch.dtype, tile: int) -> None:
        super().__init__(model, dtype)
        self.scale = max(model.graph.scales.values())
        self.tile = max(1, tile // (4 * self.scale)) * 4 * self.scale  # it overlaps by a quarter


def _blended(state: _CaseState, latent: Tensor) -> Tensor:
    return image_models.blended(state.vae, latent, state.tile, state.scale)


def _labkit(budget_bytes: int | None, state: _CaseState, latent: Tensor) -> Tensor:
    return image_models.by_engine(state.coder(budget_bytes), latent)


def _unless_slow(budget_bytes: int, state: _CaseState, latent: Tensor) -> Tensor:
    if latent.is_cuda and latent[0, 0].numel() * state.scale**2 * _LEAST_PIXEL_BYTES > budget_bytes:
        raise NotApplicable
    return _labkit(budget_bytes, state, latent)


def _reference(state: _CaseState, latent: Tensor) -> Tensor:
    if latent[0, 0].numel() * state.scale**2 > _MOST_REFERENCE_PIXELS:
        return image_models.by_engine(Decoder(state.model.fp32, "fp32"), latent.float())
    return state.model.reference(latent)
