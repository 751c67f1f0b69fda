"""One snapshot of a VAE's weights, ready to decode in one precision."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.decode._buffers import plan_buffers
from labkit.decode._execute import execute
from labkit.decode._graphs import Graphs
from labkit.decode._pack import pack
from labkit.decode._plan import plan
from labkit.decode._steps import Steps, latent_channels
from labkit.memory._pool import Pool
from labkit.ops.conv._convolver import Convolver
from labkit.ops.conv._database import Database
from labkit.ops.conv._select import immediate

_MAX_SHAPES = 64


class Identity(NamedTuple):
    """All that an engine was built from. While this is the same, so are its pixels."""

    device: torch.device
    dtype: torch.dtype
    image_dtype: torch.dtype
    structure: list[Hashable]
    fingerprint: bytes


class Engine:
    def __init__(
        self, steps: Steps, identity: Identity, pool: Pool, database: Database, *, graphs: bool
    ) -> None:
        self.identity = identity
        self.latent_channels = latent_channels(steps)
        packed, self._pool = pack(steps, identity.dtype), pool
        conv = Convolver(functools.partial(immediate, database=database))
        self._execute = functools.partial(execute, packed, conv)
        self._replay = Graphs(self._execute) if graphs else self._execute
        self._buffers = functools.lru_cache(_MAX_SHAPES)(functools.partial(plan_buffers, packed))

    def decode(self, latent: Tensor) -> Tensor:
        """Always a tensor of its own, never a graph's buffer."""
        device, dtype, image_dtype = self.identity[:3]
        batch, graph, pooled = plan(latent.shape, device)
        run = self._in_pool if pooled else self._replay if graph else self._execute
        image = None
        for start in range(0, len(latent), batch):
            part = run(latent[start : start + batch].to(device, dtype))
            if image is None:
                image = part.new_empty((len(latent), *part.shape[1:]), dtype=image_dtype)
            image[start : start + batch] = part
        assert image is not None
        return image

    def _in_pool(self, latent: Tensor) -> Tensor:
        with self._pool._planned(*self._buffers(latent.shape, latent.dtype)) as buffers:
            return self._execute(latent, buffers)
