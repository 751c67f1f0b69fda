"""What studies ask of a graph: the input for a picture's size, and the work that takes."""

from collections.abc import Sequence

import torch

from labkit.errors import InputError
from labkit.vae.graph import fuse
from labkit.vae.graph.network import INPUT, Graph
from labkit.vae.graph.op import Mode, Shape
from labkit.vae.graph.pack import pack, still
from labkit.vae.plan import program

_META = torch.device("meta")


def input_size(graph: Graph, batch: int, height: int, width: int, frames: int = 1) -> torch.Size:
    """For images or clips of this size, at whichever end of the graph they are."""
    side, stretch = max(graph.scales.values()), max(graph.stretches.values())
    if height % side or width % side:
        raise InputError(f"an image's sides must be multiples of {side}, not {width}×{height}")
    if frames > 1 and not graph.links_frames:
        raise InputError("only a video VAE's cases have frames")
    if (frames - 1) % stretch:
        raise InputError(
            f"a clip's frames must be 1 more than a multiple of {stretch}, not {frames}"
        )
    time = [graph.frames(INPUT, 1 + (frames - 1) // stretch)] if graph.has_time else []
    sides = (each // side * graph.scales[INPUT] for each in (height, width))
    return torch.Size((batch, graph.channels, *time, *sides))


def flops(graph: Graph, size: Sequence[int]) -> float:
    """The least that it needs: in matrix products, as fused, and with a first frame as an image."""
    items, _, *time, height, width = size
    total = program.flops(plain_program(still(graph), 1, height, width, Mode(_META)))
    if time and (frames := graph.frames(INPUT, graph.latent_frames(time[0])) - 1):
        mode = Mode(_META, is_first=False)
        total += program.flops(plain_program(graph, frames, height, width, mode))
    return items * total


def plain_program(
    graph: Graph,
    frames: int,
    height: int,
    width: int,
    mode: Mode,
    dtype: torch.dtype = torch.float32,
) -> program.Program:
    """Without weights, and with every convolution left to a solver."""
    fused = fuse.fuse(pack(graph, _META, dtype))
    return program.program(
        fused, Shape(frames, height, width, graph.channels, dtype), mode, pooled=False
    )
