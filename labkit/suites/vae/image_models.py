"""The VAE that a study decodes with, and the copies of it that diffusers and labkit get."""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from labkit import devices, package_data
from labkit.bench.definition import Work
from labkit.errors import InputError
from labkit.suites import suite_options
from labkit.vae import sizes
from labkit.vae.decoder import Decoder
from labkit.vae.families.diffusers_vae import graph_of
from labkit.vae.families.stock import Unsupported
from labkit.vae.files.models import load_vae, seeded_vae
from labkit.vae.graph.network import Graph

Checkpoint = str | os.PathLike[str] | None

# Two to three times diffusers' own error. cuDNN's fp32 convolutions are tf32 by default.
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 6e-2}

_SEEDED = "The SD decoder's architecture with seeded random weights, not a trained checkpoint."
_DEMO = "The small demo VAE, which is trained, on random latents."


class Model:
    """One VAE, with the copies that the variants need. They outlast a case: compiling is slow."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        vae = self._load(checkpoint)
        vae.encoder = nn.Identity()
        # nn.Module's own `to`, since diffusers' logs a warning at every cast.
        self.wide = nn.Module.to(vae, device, torch.float32).requires_grad_(False)
        self.graph = graph_of(self.wide)
        self.cast = functools.cache(self._cast)
        self.channels_last = functools.cache(self._channels_last)
        self.compiled = functools.cache(self._compile)

    def latent(self, batch: int, height: int, width: int, frames: int = 1) -> Tensor:
        shape = sizes.input_size(self.graph, batch, height, width, frames)
        return torch.randn(shape, device=self.wide.device)

    @torch.no_grad()
    def reference(self, latent: Tensor) -> Tensor:
        with devices.fp32_as(latent.device, "ieee"):
            return self.wide.decode(latent.float()).sample

    def work(
        self, batch: int, height: int, width: int, dtype: torch.dtype, frames: int = 1
    ) -> Work:
        shape = sizes.input_size(self.graph, batch, height, width, frames)
        tensors = self.graph.flattened()[1]
        elements = sum(map(torch.numel, tensors)) + batch * 3 * frames * height * width
        flops = sizes.flops(self.graph, shape)
        return suite_options.conv_work(flops, elements, dtype, tensors[0].device)

    def _load(self, checkpoint: Checkpoint) -> Any:
        vae = seeded_vae() if checkpoint is None else load_vae(checkpoint)
        lowered(vae, checkpoint)
        return vae

    def _cast(self, dtype: torch.dtype) -> Any:
        return (
            self.wide if dtype == torch.float32 else nn.Module.to(copy.deepcopy(self.wide), dtype)
        )

    def _channels_last(self, dtype: torch.dtype) -> Any:
        return copy.deepcopy(self.cast(dtype)).to(memory_format=torch.channels_last)

    def _compile(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        vae = self.channels_last(dtype)
        # Static shapes are its fastest, at the price of a compilation for each size.
        return torch.compile(lambda z: vae.decode(z).sample, dynamic=False, fullgraph=True)


class Peers:
    """One case's decoders. labkit's are new, so their first call and memory are the case's."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self.model, self.vae = model, model.cast(dtype)
        self.decoder = functools.cache(functools.partial(Decoder, self.vae, "auto"))
        self.compiled: Callable[[Tensor], Tensor] | None = None


def lowered(vae: Any, checkpoint: Checkpoint, *, causal: bool = False) -> Graph:
    try:
        graph = graph_of(vae)
    except Unsupported as reason:
        raise InputError(f"cannot study {checkpoint}: {reason}") from None
    if graph.has_time != causal:
        kind, suite = ("an image", "decode") if causal else ("a video", "video")
        raise InputError(f"cannot study {checkpoint} here: it is {kind} VAE, for the {suite} suite")
    return graph


def studied(checkpoint: Checkpoint, device: torch.device) -> tuple[Model, dict[str, str], str]:
    """For studies of many variants: the model, what it adds to a case, and a note on it.

    On a CPU the default is the demo VAE, since SD would take many minutes.
    """
    if checkpoint is None and device.type == "cpu":
        return Model(package_data.DEMO_VAE, device), {"vae": "demo"}, _DEMO
    name = "SD" if checkpoint is None else os.fspath(checkpoint)
    return Model(checkpoint, device), {"vae": name}, weights_note(checkpoint)


def weights_note(checkpoint: Checkpoint) -> str:
    return _SEEDED if checkpoint is None else f"Weights from {os.fspath(checkpoint)}."


def tolerance(dtype: str, device: torch.device) -> float:
    return TOLERANCES["tf32" if (dtype, device.type) == ("fp32", "cuda") else dtype]


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def reference(peers: Peers, latent: Tensor) -> Tensor:
    return peers.model.reference(latent)


@torch.no_grad()
def by_diffusers(peers: Peers, latent: Tensor) -> Tensor:
    return peers.vae.decode(latent).sample


def by_engine(decoder: Decoder, latent: Tensor) -> Tensor:
    image = decoder(latent)
    if reason := decoder._runner.monitor.fallback:  # that would time diffusers under our name
        raise RuntimeError(f"labkit fell back: {reason}")
    return image


@torch.no_grad()
def blended(vae: Any, latent: Tensor, tile: int, scale: int) -> Tensor:
    """diffusers' own overlapping tiles, of this many pixels a side."""
    tiling = copy.copy(vae)
    tiling.use_tiling = True
    tiling.tile_sample_min_size, tiling.tile_latent_min_size = tile, tile // scale
    return tiling.decode(latent).sample
