"""Each frame's error, which shows any flicker where chunks meet."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit import devices
from labkit.errors import positive_whole
from labkit.results.cases import label
from labkit.suites.vae import families, image_models, selection
from labkit.vae.decoder import Decoder

_SIZE = {"cpu": (48, 32, 49), "cuda": (416, 240, 49)}
_QUICK_SIZE = 16, 16, 21


class FrameErrors(NamedTuple):
    title: str
    errors: dict[str, list[float]]  # against diffusers in fp32, by decoder and then by frame
    borders: list[int]  # the first frame of each chunk but the first


@torch.no_grad()
def study(
    size: str | None,
    chunk: int,
    family: str | None,
    checkpoint: image_models.Checkpoint,
    device: torch.device,
    quick: bool,
) -> FrameErrors:
    chunk = positive_whole("chunk", chunk)
    vaes = selection.Selection(families.VIDEO, checkpoint, device)
    family = vaes.one(family)
    usual = families.FAMILIES[family].fitted(_QUICK_SIZE if quick else _SIZE[device.type])
    (case,) = selection.clip_cases([usual if size is None else size], vaes.name(family))
    model = vaes.model(case["vae"])
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        latent = model.random_input(1, case["height"], case["width"], case["frames"]).bfloat16()
    starts, half = range(1, latent.shape[2], chunk), model.cast(torch.bfloat16)
    decodes: dict[str, Callable[[], Tensor]] = {
        "diffusers in fp32, each chunk on its own": lambda: _apart(model, latent, starts),
        "diffusers in bf16": lambda: model.call(half, latent),
        "labkit in bf16": lambda: image_models.by_engine(Decoder(half, chunk=chunk), latent),
        "labkit in fp32": lambda: image_models.by_engine(
            Decoder(model.fp32, "fp32", chunk=chunk), latent
        ),
    }
    exact = model.reference(latent)
    errors = {name: _by_frame(decode(), exact) for name, decode in decodes.items()}
    title = f"{label(case)} · chunks of {chunk} · {devices.name(device)}"
    return FrameErrors(
        title, errors, [model.graph.frames(model.graph.output, start) for start in starts]
    )


def _apart(model: Any, latent: Tensor, starts: range) -> Tensor:
    """As temporal tiles do: each starts afresh, one latent frame early."""
    parts = [latent[:, :, start - 1 : start + starts.step] for start in starts]
    later = [model.reference(part)[:, :, 1:] for part in parts]
    return torch.cat([model.reference(latent[:, :, :1]), *later], 2)


def _by_frame(clip: Tensor, exact: Tensor) -> list[float]:
    pairs = zip(clip.unbind(2), exact.unbind(2), strict=True)
    return [((frame - wanted).norm() / wanted.norm()).item() for frame, wanted in pairs]
