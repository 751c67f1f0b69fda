"""ComfyUI's IMAGE to a latent: the encoder's mean, and for Flux.2 that in normalised patches."""

import contextlib
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit.errors import InputError
from labkit.hosts.comfyui.call import Call
from labkit.vae.direction import ENCODE
from labkit.vae.families.lookup import host_of
from labkit.vae.families.stock import require
from labkit.vae.run import side_stream


class EncodeCall(Call):
    DIRECTION = ENCODE

    def arranged(self, x: Tensor) -> Tensor:
        """A view, unless ComfyUI adds an alpha channel."""
        vae = self.vae
        require(x.ndim != 5, "the image has five axes")  # which each version crops in its own way
        if x.ndim != 4 or not x.numel():
            raise InputError(
                f"an image is [frames, height, width, colours], none of them 0, not {list(x.shape)}"
            )
        if vae.crop_input and min(x.shape[1:3]) < (least := vae.spacial_compression_encode()):
            size = f"{x.shape[2]}×{x.shape[1]}"
            raise InputError(f"this image is {size}, and this VAE takes sides of at least {least}")
        x = vae.vae_encode_crop_pixels(x[..., : vae.output_channels]).movedim(-1, 1)
        if vae.latent_dim != 3:
            return x
        return x[:, :, None] if vae.not_video else x.transpose(0, 1)[None]

    def converted(self, part: Tensor, device: torch.device) -> Tensor:
        return self.vae.process_input(super().converted(part, device))

    def joined(self, pieces: Iterable[Tensor], axis: int, size: torch.Size) -> Tensor:
        latents, is_fetched = [], torch.device(self.vae.output_device).type == "cpu"
        for output in pieces:
            # A copy to the host would wait for the next piece, which may be running.
            with side_stream.aside(output.device) if is_fetched else contextlib.nullcontext():
                latents.append(self._latent(output))
        return torch.cat(latents, axis)

    def _latent(self, output: Tensor) -> Tensor:
        model = self.vae.first_stage_model
        mean = output.chunk(2, 1)[0] if host_of(model, "comfyui").GIVES_MOMENTS else output
        if (bn := getattr(model, "bn", None)) is not None:
            mean = F.pixel_unshuffle(mean.float(), 2)
            mean = F.batch_norm(mean, bn.running_mean.to(mean), bn.running_var.to(mean), eps=bn.eps)
        return mean.to(self.vae.output_device, self.output_dtype)
