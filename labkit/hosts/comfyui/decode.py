"""A latent to ComfyUI's IMAGE: [frames, height, width, colours], from 0 to 1."""

import contextlib
import functools
from typing import Any

import comfy.utils
import torch
from comfy import model_management
from torch import Tensor

from labkit.hosts.comfyui import lowering, memory
from labkit.hosts.comfyui.gather import gather
from labkit.vae import inputs
from labkit.vae.calls import check_call
from labkit.vae.direction import DECODE
from labkit.vae.graph.network import Graph
from labkit.vae.plan.budget import Room, Tile
from labkit.vae.run.clip_source import ClipSource
from labkit.vae.run.engine import Engine
from labkit.vae.runner import Runner

_TICKS = 100


def decode(
    runner: Runner, vae: Any, latent: Tensor, tile: Tile | None, *, in_own_dtype: bool
) -> Tensor:
    lowering.family(vae, DECODE)
    inputs.check_kind(latent, DECODE)
    check_call(latent, DECODE)
    model, latent = vae.first_stage_model, _as_the_module_takes(vae, latent)
    if tile is not None:
        tile = _in_latents(vae, tile)
    runner.change(room=Room(tile, memory.FreeMemory.of(vae)))

    if runner.engine is None:  # with room for labkit's copy of the weights, which planning needs
        memory.load(vae, sum(weight.nbytes for weight in model.decoder.parameters()))
    elif not memory.is_loaded_as_it_is(vae):
        memory.load(vae, 0)
    memory.release_on_unload(vae.patcher)
    lower = functools.partial(lowering.lower, vae, DECODE, in_own_dtype=in_own_dtype)
    try:
        graph, engine = runner.current(lower, latent)
        memory.make_room(vae, engine.wanted_bytes(latent))
        return _image(runner, vae, graph, engine, latent)
    finally:
        memory.declare_kept(vae)


def _image(runner: Runner, vae: Any, graph: Graph, engine: Engine, latent: Tensor) -> Tensor:
    bar = _Bar()
    if engine.identity.takes_clips:
        pieces = runner.clip(graph, engine, ClipSource(latent)).pieces(bar.report)
    else:
        pieces = runner.images(graph, engine, latent, lambda done: bar.report(done, len(latent)))
    items, colours, *frames, height, width = engine.graph.output_size(latent.shape)
    dtype = vae.vae_output_dtype() if hasattr(vae, "vae_output_dtype") else torch.float32
    shape = items, *(frames or [1]), height, width, colours
    image = torch.empty(shape, dtype=dtype, device=vae.output_device)
    with contextlib.closing(pieces):
        gather(pieces, image, 1 if engine.identity.takes_clips else 0, vae)
    bar.report(1, 1)
    return image.flatten(0, 1)


def _as_the_module_takes(vae: Any, latent: Tensor) -> Tensor:
    is_causal = vae.latent_dim == 3
    bn = getattr(vae.first_stage_model, "bn", None)
    if bn is not None:
        inputs.check_sides(latent, bn.num_features, is_causal=is_causal)
    if latent.ndim == 5 and latent.shape[2] and not is_causal:
        latent = latent[:, :, 0]  # as the stock node does
    return latent if bn is None else inputs.unpacked(latent, bn)


def _in_latents(vae: Any, tile: Tile) -> Tile:
    frames, height, width = tile
    is_causal = isinstance(vae.upscale_ratio, tuple)
    scale = vae.upscale_ratio[-1] if is_causal else vae.upscale_ratio
    if getattr(vae.first_stage_model, "bn", None) is not None:
        scale //= 2
    return max(2, frames // 4), height // scale, width // scale


class _Bar:
    """ComfyUI's progress bar, and its cancel button."""

    def __init__(self) -> None:
        self._bar, self._ticks = comfy.utils.ProgressBar(_TICKS), 0
        self.report(0, 1)

    def report(self, done: float, total: float) -> None:
        model_management.throw_exception_if_processing_interrupted()
        if (ticks := int(_TICKS * done / total)) > self._ticks:  # a retry does not take it back
            self._bar.update(ticks - self._ticks)
            self._ticks = ticks
