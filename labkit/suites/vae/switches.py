"""What makes a decode fast, each with a switch, so that a scorecard can measure it alone."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from labkit import devices
from labkit.ops.conv.database import Database
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.registry import SOLVERS
from labkit.ops.conv.solver import Solver
from labkit.vae.coder import Options
from labkit.vae.decoder import Decoder
from labkit.vae.graph import fuse
from labkit.vae.graph.network import Graph
from labkit.vae.plan.planner import MAX_BATCH, Policy
from labkit.vae.tuning_key import Subject

# These merge no arithmetic without Triton. They only let PyTorch's ops work in place.
_IN_PLACE_RULES = (fuse.activations, fuse.residuals, fuse.rms_norms)


class Techniques(NamedTuple):
    pooling: bool = True  # else each op allocates its own result
    tiles: bool = True  # else a frame that fits is decoded whole, whatever tuning found
    caches: bool = True  # else every call packs the weights and plans anew, and replays no graph
    batching: bool = True  # else all items go at once, as in diffusers
    fusion: bool = True  # else plain PyTorch ops, with every addition a pass of its own
    solvers: bool = True  # else the vendor's convolution
    video_solvers: bool = True  # the same, for convolutions over time


class SwitchedDecoder(Decoder):
    """`tuned` names the tile, batch or chunk that tuning found, such as "tile 512"."""

    def __init__(self, vae: nn.Module, precision: str, on: Techniques, tuned: str | None) -> None:
        super().__init__(vae, precision)
        self._on = on
        self._runner.change(policy=_Switched(on, tuned), graphs=on.caches)

    def _call(self, x: Tensor, options: Options) -> Any:
        try:
            return super()._call(x, options)
        finally:
            if not self._on.caches:
                self._runner.drop_engines()


class _Switched(Policy):
    def __init__(self, on: Techniques, tuned: str | None) -> None:
        # A database of its own: what was tuned on this machine is no technique of the plan's.
        super().__init__(Database(None))
        self._on, self._tuned = on, tuned
        self._matmul_precision = torch.backends.cuda.matmul.fp32_precision

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        # The precision "tf32" also rounds the matmuls, which diffusers in fp32 does not gain by.
        matmul = torch.backends.cuda.matmul
        with contextlib.ExitStack() as restore:
            if matmul.fp32_precision != self._matmul_precision:
                restore.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                matmul.fp32_precision = self._matmul_precision
            if not self._on.fusion:
                restore.enter_context(devices.without_triton())
            yield

    def fuse(self, graph: Graph) -> Graph:
        return fuse.fuse(graph, fuse.RULES if self._on.fusion else _IN_PLACE_RULES)

    def solver(self, problem: Problem, large_weights: bool) -> Solver:
        if self._on.video_solvers if problem.taps > 1 else self._on.solvers:
            return super().solver(problem, large_weights)
        if problem.taps > 1:
            return SOLVERS["vendor, 3-D" if problem.on_gpu else "vendor, stacked"]
        return SOLVERS["folded upsample" if problem.upsample else "vendor"]

    def pools(self, device: torch.device, copies: bool) -> bool:
        return self._on.pooling and super().pools(device, copies)

    def batch(self, latent_pixels: int) -> int:
        return super().batch(latent_pixels) if self._on.batching else MAX_BATCH

    def tuned(self, subject: Subject) -> str | None:
        return self._tuned if self._on.tiles else None
