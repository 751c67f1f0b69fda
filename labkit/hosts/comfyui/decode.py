"""A latent to ComfyUI's IMAGE: [frames, height, width, colours], from 0 to 1."""

from collections.abc import Iterable

import torch
from torch import Tensor

from labkit.hosts.comfyui.call import Call
from labkit.hosts.comfyui.gather import gather, new_image
from labkit.vae import inputs
from labkit.vae.direction import DECODE
from labkit.vae.plan.budget import Tile

_USUAL_NOISE_SHARE = 0.025


class DecodeCall(Call):
    DIRECTION = DECODE

    def arranged(self, x: Tensor) -> Tensor:
        is_causal = self.vae.latent_dim == 3
        bn = getattr(self.vae.first_stage_model, "bn", None)
        if bn is not None:
            inputs.check_sides(x, bn.num_features, is_causal=is_causal)
        if x.ndim == 5 and x.shape[2] and not is_causal:
            x = x[:, :, 0]  # as the stock node does
        if getattr(self.vae.first_stage_model, "timestep_conditioning", False):
            return self._noised(x)
        return x if bn is None else inputs.unpacked(x, bn)

    def _noised(self, x: Tensor) -> Tensor:
        """For an LTX decoder that also denoises. It draws the numbers that the stock node would."""
        share = getattr(self.vae.first_stage_model, "decode_noise_scale", _USUAL_NOISE_SHARE)
        x = x.to(self.vae.device, self.vae.vae_dtype)
        return torch.randn_like(x) * share + (1 - share) * x

    def joined(self, pieces: Iterable[Tensor], axis: int, size: torch.Size) -> Tensor:
        items, colours, *frames, height, width = size
        shape = items, *(frames or [1]), height, width, colours
        image = new_image(shape, self.output_dtype, self.vae)
        has_budget = self.runner.setting.budget_bytes is not None
        gather(pieces, image, 1 if axis else 0, self.vae, has_budget=has_budget)
        return image.flatten(0, 1)

    def input_tile(self, tile: Tile) -> Tile:
        frames, height, width = tile
        scale = self.vae.spacial_compression_decode()
        if getattr(self.vae.first_stage_model, "bn", None) is not None:
            scale //= 2
        return (
            max(2, frames // (self.vae.temporal_compression_decode() or 1)),
            height // scale,
            width // scale,
        )
