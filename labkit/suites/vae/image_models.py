"""The VAE that a study measures, and the copies of it that diffusers and labkit get."""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from labkit import devices, package_data
from labkit.bench.definition import Work
from labkit.errors import InputError
from labkit.suites.convolution.work import conv_work
from labkit.vae import precision, sizes
from labkit.vae.coder import Coder
from labkit.vae.decoder import Decoder
from labkit.vae.direction import DECODE, Direction
from labkit.vae.encoder import Encoder
from labkit.vae.families.diffusers_vae import graph_of, numbers
from labkit.vae.families.stock import Unsupported
from labkit.vae.files.models import load_vae, seeded_vae
from labkit.vae.graph.network import Graph

Checkpoint = str | os.PathLike[str] | None

# Two to three times diffusers' own error. cuDNN's fp32 convolutions are tf32 by default.
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 6e-2}

_SEEDED = "The SD decoder's architecture with seeded random weights, not a trained checkpoint."
_DEMO = "The small demo VAE, which is trained, on random latents."
_BLOB_PIXELS, _BLOB_FRAMES = 32, 8  # the extent of a patch of one colour in a random picture
_GRAIN = 0.1  # the standard deviation of the noise on it


class Model:
    """One half of a VAE, with the copies that the variants need.

    The copies outlast a case, since compiling is slow.
    """

    def __init__(self, vae: Any, device: torch.device, direction: Direction = DECODE) -> None:
        if direction == DECODE:
            vae.encoder = nn.Identity()
        self.direction = direction
        self.call = _decode if direction == DECODE else _encode
        # nn.Module's own `to`, since diffusers' logs a warning at every cast.
        self.fp32 = nn.Module.to(vae, device, torch.float32).requires_grad_(False)
        self.graph = graph_of(self.fp32, direction)
        self.cast = functools.cache(self._cast)
        self.channels_last = functools.cache(self._channels_last)
        self.compiled = functools.cache(self._compile)

    def random_input(self, batch: int, height: int, width: int, frames: int = 1) -> Tensor:
        """A latent to decode or pixels to encode, for images or clips of this size."""
        shape = sizes.input_size(self.graph, batch, height, width, frames)
        if self.direction == DECODE:
            return torch.randn(shape, device=self.fp32.device)
        return _random_picture(shape, self.fp32.device)

    @torch.no_grad()
    def reference(self, x: Tensor) -> Tensor:
        with devices.fp32_as(x.device, "ieee"):
            return self.call(self.fp32, x.float())

    def work(
        self, batch: int, height: int, width: int, dtype: torch.dtype, frames: int = 1
    ) -> Work:
        shape = sizes.input_size(self.graph, batch, height, width, frames)
        tensors = self.graph.flattened()[1]
        elements = sum(map(torch.numel, tensors)) + batch * 3 * frames * height * width
        flops = sizes.flops(self.graph, shape)
        device = tensors[0].device  # the floor is that of the fastest variant's arithmetic
        dtype = precision.resolve("auto", device, dtype).dtype
        return conv_work(flops, elements, dtype, device, winograd=True)

    def _cast(self, dtype: torch.dtype) -> Any:
        return (
            self.fp32 if dtype == torch.float32 else nn.Module.to(copy.deepcopy(self.fp32), dtype)
        )

    def _channels_last(self, dtype: torch.dtype) -> Any:
        return copy.deepcopy(self.cast(dtype)).to(memory_format=torch.channels_last)

    def _compile(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        vae, call = self.channels_last(dtype), self.call
        # Static shapes are its fastest, at the price of a compilation for each size.
        return torch.compile(lambda x: call(vae, x), dynamic=False, fullgraph=True)


class CaseState:
    """What the variants keep during one case.

    `coder` makes labkit's Decoder or Encoder. Each case has its own, so that the first call and
    the memory are that case's.
    """

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self.model, self.vae = model, model.cast(dtype)
        kind: type[Coder] = Decoder if model.direction == DECODE else Encoder
        self.coder = functools.cache(functools.partial(kind, self.vae, "auto"))
        self.compiled: Callable[[Tensor], Tensor] | None = None


def load(checkpoint: Checkpoint, device: torch.device) -> Model:
    """The decoder of an image VAE. Without a checkpoint it is SD's, with seeded weights."""
    vae = seeded_vae() if checkpoint is None else load_vae(checkpoint)
    decoder_graph(vae, checkpoint)
    return Model(vae, device)


def checked_graph(vae: Any, checkpoint: Checkpoint, direction: Direction) -> Graph:
    """Refuses a VAE that labkit would leave to diffusers."""
    if getattr(vae, direction.network, vae) is None:
        raise InputError(f"cannot study {checkpoint}: it has no {direction.network}")
    try:
        return graph_of(vae, direction)
    except Unsupported as reason:
        raise InputError(f"cannot study {checkpoint}: {reason}") from None


def decoder_graph(vae: Any, checkpoint: Checkpoint, *, causal: bool = False) -> Graph:
    """Also refuses a video VAE in a study of images, and the reverse."""
    graph = checked_graph(vae, checkpoint, DECODE)
    if graph.has_time != causal:
        kind, suite = ("an image", "decode") if causal else ("a video", "video")
        raise InputError(f"cannot study {checkpoint} here: it is {kind} VAE, for the {suite} suite")
    return graph


def studied(checkpoint: Checkpoint, device: torch.device) -> tuple[Model, dict[str, str], str]:
    """For studies of many variants: the model, what it adds to a case, and a note on it.

    On a CPU the default is the demo VAE, since SD would take many minutes.
    """
    if checkpoint is None and device.type == "cpu":
        return load(package_data.DEMO_VAE, device), {"vae": "demo"}, _DEMO
    name = "SD" if checkpoint is None else os.fspath(checkpoint)
    return load(checkpoint, device), {"vae": name}, weights_note(checkpoint)


def weights_note(checkpoint: Checkpoint) -> str:
    return _SEEDED if checkpoint is None else f"Weights from {os.fspath(checkpoint)}."


def tolerance(dtype: str, device: torch.device) -> float:
    return TOLERANCES["tf32" if (dtype, device.type) == ("fp32", "cuda") else dtype]


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def reference(state: CaseState, x: Tensor) -> Tensor:
    return state.model.reference(x)


@torch.no_grad()
def by_diffusers(state: CaseState, x: Tensor) -> Tensor:
    return state.model.call(state.vae, x)


def by_engine(coder: Any, x: Tensor) -> Tensor:
    """A Decoder's image or an Encoder's moments."""
    result = coder(x)
    if reason := coder._runner.monitor.fallback:  # that would time diffusers under our name
        raise RuntimeError(f"labkit fell back: {reason}")
    return numbers(result)


@torch.no_grad()
def blended(vae: Any, latent: Tensor, tile: int, scale: int) -> Tensor:
    """diffusers' own overlapping tiles, of this many pixels a side."""
    tiling = copy.copy(vae)
    tiling.use_tiling = True
    tiling.tile_sample_min_size, tiling.tile_latent_min_size = tile, tile // scale
    return tiling.decode(latent).sample


def _decode(vae: Any, x: Tensor) -> Tensor:
    return vae.decode(x).sample


def _encode(vae: Any, x: Tensor) -> Tensor:
    """The distribution's moments: its means, then its log-variances."""
    return vae.encode(x).latent_dist.parameters


def _random_picture(shape: torch.Size, device: torch.device) -> Tensor:
    """Smooth patches of colour with some grain, from −1 to 1. In a clip they change gradually."""
    items, colours, *time, height, width = shape
    blobs = [
        *(1 + frames // _BLOB_FRAMES for frames in time),
        *(2 + side // _BLOB_PIXELS for side in (height, width)),
    ]
    coarse = torch.randn(items, colours, *blobs, device=device)
    smooth = functional.interpolate(coarse, shape[2:], mode="trilinear" if time else "bilinear")
    return smooth.add_(torch.randn_like(smooth), alpha=_GRAIN).tanh_()
