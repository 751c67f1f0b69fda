"""The causal VAE that a study decodes with: a seeded family, or a checkpoint."""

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
    Checkpoint,
    Model,
    Peers,
    channels_last,
    lowered,
    weights_note,
)
from labkit.vae.files.models import CAUSAL_FAMILIES, load_vae, seeded_causal_vae

_NARROW = "narrow "
_NARROWING = 6  # at the real widths, a CPU takes minutes for a few small frames
# For bf16 on a CPU, where diffusers' 3-D convolutions may take 25 times as long as in fp32.
TINY = "tiny Wan 2.1"


class ClipModel(Model):
    """Its checkpoint may be a name from `case_name`, or `TINY`."""

    def _load(self, checkpoint: Checkpoint) -> Any:
        assert checkpoint is not None
        if checkpoint == TINY:
            return seeded_causal_vae(base_dim=8, num_res_blocks=1)
        family = os.fspath(checkpoint).removeprefix(_NARROW)
        if family not in CAUSAL_FAMILIES:
            lowered(vae := load_vae(checkpoint), checkpoint, causal=True)
            return vae
        config = CAUSAL_FAMILIES[family]
        width = config.get("decoder_base_dim", 96)
        if family != checkpoint:
            width = width // _NARROWING // 8 * 8
        if "decoder_base_dim" in config:  # the encoder is never used, and slow to draw
            return seeded_causal_vae(family, decoder_base_dim=width, base_dim=8)
        return seeded_causal_vae(family, base_dim=width)

    def _channels_last(self, dtype: torch.dtype) -> Any:
        vae = copy.deepcopy(self.cast(dtype))
        for module in vae.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                module.weight.data = channels_last(module.weight.data)
        return vae

    def _compile(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """The decoder alone. `decode` calls it for each latent frame, and would be unrolled."""
        vae = self._channels_last(dtype)
        forward = vae.decoder.forward

        def traceable(*args: Any, **kwargs: Any) -> Tensor:
            with _UnlikeText():
                return forward(*args, **kwargs)

        vae.decoder.forward = torch.compile(traceable, dynamic=False, fullgraph=True)
        return lambda latent: vae.decode(latent).sample


class _UnlikeText(TorchFunctionMode):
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
        self.named = functools.lru_cache(maxsize=1)(lambda vae: ClipModel(vae, device))
        if checkpoint is not None:
            self.named(os.fspath(checkpoint))  # a wrong path is refused now, not in every row

    def inputs(
        self, width: int, height: int, frames: int, vae: str, dtype: str
    ) -> tuple[Peers, Tensor]:
        latent = (
            self.named(vae).latent(1, height, width, frames).to(suite_options.torch_dtype(dtype))
        )
        return Peers(self.named(vae), latent.dtype), latent


def cases(sizes: suite_options.Shapes, vae: str, **more: str) -> list[Case]:
    like = {"width": 832, "height": 480, "frames": 81, "vae": vae}
    return suite_options.cases_from(sizes, like | more)


def case_name(family: str, checkpoint: Checkpoint, device: torch.device) -> str:
    require_choice("family", family, CAUSAL_FAMILIES)
    if checkpoint is not None:
        return os.fspath(checkpoint)
    return _NARROW * (device.type == "cpu") + family


def note(checkpoint: Checkpoint, device: torch.device) -> str:
    if checkpoint is not None:
        return weights_note(checkpoint)
    narrow = ", narrowed for a CPU," * (device.type == "cpu")
    return f"The architecture{narrow} with seeded random weights, not a trained checkpoint."
