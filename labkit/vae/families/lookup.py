"""Every family. Each has `HOSTS`, a `decoder` function and an `encoder` function."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from labkit.vae.direction import Direction
from labkit.vae.families import dc_ae, hunyuan, kl, ltx, taesd, wan
from labkit.vae.families.stock import Unsupported
from labkit.vae.graph.network import Graph

FAMILIES = (kl, wan, ltx, hunyuan, dc_ae, taesd)


class Lowered(NamedTuple):
    """One half of a host's VAE, as it is just now."""

    graph: Graph
    structure: list[Hashable]
    tensors: list[Tensor]
    device: torch.device  # where the host would compute, wherever the tensors lie
    dtype: torch.dtype  # of the host's result
    stays: bool  # whether the host keeps the tensors on that device between calls


def lowering(model: Any, host: str, direction: Direction, name: str = "") -> Callable[..., Graph]:
    """The function that gives this model's graph, for any further arguments of the host's method.

    `name` is for a model of no known family.
    """
    if (family := _family(model, host)) is None:
        raise Unsupported(f"labkit has no lowering for {name or type(model).__name__}")
    return functools.partial(getattr(family, direction.network), family.HOSTS[host], model)


def host_of(model: Any, host: str) -> Any:
    """What the model's family says of that host. None if it is of no known family."""
    return (family := _family(model, host)) and family.HOSTS[host]


def _family(model: Any, host: str) -> Any:
    knowing = (each for each in FAMILIES if host in each.HOSTS and each.HOSTS[host].knows(model))
    return next(knowing, None)
