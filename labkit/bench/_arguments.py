"""A case's arguments, which every variant must meet as `inputs` made them."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from labkit.results._cases import Case


class Arguments:
    def __init__(self, inputs: Callable[..., Any], case: Case, device: torch.device) -> None:
        # The same data on every rerun, without touching the user's own random stream.
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(devices=gpus):
            torch.default_generator.manual_seed(0)
            if gpus:
                torch.cuda.manual_seed(0)
            built = inputs(**copy.deepcopy(case))
        self._keywords = built if isinstance(built, dict) else {}
        self._positional = (
            () if isinstance(built, dict) else built if isinstance(built, tuple) else (built,)
        )
        # By their bytes: that holds for every dtype and stride, and NaN equals itself.
        self._originals = [
            (memory, memory.clone())
            for memory in map(_memory, tree_leaves(built))
            if memory is not None
        ]

    def bind(self, fn: Callable[..., Any]) -> Callable[[], Any]:
        return functools.partial(fn, *self._positional, **self._keywords)

    def restore(self) -> bool:
        """Undo changes to the tensors and arrays among the arguments. True if there were any."""
        changed = [pair for pair in self._originals if not torch.equal(*pair)]
        for memory, original in changed:
            memory.copy_(original)
        return bool(changed)


def _memory(leaf: object) -> torch.Tensor | None:
    if (
        isinstance(leaf, np.ndarray)
        and leaf.flags.carray
        and leaf.size
        and not leaf.dtype.hasobject
    ):
        return torch.from_numpy(leaf.reshape(-1).view(np.uint8))
    if type(leaf) in (torch.Tensor, torch.nn.Parameter):
        assert isinstance(leaf, torch.Tensor)
        if leaf.layout == torch.strided and not leaf.is_meta:
            empty = torch.empty(0, dtype=torch.uint8, device=leaf.device)
            return empty.set_(leaf.untyped_storage())
    return None
