"""Every family. Each has `HOSTS`, a `decoder` function and an `encoder` function."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.vae.direction import Direction
from labkit.vae.families import kl, wan
from labkit.vae.families.stock import Unsupported
from labkit.vae.graph.network import Graph

FAMILIES = (kl, wan)


class Lowered(NamedTuple):
    """One half of a host's VAE, as it is just now."""

    graph: Graph
    structure: list[Hashable]
    tensors: list[Tensor]
    device: torch.device  # where the host would compute, wherever the tensors lie
    dtype: torch.dtype  # of the host's result
    stays: bool  # whether the host keeps the tensors on that device between calls


def lowering(model: Any, host: str, direction: Direction, name: str = "") -> Callable[[], Graph]:
    """The function that gives this model's graph. `name` is for a model of no known family."""
    for family in FAMILIES:
        if (names := family.HOSTS.get(host)) and names.knows(model):
            return functools.partial(getattr(family, direction.network), names, model)
    raise Unsupported(f"labkit has no lowering for {name or type(model).__name__}")
