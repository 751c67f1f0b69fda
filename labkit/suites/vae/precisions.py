"""Each precision's speed, and what it costs a photograph."""

import functools

import pandas as pd
import torch
from torch import Tensor

from labkit.bench.suite import Suite
from labkit.results.store.store import StoreLike
from labkit.suites import suite_options
from labkit.suites.vae import families, image_models, selection
from labkit.suites.vae.photograph import Photograph
from labkit.vae.decoder import Decoder
from labkit.vae.precision import NAMES

_AUTOCAST = "autocast"
_NAMES = (*NAMES[1:], _AUTOCAST)
_SIZE = {"cpu": (128, 128), "cuda": (1024, 1024)}
_QUICK_SIZE = {"cpu": (32, 32), "cuda": (256, 256)}


def study(
    size: str | None,
    checkpoint: image_models.Checkpoint,
    device: torch.device,
    store: StoreLike,
    quick: bool,
    family: str | None = None,
) -> pd.DataFrame:
    """The results, with `ran_as`, `psnr_db` and `largest_error` added."""
    model, vae, family, note = selection.studied(family, checkpoint, device)
    usual = families.FAMILIES[family].fitted((_QUICK_SIZE if quick else _SIZE)[device.type])
    like = {"width": 512, "height": 512, "vae": vae}
    photograph = Photograph(checkpoint, device, quick=quick)

    def inputs(width: int, height: int, vae: str) -> tuple[dict[str, Decoder], Tensor]:
        return _decoders(model.fp32), model.random_input(1, height, width)

    table = Suite(
        "precision",
        suite_options.cases_from([usual if size is None else size], like),
        inputs,
        {name: functools.partial(_decode, name) for name in _NAMES},
        reference=lambda _, latent: model.reference(latent),
        tolerance=image_models.TOLERANCES["bf16"],
        metric="wall",
        note=note,
        device=device,
        max_time_s=suite_options.max_time_s(quick),
    ).run(store=store)
    decoders, rows = _decoders(photograph.vae), []
    for name in table["variant"]:
        quality = photograph.quality(_decode(name, decoders, photograph.latent))
        rows.append({"ran_as": decoders[name].stats()["plan"]["precision"], **quality._asdict()})
    return pd.concat([table, pd.DataFrame(rows)], axis=1)


def _decoders(vae: torch.nn.Module) -> dict[str, Decoder]:
    return {name: Decoder(vae, "auto" if name == _AUTOCAST else name) for name in _NAMES}


def _decode(name: str, decoders: dict[str, Decoder], latent: Tensor) -> Tensor:
    with torch.autocast(latent.device.type, enabled=name == _AUTOCAST):
        return image_models.by_engine(decoders[name], latent)
