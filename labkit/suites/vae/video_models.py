"""The causal VAE that a study measures: a seeded family, or a checkpoint."""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from labkit.errors import require_choice
from labkit.results.cases import Case
from labkit.suites import suite_options
from labkit.suites.vae.image_models import (
    CaseState,
    Checkpoint,
    Model,
    channels_last,
    decoder_graph,
    weights_note,
)
from labkit.vae.direction import DECODE, Direction
from labkit.vae.files.models import CAUSAL_FAMILIES, load_vae, seeded_causal_vae

_DEFAULT_WIDTH = 96  # diffusers' `base_dim`
_NARROW = "narrow "
_NARROWING = 6  # at the real widths, a CPU takes minutes for a few small frames
# For bf16 on a CPU, where diffusers' 3-D convolutions may take 25 times as long as in fp32.
TINY = "tiny Wan 2.1"


class ClipModel(Model):
    """A model of the Wan family, which has 3-D convolutions and works in chunks."""

    def _channels_last(self, dtype: torch.dtype) -> Any:
        vae = copy.deepcopy(self.cast(dtype))
        for module in vae.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                module.weight.data = channels_last(module.weight.data)
        return vae

    def _compile(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """Compiles the decoder or encoder module alone.

        diffusers calls it for each latent frame, in a loop that torch.compile would unroll.
        """
        vae = self._channels_last(dtype)
        network = getattr(vae, self.direction.network)
        forward = network.forward

        def traceable(*args: Any, **kwargs: Any) -> Tensor:
            with _StringComparisons():
                return forward(*args, **kwargs)

        network.forward = torch.compile(traceable, dynamic=False, fullgraph=True)
        return functools.partial(self.call, vae)


class _StringComparisons(TorchFunctionMode):
    """diffusers compares cached tensors with "Rep". torch 2.11 would break its graph at each."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) == 2 and isinstance(args[1], str):
            if func in (torch.ne, Tensor.ne, Tensor.__ne__):
                return True
            if func in (torch.eq, Tensor.eq, Tensor.__eq__):
                return False
        return func(*args, **(kwargs or {}))


class Models:
    """A suite's VAEs, by the name in a case. Only the last is kept."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.named = functools.lru_cache(maxsize=1)(lambda vae: load(vae, device))
        if checkpoint is not None:
            self.named(os.fspath(checkpoint))  # a wrong path is refused now, not in every row

    def inputs(
        self, width: int, height: int, frames: int, vae: str, dtype: str
    ) -> tuple[CaseState, Tensor]:
        model = self.named(vae)
        latent = model.random_input(1, height, width, frames).to(suite_options.torch_dtype(dtype))
        return CaseState(model, latent.dtype), latent


def load(name: str, device: torch.device) -> ClipModel:
    """The decoder that a case names: a name from `case_name`, or `TINY`."""
    if name == TINY:
        vae = seeded_causal_vae(base_dim=8, num_res_blocks=1)
    elif is_seeded(name):
        vae = seeded(name, DECODE)
    else:
        decoder_graph(vae := load_vae(name), name, causal=True)
    return ClipModel(vae, device)


def is_seeded(name: str) -> bool:
    return name.removeprefix(_NARROW) in CAUSAL_FAMILIES


def seeded(name: str, direction: Direction) -> Any:
    """The half that `direction` names has the family's real width, unless the name says narrow."""
    family = name.removeprefix(_NARROW)
    config = CAUSAL_FAMILIES[family]
    settings = ["base_dim", "decoder_base_dim"] if "decoder_base_dim" in config else ["base_dim"]
    used = settings[-1] if direction == DECODE else settings[0]
    width = config.get(used, _DEFAULT_WIDTH)
    if family != name:
        width = width // _NARROWING // 8 * 8
    # Where the other half has a width of its own, it is made tiny: its weights are slow to draw.
    return seeded_causal_vae(family, **dict.fromkeys(settings, 8) | {used: width})


def cases(sizes: suite_options.Shapes, vae: str, **more: str) -> list[Case]:
    like = {"width": 832, "height": 480, "frames": 81, "vae": vae}
    return suite_options.cases_from(sizes, like | more)


def case_name(family: str, checkpoint: Checkpoint, device: torch.device) -> str:
    require_choice("family", family, CAUSAL_FAMILIES)
    if checkpoint is not None:
        return os.fspath(checkpoint)
    return _NARROW + family if device.type == "cpu" else family


def note(checkpoint: Checkpoint, device: torch.device) -> str:
    if checkpoint is not None:
        return weights_note(checkpoint)
    narrow = ", narrowed for a CPU," if device.type == "cpu" else ""
    return f"The architecture{narrow} with seeded random weights, not a trained checkpoint."
