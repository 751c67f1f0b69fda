"""For `labkit run`: an accelerated `vae.decode` against the bare Decoder, and diffusers."""

import copy

import torch

import labkit
from labkit.vae.direction import DECODE

sizes = "512x512 1024x1024" if torch.cuda.is_available() else "128x128"
shipped = labkit.suites.decode(sizes=sizes, compile=False)


def inputs(**case: object) -> tuple[object, torch.Tensor]:
    peers, latent = shipped.inputs(**case)
    peers.accelerated = copy.deepcopy(peers.vae)
    peers.handle = labkit.accelerate(peers.accelerated)
    return peers, latent


@torch.no_grad()
def accelerated(peers: object, latent: torch.Tensor) -> torch.Tensor:
    image = peers.accelerated.decode(latent).sample
    assert peers.handle._runners[DECODE].monitor.fallback is None
    return image


suite = labkit.Suite(
    "accelerate",
    shipped.cases,
    inputs,
    {
        "Decoder": shipped.variants["labkit"],
        "accelerate": accelerated,
        "diffusers": shipped.variants["diffusers"],
    },
    reference=shipped._reference,
    tolerance=shipped._tolerance,
    metric="wall",
    note=shipped._note,
    max_time_s=5 if torch.cuda.is_available() else 30,
)
