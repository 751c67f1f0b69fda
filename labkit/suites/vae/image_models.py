"""The VAE that a study measures, and the copies of it that diffusers and labkit get."""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from labkit import devices
from labkit.bench.definition import Work
from labkit.errors import InputError
from labkit.suites.convolution.work import conv_work
from labkit.suites.vae import compiling
from labkit.vae import precision, sizes
from labkit.vae.coder import Coder
from labkit.vae.decoder import Decoder
from labkit.vae.direction import DECODE, Direction
from labkit.vae.encoder import Encoder
from labkit.vae.families.diffusers_vae import graph_of, numbers, usual_options
from labkit.vae.families.stock import Unsupported
from labkit.vae.graph.network import Graph

Checkpoint = str | os.PathLike[str] | None

# Two to three times diffusers' own error. cuDNN's fp32 convolutions are tf32 by default.
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 6e-2}

_BLOB_PIXELS, _BLOB_FRAMES = 32, 8  # the extent of a patch of one colour in a random picture
_GRAIN = 0.1  # the standard deviation of the noise on it


class Model:
    """One half of a VAE, with the copies that the variants need.

    The copies outlast a case, since compiling is slow.
    """

    def __init__(self, vae: Any, device: torch.device, direction: Direction = DECODE) -> None:
        if direction == DECODE:
            vae.encoder = nn.Identity()
        if type(vae).__name__ == "AutoencoderKLHunyuanVideo15":
            vae.enable_slicing()  # without which diffusers raises for a batch above 1
        self.direction = direction
        self.call = decode if direction == DECODE else encode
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
        pixels = self.graph.output_size(shape) if self.direction == DECODE else shape
        elements = sum(map(torch.numel, tensors)) + pixels.numel()
        flops = sizes.flops(self.graph, shape)
        device = tensors[0].device  # the floor is that of the fastest variant's arithmetic
        dtype = precision.resolve("auto", device, dtype).dtype
        return conv_work(flops, elements, dtype, device, winograd=True)

    def _cast(self, dtype: torch.dtype) -> Any:
        return (
            self.fp32 if dtype == torch.float32 else nn.Module.to(copy.deepcopy(self.fp32), dtype)
        )

    def _channels_last(self, dtype: torch.dtype) -> Any:
        vae = copy.deepcopy(self.cast(dtype))
        if not self.graph.has_time:
            return vae.to(memory_format=torch.channels_last)
        for module in vae.modules():  # no one format suits both kinds
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                module.weight.data = channels_last(module.weight.data)
        return vae

    def _compile(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        if self.graph.has_time:
            return compiling.network_alone(self.call, self._channels_last(dtype), self.direction)
        return compiling.whole_call(self.call, self.channels_last(dtype))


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


def checked_graph(vae: Any, checkpoint: Checkpoint, direction: Direction) -> Graph:
    """Refuses a VAE that labkit would leave to diffusers."""
    if getattr(vae, direction.network, vae) is None:
        raise InputError(f"cannot study {checkpoint}: it has no {direction.network}")
    try:
        return graph_of(vae, direction)
    except Unsupported as reason:
        raise InputError(f"cannot study {checkpoint}: {reason}") from None


def other_kind(checkpoint: Checkpoint, *, is_video: bool) -> InputError:
    """For a video VAE in a study of images, and the reverse."""
    kind, suite = ("a video", "video") if is_video else ("an image", "decode")
    return InputError(f"cannot study {checkpoint} here: it is {kind} VAE, for the {suite} suite")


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
    """What `decode` or `encode` gives, from a Decoder or an Encoder."""
    result = coder(x, **usual_options(coder._vae, coder._DIRECTION))
    if reason := coder._runner.monitor.fallback:  # that would time diffusers under our name
        raise RuntimeError(f"labkit fell back: {reason}")
    return numbers(result)


@torch.no_grad()
def blended(vae: Any, latent: Tensor, tile: int, scale: int) -> Tensor:
    """diffusers' own overlapping tiles, of this many pixels a side."""
    tiling = copy.copy(vae)
    tiling.use_tiling = True
    # Each class reads some of these. The tiles overlap by a quarter, or in TAESD by an eighth.
    for side in ("size", "height", "width"):
        setattr(tiling, f"tile_sample_min_{side}", tile)
        setattr(tiling, f"tile_latent_min_{side}", tile // scale)
    tiling.tile_sample_stride_height = tiling.tile_sample_stride_width = tile * 3 // 4
    return decode(tiling, latent)


def decode(vae: Any, latent: Tensor) -> Tensor:
    """By diffusers, and at the usual timestep if the VAE takes one."""
    options = usual_options(vae, DECODE)
    by_item = {name: latent.new_full((len(latent),), value) for name, value in options.items()}
    return vae.decode(latent, **by_item).sample


def encode(vae: Any, pixels: Tensor) -> Tensor:
    """By diffusers: the means and then the log-variances, or with no distribution the latent."""
    return numbers(vae.encode(pixels, return_dict=False)[0])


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
