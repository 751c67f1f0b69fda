"""The `tiling` suite: diffusers whole and in blended tiles, and labkit in several budgets."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from labkit import _device, _units
from labkit._errors import switch
from labkit.bench._definition import NotApplicable
from labkit.bench._reproduce import reproducible
from labkit.bench._suite import Suite
from labkit.decode import _shapes
from labkit.decode._decoder import Decoder
from labkit.suites import _options, _peers

BLENDED = "diffusers tiled"

_SIZES = {"cpu": "512x512", "cuda": "1024x1024 4096x4096"}
_QUICK_SIZES = {"cpu": "128x96", "cuda": "1024x1024"}
_BUDGETS = {"cpu": ("48MiB", "24MiB", "12MiB"), "cuda": ("2GiB", "0.75GiB")}
_QUICK_BUDGETS = {"cpu": ("3MiB",), "cuda": ("0.75GiB",)}
_TILE = 512  # as diffusers tiles SD; for smaller images, half their longer side
_TIME_S = 6.0  # these decodes take up to seconds, and an interval needs several rounds
# Past this, diffusers in fp32 needs more memory than most cards have.
_MOST_REFERENCE_PIXELS = 2048**2
# A default budget with less than this for each pixel is near the least, and would take minutes.
_LEAST_PIXEL_BYTES = 64


@reproducible
def tiling(
    *,
    sizes: _options.Shapes | None = None,
    budgets: str | Sequence[int | str] | None = None,
    dtype: str | None = None,
    checkpoint: _peers.Checkpoint = None,
    device: _device.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Wall time and memory per decode. `budgets` are such as "2GiB, 768MiB"."""
    where, quick = _device.resolve(device), switch("quick", quick)
    model, vae, note = _peers.studied(checkpoint, where)
    like = {"width": 512, "height": 512, "dtype": _options.dtype_name(dtype, where), **vae}
    default_sizes = (_QUICK_SIZES if quick else _SIZES)[where.type]
    is_default = budgets is None
    if budgets is None:
        budgets = (_QUICK_BUDGETS if quick else _BUDGETS)[where.type]

    def inputs(width: int, height: int, dtype: str, vae: str) -> tuple[_Peers, Tensor]:
        latent = model.latent(1, height, width).to(_options.torch_dtype(dtype))
        return _Peers(model, latent.dtype, min(_TILE, max(width, height) // 2)), latent

    variants: dict[str, Callable[..., Tensor]] = {
        BLENDED: _blended,
        "diffusers": _peers.by_diffusers,
        "labkit": functools.partial(_labkit, None),
    }
    for budget_bytes in _options.budgets(budgets):
        name = f"labkit in {_units.size(budget_bytes)}"
        variants[name] = functools.partial(_unless_slow if is_default else _labkit, budget_bytes)
    suite = Suite(
        "tiling",
        _options.cases_from(default_sizes if sizes is None else sizes, like),
        inputs,
        variants,
        reference=_reference,
        tolerance=lambda dtype, **_: _peers.tolerance(dtype, where),
        metric="wall",
        note=f"{note} Errors are against diffusers' whole decode in fp32, or past 2048×2048 "
        "labkit's. Blended tiles are timed whatever their error. Peak memory includes the image.",
        device=where,
        max_time_s=_options.max_time_s(quick) if quick else _TIME_S,
    )
    suite._inexact = frozenset([BLENDED])
    return suite


class _Peers(_peers.Peers):
    def __init__(self, model: _peers.Model, dtype: torch.dtype, tile: int) -> None:
        super().__init__(model, dtype)
        self.scale = _shapes.scale(model.steps)
        self.tile = max(1, tile // (4 * self.scale)) * 4 * self.scale  # it overlaps by a quarter


def _blended(peers: _Peers, latent: Tensor) -> Tensor:
    return _peers.blended(peers.vae, latent, peers.tile, peers.scale)


def _labkit(budget_bytes: int | None, peers: _Peers, latent: Tensor) -> Tensor:
    return _peers.by_engine(peers.decoder(budget_bytes), latent)


def _unless_slow(budget_bytes: int, peers: _Peers, latent: Tensor) -> Tensor:
    if latent.is_cuda and latent[0, 0].numel() * peers.scale**2 * _LEAST_PIXEL_BYTES > budget_bytes:
        raise NotApplicable
    return _labkit(budget_bytes, peers, latent)


def _reference(peers: _Peers, latent: Tensor) -> Tensor:
    if latent[0, 0].numel() * peers.scale**2 > _MOST_REFERENCE_PIXELS:
        return _peers.by_engine(Decoder(peers.model.wide, "fp32"), latent.float())
    return peers.model.reference(latent)
