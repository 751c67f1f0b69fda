"""How to run a latent of a given shape through the executor."""

from typing import NamedTuple

import torch

# One 1024×1024 image fills any GPU, so a larger batch would only take more memory.
_BATCH_LATENT_PIXELS = 128 * 128
# The batch is a grid's last dimension in the kernels, and the drivers stop that at 65,535.
_MAX_BATCH = 4096
# A graph keeps its working memory between calls. Past about 1280×1280 that is gigabytes, and the
# kernels last long enough to hide their launches anyway.
_GRAPH_LATENT_PIXELS = 160 * 160


class Plan(NamedTuple):
    batch: int  # items decoded at once
    graph: bool  # whether to replay a captured graph, once the shape has been seen before
    pooled: bool  # whether the working buffers are planned, and come from the pool


def plan(shape: torch.Size, device: torch.device) -> Plan:
    items, _, height, width = shape
    batch = max(1, min(items, _MAX_BATCH, _BATCH_LATENT_PIXELS // (height * width)))
    graph = device.type == "cuda" and height * width <= _GRAPH_LATENT_PIXELS
    # A convolution's result has to be copied into a planned buffer. A CPU hardly notices that, but
    # a GPU is bound by its memory.
    return Plan(batch, graph, pooled=device.type == "cpu")
